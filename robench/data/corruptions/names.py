"""Which corruptions there are, and which of them a user means. Needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from robench.errors import InputError, unknown_name
from robench.quantities import listed, whole_number

GROUPS = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
}
NAMES = tuple(name for names in GROUPS.values() for name in names)
SEVERITIES = (1, 2, 3, 4, 5)

Severities = int | str | Sequence[int | str] | None


class Corruption(NamedTuple):
    name: str
    severity: int


def parse_names(given: str | Sequence[str] | None) -> list[str]:
    """In the benchmark's order. A group stands for its corruptions, and None for all."""
    wanted = {str(name).lower().replace("-", "_") for name in listed(NAMES if given is None else given)}
    if unknown := wanted - {*NAMES, *GROUPS}:
        raise unknown_name("corruption", min(unknown), [*NAMES, *GROUPS])
    if not wanted:
        raise InputError("--corruption names no corruption")
    return [name for group, names in GROUPS.items() for name in names if wanted & {name, group}]


def parse_severities(given: Severities) -> list[int]:
    wanted = {whole_number(severity, "severity") for severity in listed(SEVERITIES if given is None else given)}
    if not wanted or not wanted <= set(SEVERITIES):
        raise InputError(f"--severity must be from 1 to 5, not {', '.join(map(str, sorted(wanted))) or 'empty'}")
    return sorted(wanted)

"""The worst case over several norms: an image is robust only if it is so in each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robench.attacks.threats import NORMS, Threat, parse_threat, parse_threats
from robench.errors import InputError
from robench.quantities import listed
from robench.results.attack import UNION


@dataclass(frozen=True)
class Union(Threat):
    """Each part is attacked by itself. `eps` is that of the first."""

    parts: tuple[Threat, ...]

    @property
    def norm(self) -> str:  # type: ignore[override]
        return UNION.join(part.norm for part in self.parts)

    @property
    def key(self) -> str:
        return f" {UNION} ".join(part.key for part in self.parts)

    def check(self, shape: tuple[int, ...]) -> None:
        for part in self.parts:
            part.check(shape)

    def distance(self, x: Tensor, x_clean: Tensor) -> Tensor:
        """In the first norm's units, so that it is at most `eps` if any part holds `x`."""
        return torch.stack([part.distance(x, x_clean) / part.eps for part in self.parts]).amin(0) * self.eps


def parts_of(threat: Threat) -> Sequence[Threat]:
    return threat.parts if isinstance(threat, Union) else [threat]


def parse_norms(norms: str | Sequence[str], eps: str | float | Sequence[str | float]) -> list[Threat]:
    """One norm at each ε, or the union of several, which has one ε for each."""
    if len(names := listed(norms)) <= 1:
        return parse_threats(str(names[0]) if names else "", eps)
    if len(radii := listed(eps)) != len(names):
        raise InputError(f"--norm has {len(names)} norms, so --eps needs one value for each, in the same order")
    parts = [parse_threat(str(name), radius) for name, radius in zip(names, radii, strict=True)]
    if len({part.norm for part in parts}) < len(parts):
        raise InputError("--norm names a norm twice: for a curve, give it once with several values of --eps")
    if not all(part.eps for part in parts):
        raise InputError("with several norms, each --eps must be greater than 0")
    parts.sort(key=lambda part: list(NORMS).index(part.norm))
    return [Union(parts[0].eps, tuple(parts))]

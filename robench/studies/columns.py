"""From a study's measures to the columns of its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from robench.attacks.threats import parse_threat
from robench.errors import InputError
from robench.evaluation.config import EvalConfig
from robench.evaluation.detection import FEWEST_IMAGES
from robench.loading.description import ParsedDescription
from robench.studies.file import CLEAN, ROBUST, MeasureEntry
from robench.studies.work import AttackSettings


@dataclass(frozen=True)
class Column:
    """A measure at one ε."""

    measure: str
    read: str
    settings: AttackSettings
    last: bool
    source: str | None

    @property
    def command(self) -> str:
        """The command that a table runs for it."""
        return "transfer" if self.source else self.read.partition(".")[0].replace("spectrum", "frequency")

    @property
    def field(self) -> str:
        return self.read.partition(".")[2]

    @property
    def paper_key(self) -> tuple[object, ...]:
        """A size that changes any of these no longer measures what the paper reports."""
        return self.measure, self.read, self.source, self.settings.norm, self.settings.eps

    def check(self, command: str, section: str) -> None:
        settings = self.settings
        if not command:
            raise InputError(f"{section} is drawn from training logs, and takes no measures")
        if self.source and command not in ("transfer", "explain"):
            raise InputError(f"{section} attacks each model itself, and takes no measure with a source")
        if command != "attack" and not settings.eps:
            raise InputError(f"{section} needs an attack with an eps above 0")
        if command == "detect" and (settings.samples or FEWEST_IMAGES) < FEWEST_IMAGES:
            raise InputError(f"the detector needs at least {FEWEST_IMAGES} samples")
        threats = [parse_threat(settings.norm, settings.eps)]
        EvalConfig(threats, [settings.attack], settings.tuning, full_strength=command != "attack")


def columns_of(measure: str, entry: MeasureEntry, most_samples: int | None, parsed: ParsedDescription) -> list[Column]:
    read, last = entry.read or ROBUST, entry.checkpoint == "last"
    if entry.source and read != ROBUST:
        raise InputError("a measure with a source reads robust accuracy")
    if read.startswith("attack.clean"):
        if unused := entry.model_dump(exclude_none=True, exclude={"read", "checkpoint", "samples"}):
            raise InputError(f"{read} is of clean images, so it takes no {', '.join(unused)}")
        clean = AttackSettings(eps=0, attack="fgsm", samples=entry.samples)
        return [Column(measure, read, clean.on_at_most(most_samples), last, None)]
    if not entry.eps:
        raise InputError(f"it needs an eps, or `read: {CLEAN}`")
    threats = entry.threats()
    step_sizes: Sequence[str | None] = entry.step_size or [None]
    if len(step_sizes) not in (1, len(threats)):
        raise InputError("give one step_size, or one for each eps")
    columns = []
    for threat, step_size in zip(threats, cycle(step_sizes)):
        own = {"attack": parsed.spec(entry.attack or "pgd"), "step_size": step_size, "samples": entry.samples}
        settings = AttackSettings(norm=threat.norm, eps=threat.eps, **entry.tuning | own)
        columns.append(Column(measure, read, settings.on_at_most(most_samples), last, entry.source))
    return columns

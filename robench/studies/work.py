"""The work in a study: models to train, the columns that its measures ask for, and the measurements behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

from robench.attacks.names import parse_attacks
from robench.attacks.threats import parse_threat
from robench.errors import InputError
from robench.evaluation.config import EvalConfig
from robench.evaluation.detection import FEWEST_IMAGES
from robench.loading.description import AttackTuning, ParsedDescription
from robench.models.factories import is_own_code
from robench.studies.file import CLEAN, ROBUST, MeasureEntry
from robench.training.recipe import Recipe


@dataclass(frozen=True)
class StudyModel:
    """One model of a study, on one data set, from one seed. Two that are trained alike are equal."""

    label: str = field(compare=False)
    dataset: str
    registered: str | None = None
    """Its name, if the study does not train it."""
    arch: str = ""
    own_code: str = ""
    """A digest of the architecture's source, if that is the user's."""
    recipe: Recipe = field(default_factory=Recipe, hash=False)
    seed: int = 0
    samples: int | None = None
    test_samples: int | None = field(default=None, compare=False)


class AttackSettings(AttackTuning):
    """One attack at one ε, as keywords of the API."""

    eps: float
    attack: str
    norm: str = "linf"
    samples: int | None = None

    @property
    def own_code(self) -> str:
        """A digest of the attack's source, if that is the user's."""
        return getattr(parse_attacks([self.attack])[0], "code", "") if is_own_code(self.attack) else ""

    def on_at_most(self, samples: int | None) -> "AttackSettings":
        return self.model_copy(update={"samples": min(filter(None, (self.samples, samples)), default=None)})


@dataclass(frozen=True)
class Measurement:
    """One call of a command, on one model at one ε."""

    command: str
    """attack, transfer, detect, explain, or the `--view` of spectrum."""
    model: StudyModel
    settings: AttackSettings
    last: bool = False
    """Whether it is of the last checkpoint, not the best."""
    source: StudyModel | None = None

    def under_sieve(self) -> "Measurement":
        """The same threat model and images, under the strongest white-box attack."""
        sieve = AttackSettings(attack="sieve", **self.settings.model_dump(include={"eps", "norm", "samples"}))
        return replace(self, command="attack", settings=sieve.on_at_most(self.model.test_samples), source=None)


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

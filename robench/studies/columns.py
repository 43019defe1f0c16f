"""From a study's measures to the columns of its tables."""

from dataclasses import dataclass
from pathlib import Path

from robench.api.detect import FEWEST_IMAGES
from robench.attacks.threats import parse_threat
from robench.errors import InputError
from robench.studies.file import CLEAN, ROBUST, MeasureEntry, beside
from robench.studies.work import Options, at_most


@dataclass(frozen=True)
class Column:
    """A measure at one of its radii."""

    measure: str
    read: str
    options: Options
    last: bool
    source: str | None

    @property
    def command(self) -> str:
        """That a table runs for it."""
        return "transfer" if self.source else self.read.partition(".")[0].replace("spectrum", "frequency")

    @property
    def subject(self) -> tuple[object, ...]:
        """What a size must leave alone for the paper's figure to stand beside its own."""
        return self.measure, self.read, self.source, self.options.norm, self.options.eps

    def check(self, command: str, exhibit: str) -> None:
        if not command:
            raise InputError(f"{exhibit} is drawn from training logs, and takes no measures")
        if self.source and command not in ("transfer", "explain"):
            raise InputError(f"{exhibit} attacks each model itself, and takes no measure with a source")
        if command != "attack" and not self.options.eps:
            raise InputError(f"{exhibit} needs an attack with an eps above 0")
        if command == "detect" and (self.options.samples or FEWEST_IMAGES) < FEWEST_IMAGES:
            raise InputError(f"the detector needs at least {FEWEST_IMAGES} samples")
        self.options.check(command)


def columns_of(measure: str, layers: list[MeasureEntry], most_samples: int | None, folder: Path) -> list[Column]:
    given = {key: value for layer in layers for key, value in layer.model_dump(exclude_unset=True).items()}
    given = {key: value for key, value in given.items() if value is not None}
    read, source, last = given.pop("read", ROBUST), given.pop("source", None), given.pop("checkpoint", 0) == "last"
    samples = at_most(given.pop("samples", None), most_samples)
    if source and read != ROBUST:
        raise InputError("a measure with a source reads robust accuracy")
    if read.startswith("attack.clean"):
        if given:
            raise InputError(f"{read} is of clean images, so it takes no {', '.join(given)}")
        return [Column(measure, read, Options(0, "fgsm", samples=samples), last, None)]
    if not (radii := given.pop("eps", None)):
        raise InputError(f"it needs an eps, or `read: {CLEAN}`")
    sizes = given.pop("step_size", [None])
    if len(sizes) not in (1, len(radii)):
        raise InputError("give one step_size, or one for each eps")
    threats = [parse_threat(given.get("norm", "linf"), eps) for eps in radii]
    given |= {"norm": threats[0].norm, "samples": samples, "attack": beside(folder, given.get("attack", "pgd"))}
    return [
        Column(measure, read, Options(**given, eps=threat.eps, step_size=size), last, source)
        for threat, size in zip(threats, sizes * len(radii), strict=False)
    ]

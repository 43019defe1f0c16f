"""The two kinds of work in a study: a model to train, and a measurement to make."""

from dataclasses import dataclass, field, replace
from typing import Any

from robench.attacks.names import parse_attacks
from robench.errors import InputError
from robench.evaluation.measurement import Inquiry
from robench.evaluation.task import EvalConfig, parse_threats
from robench.models.factories import is_own_code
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


@dataclass(frozen=True)
class Options:
    """As the commands take them. None leaves the command's default."""

    eps: float
    attack: str = "pgd"
    norm: str = "linf"
    steps: int | None = None
    step_size: str | None = None
    restarts: int | None = None
    random_start: bool | None = None
    samples: int | None = None

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def own_code(self) -> str:
        """A digest of the attack's source, if that is the user's."""
        return getattr(parse_attacks([self.attack])[0], "code", "") if is_own_code(self.attack) else ""

    def check(self, command: str) -> None:
        tuning = self.given()
        attack, eps, norm, _ = (tuning.pop(key, None) for key in ("attack", "eps", "norm", "samples"))
        if command == "attack":
            EvalConfig(parse_threats(norm, eps), [attack], tuning)  # type: ignore[arg-type]
        elif self.restarts:
            raise InputError("restarts are for an attack on the model itself, whose accuracy a table reads")
        else:
            Inquiry.plan(attack, eps, tuning | {"norm": norm, "device": "cpu"})


@dataclass(frozen=True)
class Measurement:
    """One call of a command, on one model at one ε."""

    command: str
    """attack, transfer, detect, explain, or a view of spectrum."""
    model: StudyModel
    options: Options
    last: bool = False
    """Of the last checkpoint, not the best."""
    source: StudyModel | None = None

    def under_sieve(self) -> "Measurement":
        """The same threat model and images, under the strongest attack on the model itself."""
        samples = at_most(self.options.samples, self.model.test_samples)
        options = Options(self.options.eps, "sieve", self.options.norm, samples=samples)
        return replace(self, command="attack", options=options, source=None)


def at_most(*counts: int | None) -> int | None:
    return min(filter(None, counts), default=None)

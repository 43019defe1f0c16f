"""The two kinds of work in a study: a model to train, and a measurement to make."""

from dataclasses import dataclass, field, replace

from robench.attacks.names import parse_attacks
from robench.loading.description import AttackTuning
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

"""How to attack, whatever the model: the options of every command that attacks one, parsed once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from robench.attacks.base import Attack
from robench.attacks.corruptions import CommonCorruptions
from robench.attacks.names import StepOptions, parse_attacks
from robench.attacks.queries.attack import RandomSearch
from robench.attacks.queries.budget import Budget, within_budget
from robench.attacks.threats import Threat, parse_threat, searchable
from robench.attacks.union import parse_norms, parts_of
from robench.errors import InputError
from robench.execution.executor import ExecutionOptions, Executor
from robench.loading.models import Model
from robench.loading.names import NamedModel, named_models
from robench.loading.options import LoadOptions
from robench.models.classifier import Access
from robench.quantities import listed, positive_count, whole_number
from robench.results.attack import RANDOM_SEARCH

Models = Model | Sequence[Model]
Radii = float | str | Sequence[float | str] | None
Names = str | Sequence[str] | None
SETTINGS = ("target", "per_class", "calibration", "batch_size", "seed")


class RunOptions(LoadOptions, ExecutionOptions, total=False):
    """Each is the option of the same name on the command line."""

    name: Names
    batch_size: int | None
    seed: int


class EvalOptions(RunOptions, StepOptions, total=False):
    norm: str | Sequence[str]


@dataclass
class EvalConfig:
    """Making one checks it."""

    threats: list[Threat]
    """By rising ε."""
    specs: list[str]
    """As `--attack` takes them."""
    step_options: StepOptions = field(default_factory=lambda: StepOptions())
    target: int | str | None = None
    per_class: bool = False
    calibration: bool = False
    batch_size: int | None = None
    seed: int = 0
    full_strength: bool = False
    """Attacks take every step on every image, because their examples are to be transferred or studied."""
    budget: Budget | None = None
    """It becomes part of each threat model."""
    attacks: list[Attack] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        if self.budget:
            self._use_queries(self.budget)
        elif not self.corruptions:
            self.attacks = parse_attacks(self.specs, full_strength=self.full_strength, **self.step_options)
        if self.full_strength:
            searchable(self.threats[0])
        for attack, threat in product(self.attacks, parts_of(self.threats[0])):
            attack.check(threat, self.target is not None)
        self.seed = whole_number(self.seed, "seed")
        if self.batch_size is not None:
            self.batch_size = positive_count(self.batch_size, "batch-size")
        if not isinstance(self.target, str | None):
            self.target = whole_number(self.target, "target")

    def _use_queries(self, budget: Budget) -> None:
        if others := [spec for spec in self.specs if spec not in ("sieve", RANDOM_SEARCH)]:
            raise InputError(f"--access has its own attack, which keeps to the budget, and cannot run {others[0]}")
        if option := next(iter(self.step_options), "calibration" if self.calibration else None):
            raise InputError(f"--{option.replace('_', '-')} does not go with --access")
        if self.target is not None and budget.access == Access.LABELS:
            raise InputError("--target needs --access scores: the attack on labels is untargeted")
        self.threats = [within_budget(threat, budget) for threat in self.threats]
        self.specs, self.attacks = [RANDOM_SEARCH], [RandomSearch()]

    @property
    def load_arguments(self) -> dict[str, Any]:
        """What loading a model must know of it."""
        return {"budget": self.budget, "batch_size": self.batch_size} if self.budget else {}

    @property
    def corruptions(self) -> CommonCorruptions | None:
        """If they are the threat model, it is the only one, and there are no attacks."""
        return self.threats[0] if isinstance(self.threats[0], CommonCorruptions) else None

    @property
    def pairs(self) -> list[tuple[Attack, Threat]]:
        return [(attack, threat) for attack in self.attacks for threat in self.threats]

    def as_arguments(self) -> dict[str, Any]:
        """Those of the API that repeat it."""
        if chosen := self.corruptions:
            selection = {"corruption": list(chosen.names), "severity": list(chosen.severities)}
            return selection | {"batch_size": self.batch_size, "seed": self.seed}
        names = ("batch_size", "seed") if self.full_strength else SETTINGS
        parts = [part for threat in self.threats for part in parts_of(threat)]
        threat: dict[str, Any] = {"eps": [part.eps for part in parts], "norm": norms_of(self.threats)}
        threat |= self.budget.as_arguments() if self.budget else {}
        return {**threat, "attack": self.specs, **self.step_options, **{name: getattr(self, name) for name in names}}


def parse_options(
    attack: Names, eps: Radii, options: Mapping[str, Any], usual: Sequence[float] = (), **settings: Any
) -> tuple[EvalConfig, Executor, dict[str, Any]]:
    """How to attack, where, and the options that are left for loading the models.

    Without `eps`, the radii are `usual` times the norm's usual ε. `settings` are further fields of EvalConfig.
    """
    rest = {key: value for key, value in options.items() if value is not None}
    if "budget" in rest:  # loading would take it for the parsed one
        raise InputError("unknown option 'budget': did you mean 'queries'?")
    norms = listed(rest.pop("norm", "linf"))
    if len(norms) > 1 and settings.get("full_strength"):
        raise InputError("several norms are only for `robench attack`")
    if eps is None:
        eps = [share * parse_threat(str(norm), 0).usual_eps for norm in norms for share in usual]
    threats = parse_norms(norms, eps)
    step_options: Any = take(rest, StepOptions.__annotations__)
    config = EvalConfig(threats, listed(attack), step_options, **take(rest, ("batch_size", "seed")), **settings)
    executor = Executor(**take(rest, ExecutionOptions.__annotations__))
    return config, executor, rest | config.load_arguments | {"norm": norms_of(threats)}


def norms_of(threats: Sequence[Threat]) -> str:
    """As `--norm` takes them."""
    return ",".join(part.norm for part in parts_of(threats[0]))


def take_models(models: Models, loading: dict[str, Any]) -> list[NamedModel]:
    """Removes the options that differ from model to model."""
    return named_models(listed(models) or [None], **take(loading, ("weights", "name")))


def take(options: dict[str, Any], keys: Any) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}

"""What a suite file may say, and the work that it asks for. Every mistake is found here, with its key and line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from robench.attacks.corruptions import parse_corruptions
from robench.attacks.queries.budget import parse_budget
from robench.attacks.threats import Threat
from robench.attacks.union import parse_norms
from robench.documents import Document, Keys
from robench.errors import InputError
from robench.evaluation.config import EvalConfig
from robench.evaluation.corruptions import corruption_task
from robench.evaluation.task import EvalTask
from robench.files import PathLike
from robench.loading.adaptive import AdaptiveOptions, adapted
from robench.loading.description import (
    Count,
    DataEntry,
    Description,
    ModelEntry,
    Norm,
    Several,
    ThreatEntry,
    read_description,
)
from robench.loading.model_and_data import ModelAndData
from robench.loading.names import named_models
from robench.quantities import format_eps, listed, parse_number, parse_share, parse_tolerance
from robench.results.attack import MINIMAL, RANDOM_SEARCH, AttackResult
from robench.results.corruptions import CORRUPTIONS
from robench.results.gates import Accuracy, Bound
from robench.suites.baselines import Baseline

Share = Annotated[float, BeforeValidator(lambda value: parse_share(value, "the share"))]
Tolerance = Annotated[float, BeforeValidator(parse_tolerance)]
Radius = Annotated[float, BeforeValidator(lambda value: parse_number(value, "eps"))]


def _shorthand_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


class BudgetEntry(Document):
    """A model and a threat model may both have these keys. They must not disagree."""

    access: Annotated[str, AfterValidator(str.lower)] | None = None
    queries: Count | None = None

    @property
    def budget(self) -> dict[str, Any]:
        return self.model_dump(include=set(BudgetEntry.model_fields), exclude_none=True)


class SuiteModel(ModelEntry, BudgetEntry):
    pass


class SuiteThreat(ThreatEntry, BudgetEntry):
    eps: Several[str]
    attacks: Several[str] | None = None
    """In place of the suite's."""
    norm: Annotated[list[Norm], BeforeValidator(listed)] | None = None  # type: ignore[assignment]
    minimal: bool = False

    @model_validator(mode="after")
    def _has_one_kind_of_attack(self) -> Self:
        if self.minimal and self.attacks:
            raise ValueError(f"minimal has its own attack: leave out attacks, or list it there as {MINIMAL}")
        return self


class CorruptionsEntry(Document):
    norm: Literal["corruptions"] = "corruptions"
    corruption: Several[str] | None = None
    severity: Several[str] | None = None


def _threat_entry(value: Any) -> SuiteThreat | CorruptionsEntry:
    """Not a union, whose errors would be those of both kinds."""
    if not isinstance(value, dict):
        value = {"norm" if value == CORRUPTIONS else "eps": value}
    is_corruptions = value.get("norm") == CORRUPTIONS or value.keys() & {"corruption", "severity"}
    return (CorruptionsEntry if is_corruptions else SuiteThreat).model_validate(value)


class GateEntry(Document):
    name: str | None = None
    accuracy: Accuracy = "robust"
    floor: Share | None = None
    bound: Bound = "estimate"
    baseline: str | None = None
    baseline_model: str | None = None
    alpha: Annotated[Share, Field(gt=0, le=0.5)] = 0.05
    tolerance: Tolerance = 0
    allow_suspect: bool = False

    # Which results it applies to. By default all.
    model: Several[str] | None = None
    data: Several[str] | None = None
    norm: Several[Annotated[str, AfterValidator(str.lower)]] | None = None
    eps: Several[Radius] | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.floor is None) == (self.baseline is None):
            raise ValueError("a gate has either a floor or a baseline")
        foreign = {"bound"} if self.floor is None else {"baseline_model", "alpha", "tolerance"}
        if misplaced := foreign & self.model_fields_set:
            raise ValueError(f"{min(misplaced)} is for a gate with a {'floor' if self.floor is None else 'baseline'}")
        return self

    @property
    def label(self) -> str:
        if self.floor is None:
            return self.name or f"no {self.accuracy} regression"
        bound = " lower bound" if self.bound == "lower" else ""
        return self.name or f"{self.accuracy}{bound} ≥ {self.floor * 100:g}%"


class SuiteFile(Description):
    models: Several[Annotated[SuiteModel, _shorthand_for("model")]]
    data: Several[Annotated[DataEntry, _shorthand_for("dataset")]] = Field(default_factory=lambda: [DataEntry()])
    threats: Several[Annotated[SuiteThreat | CorruptionsEntry, PlainValidator(_threat_entry)]]
    attacks: Several[str] = Field(default_factory=lambda: ["sieve"])
    gates: Several[GateEntry] = Field(default_factory=list)
    per_class: bool = False
    calibration: bool = False
    per_image: str | None = None
    wide: bool = False
    early_stop: bool = False
    batch_size: Count | None = None
    seed: int = 0


@dataclass(frozen=True)
class GateCheck:
    """A gate, under one threat model of a task."""

    gate: GateEntry
    threat: Threat
    baseline: AttackResult | None


class SuitePlan:
    """Making one checks all that can be checked without loading a model."""

    def __init__(self, path: PathLike, updating_baselines: bool = False) -> None:
        suite, parsed = read_description(path, SuiteFile)
        self.suite, self._parsed = suite, parsed
        self.name = suite.name or Path(path).stem
        self.per_image = parsed.path(suite.per_image) if suite.per_image else None
        self._model_options = [
            parsed.load_options(("models", index), one.model_copy(update={"access": None, "queries": None}))
            for index, one in enumerate(suite.models)
        ]
        self._data_options = [parsed.load_options(("data", index), one) for index, one in enumerate(suite.data)]
        self._configs = [
            [self._config(("threats", index), one, model) for index, one in enumerate(suite.threats)]
            for model in suite.models
        ]
        """For each model, since it may have a query budget of its own."""
        self._threats = _threats_of(self._configs[0])
        self._require_distinct()
        self.baseline_paths = {parsed.path(gate.baseline) for gate in suite.gates if gate.baseline}
        self._gates: list[tuple[Keys, GateEntry, Baseline | None]] = []
        for index, gate in enumerate(suite.gates):
            keys = ("gates", index)
            self._require_something_to_judge(keys, gate)
            if not gate.baseline:
                self._gates.append((keys, gate, None))
            elif not updating_baselines:
                with parsed.blaming((*keys, "baseline")):
                    self._gates.append((keys, gate, Baseline(parsed.path(gate.baseline), gate.baseline_model)))

    def require_attacks(self, option: str) -> None:
        if all(config.corruptions for config in self._configs[0]):
            raise InputError(f"{option} lists the results of attacks, and this suite has only corruptions")

    def tasks(self, device: torch.device) -> Iterator[tuple[EvalTask, list[GateCheck]]]:
        """Loads every model with its images, and finds every baseline result."""
        for model, data in product(range(len(self.suite.models)), range(len(self.suite.data))):
            configs = self._configs[model]
            alike = {config.budget: config for config in configs}
            loads = {budget: self._load(model, data, device, config) for budget, config in alike.items()}
            for checkpoint, (index, config) in product(range(len(loads[configs[0].budget])), enumerate(configs)):
                with self._parsed.blaming(("threats", index)):
                    task = (corruption_task if config.corruptions else EvalTask)(
                        loads[config.budget][checkpoint], config
                    )
                labels = self.suite.models[model].label, self.suite.data[data].label
                yield task, list(self._checks(task, _threats_of(configs), *labels))

    def _load(self, model: int, data: int, device: torch.device, config: EvalConfig) -> list[ModelAndData]:
        """One for each of its checkpoints."""
        norms = ",".join(sorted({threat.norm for threat in self._threats}))  # several select no RobustBench entry
        options = self._data_options[data] | self._model_options[model] | config.load_arguments
        options |= {"norm": norms, "batch_size": config.batch_size}
        entry, written = self.suite.data[data], self.suite.models[model]
        adaptive: Any = {key: options.pop(key) for key in AdaptiveOptions.__annotations__ if key in options}
        with self._parsed.blaming(("models", model), f"on {entry.label}: " if len(self.suite.data) > 1 else ""):
            named = named_models([options.pop("model", None)], options.pop("weights", None), written.name)
            each = [adapted(one.load(device, options, written.label), adaptive, device) for one in named]
        for loaded in each:
            if len(loaded.images) < (entry.samples or 0):
                raise self._parsed.mistake(("data", data, "samples"), f"there are only {len(loaded.images):,} images")
            if entry.name or len(self.suite.data) > 1:
                loaded.images.name = entry.label or loaded.images.name
        return each

    def _checks(self, task: EvalTask, threats: list[Threat], model: str, data: str) -> Iterator[GateCheck]:
        for keys, gate, baseline in self._gates:
            if not (_admits(gate.model, model) and _admits(gate.data, data)):
                continue
            covered = _covered_by(gate, threats)
            # Clean accuracy is the same under every threat model, so it is judged once.
            for threat in task.config.threats:
                if threat in (covered[:1] if gate.accuracy == "clean" else covered):
                    if gate.accuracy == "clean" and getattr(threat, "source", None) == "files":
                        problem = f"{task.loaded.images.name} has no clean images: limit the gate with `data`"
                        raise self._parsed.mistake((*keys, "accuracy"), problem)
                    with self._parsed.blaming((*keys, "baseline")):
                        stored = baseline.result_for(task, model, threat, gate.accuracy) if baseline else None
                    yield GateCheck(gate, threat, stored)

    def _require_something_to_judge(self, keys: Keys, gate: GateEntry) -> None:
        choices = {
            "model": [entry.label for entry in self.suite.models],
            "data": [entry.label for entry in self.suite.data if entry.label],
            "norm": [threat.norm for threat in self._threats],
        }
        for key, known in choices.items():
            self._parsed.require_known((*keys, key), f"{key} in this suite", getattr(gate, key), known)
        if missing := set(gate.eps or ()) - {threat.eps for threat in _covered_by(gate, self._threats)}:
            problem = f"no threat model that this gate covers has ε = {format_eps(min(missing))}"
            raise self._parsed.mistake((*keys, "eps"), problem)

    def _require_distinct(self) -> None:
        """Gates and baselines find a result by its model, data set and threat model."""
        for section in ("models", "data"):
            labels = [entry.label for entry in getattr(self.suite, section)]
            for index, label in enumerate(labels):
                if label in labels[:index]:
                    raise self._parsed.mistake((section, index), f"another entry is called {label!r}: give each a name")
        for configs in self._configs:
            for index, config in enumerate(configs):
                if repeated := [one.key for one in config.threats if one in _threats_of(configs[:index])]:
                    raise self._parsed.mistake(("threats", index), f"{repeated[0]} is listed already")

    def _config(self, keys: Keys, entry: SuiteThreat | CorruptionsEntry, model: SuiteModel) -> EvalConfig:
        if isinstance(entry, CorruptionsEntry):
            with self._parsed.blaming(keys):
                if model.budget:
                    raise InputError(f"corruptions keep to no query budget, and {model.label} has one")
                chosen = parse_corruptions(entry.corruption, entry.severity)
                return EvalConfig([chosen], [], batch_size=self.suite.batch_size, seed=self.suite.seed)
        suite, attacks = self.suite, [MINIMAL] if entry.minimal else entry.attacks or self.suite.attacks
        with self._parsed.blaming((*keys, "eps")):
            threats = parse_norms(entry.norm or "linf", entry.radii())
        with self._parsed.blaming(keys if entry.budget else ("models", suite.models.index(model))):
            budget = parse_budget(**_joint_budget(model, entry))
        if budget and not (entry.attacks or entry.minimal):
            attacks = [RANDOM_SEARCH]  # the suite's attacks are for its white-box threat models
        listed_at = (*keys, "attacks") if entry.attacks or "attacks" not in suite.model_fields_set else ("attacks",)
        for place, spec in enumerate(attacks):
            with self._parsed.blaming((*listed_at, place)):
                EvalConfig(threats, [spec], budget=budget)
        options = suite.model_dump(include={"per_class", "calibration", "batch_size", "seed"})
        with self._parsed.blaming(keys):
            return EvalConfig(threats, attacks, entry.tuning, budget=budget, **options)


def _joint_budget(model: SuiteModel, threat: SuiteThreat) -> dict[str, Any]:
    for key, value in threat.budget.items():
        if (own := model.budget.get(key, value)) != value:
            raise InputError(
                f"this threat model has `{key}: {value}`, but the model {model.label} has `{key}: {own}`: "
                "give it in one place only"
            )
    return model.budget | threat.budget


def _threats_of(configs: list[EvalConfig]) -> list[Threat]:
    return [threat for config in configs for threat in config.threats]


def _covered_by(gate: GateEntry, threats: list[Threat]) -> list[Threat]:
    return [one for one in threats if _admits(gate.norm, one.norm) and _admits(gate.eps, one.eps)]


def _admits(wanted: Sequence[object] | None, value: object) -> bool:
    return not wanted or value in wanted

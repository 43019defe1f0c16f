"""What a suite file may say. Each value is checked here as far as it can be alone."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from robench.documents import Document
from robench.loading.description import Count, DataEntry, Description, ModelEntry, Several, ThreatEntry
from robench.quantities import parse_number, parse_share, parse_tolerance
from robench.results.gates import Accuracy, Bound

Share = Annotated[float, BeforeValidator(lambda value: parse_share(value, "the share"))]
Tolerance = Annotated[float, BeforeValidator(parse_tolerance)]
Radius = Annotated[float, BeforeValidator(lambda value: parse_number(value, "eps"))]


def _shorthand_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


class SuiteThreat(ThreatEntry):
    eps: Several[str]
    attacks: Several[str] | None = None
    """In place of the suite's."""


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
    models: Several[Annotated[ModelEntry, _shorthand_for("model")]]
    data: Several[Annotated[DataEntry, _shorthand_for("dataset")]] = Field(default_factory=lambda: [DataEntry()])
    threats: Several[Annotated[SuiteThreat, _shorthand_for("eps")]]
    attacks: Several[str] = Field(default_factory=lambda: ["sieve"])
    gates: Several[GateEntry] = Field(default_factory=list)
    per_class: bool = False
    calibration: bool = False
    batch_size: Count | None = None
    seed: int = 0

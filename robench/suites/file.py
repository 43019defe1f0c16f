"""What a suite file may say. Each value is checked here as far as it can be alone."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from robench.documents import D, Document, MayBeEmpty, Parsed, anywhere, parse_document, unless_blank
from robench.files import PathLike
from robench.quantities import listed, parse_number, parse_share, parse_tolerance
from robench.results.gates import Accuracy, Bound

FORMAT = 1
"""It rises only when an old file would mean something else. New keys do not need it: old releases refuse them."""

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    items = [value] if isinstance(value, dict) else value if isinstance(value, list) else listed(value)
    if not items:
        raise ValueError("is empty")
    return items


def _standing_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


Several = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, one value, or text with commas."""
Share = Annotated[float, BeforeValidator(lambda value: parse_share(value, "the share"))]
Tolerance = Annotated[float, BeforeValidator(parse_tolerance)]
Radius = Annotated[float, BeforeValidator(lambda value: parse_number(value, "eps"))]
Count = Annotated[int, Field(gt=0)]


class Framed(Document):
    """These may belong to a model or to a data set."""

    name: str | None = None
    image_size: str | list[int] | None = None
    crop: str | None = None
    class_map: str | dict[str, str] | None = None
    allow_low_accuracy: bool | None = None


class ModelEntry(Framed):
    model: str | None = None
    weights: str | None = None
    weights_key: str | None = None
    arch: str | None = None
    mean: str | list[str] | None = None
    std: str | list[str] | None = None
    channel_order: str | None = None
    layout: str | None = None
    surrogate: str | None = None
    bpda: Several[str] | None = None
    eot_samples: Count | None = None
    reject_class: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.model or self.arch or ""


class DataEntry(Framed):
    dataset: str | None = None
    data_root: str | None = None
    labels: str | None = None
    part: Literal["test", "validation", "train", "all"] | None = None
    samples: Count | None = None

    @property
    def label(self) -> str:
        return self.name or self.dataset or ""


class ThreatEntry(Document):
    norm: str = "linf"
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

    # Which figures it applies to. By default all.
    model: Several[str] | None = None
    data: Several[str] | None = None
    norm: Several[str] | None = None
    eps: Several[Radius] | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.floor is None) == (self.baseline is None):
            raise ValueError("a gate has either a floor or a baseline")
        foreign = {"bound"} if self.floor is None else {"baseline_model", "alpha", "tolerance"}
        for key in sorted(foreign & self.model_fields_set):
            raise ValueError(f"{key} is for a gate with a {'floor' if self.floor is None else 'baseline'}")
        return self

    @property
    def label(self) -> str:
        if self.floor is None:
            return self.name or f"no {self.accuracy} regression"
        return self.name or f"{self.accuracy}{' lower bound' * (self.bound == 'lower')} ≥ {self.floor * 100:g}%"


class SuiteFile(Document):
    format: int = FORMAT
    name: str | None = None
    models: Several[Annotated[ModelEntry, _standing_for("model")]]
    data: Several[Annotated[DataEntry, _standing_for("dataset")]] = Field(default_factory=lambda: [DataEntry()])
    threats: Several[Annotated[ThreatEntry, _standing_for("eps")]]
    attacks: Several[str] = Field(default_factory=lambda: ["sieve"])
    gates: Several[GateEntry] = Field(default_factory=list)
    per_class: bool = False
    calibration: bool = False
    batch_size: Count | None = None
    seed: int = 0


def read_suite(path: PathLike, kind: type[D], may_be_empty: MayBeEmpty = unless_blank) -> tuple[D, Parsed]:
    parsed = parse_document(path, anywhere)
    # First, since a later format's keys would all look like mistakes.
    if (written := parsed.values.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise parsed.mistake(("format",), f"this release reads format {FORMAT}, not {written!r}: upgrade robench")
    parsed.require_values(may_be_empty)
    return parsed.validate(kind), parsed

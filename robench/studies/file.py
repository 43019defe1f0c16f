"""What a study file may say, checked as far as it can be without choosing a size."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from robench.documents import Document, Keys
from robench.errors import unknown_name
from robench.loading.description import Count, Description, ParsedDescription, Several, ThreatEntry
from robench.models.architectures import check_architecture
from robench.models.factories import is_own_code
from robench.quantities import listed, parse_number
from robench.results.report import Plot
from robench.training.recipe import load_recipe

CLEAN, ROBUST = "attack.clean_accuracy", "attack.robust_accuracy"
READINGS = (
    *(CLEAN, ROBUST, "attack.clean_calibration_error"),
    *(f"spectrum.{images}{band}_accuracy" for images in ("clean", "attacked") for band in ("", "_low", "_high")),
    *(f"detect.{field}" for field in ("accuracy", "tpr", "fpr", "noise_fpr", "jpeg_fpr", "rounded_tpr", "rounded_fpr")),
)
"""A command, and a field of its record."""

_MayBeEmpty = BeforeValidator(lambda value: {} if value is None else value)
_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("a name is listed twice")
    return names


Names = Annotated[Several[str], AfterValidator(_distinct)]
Notes = Annotated[list[str], _OneOrMore]


def may_be_empty(keys: Keys, blank: bool) -> bool:
    """A key may be blank where its name is enough, or no result depends on it. `null` undoes an inherited value."""
    match keys:
        case ("models" | "sizes", _) | ("sizes", _, "models", _) | ("tables", _, "paper", _, *_):
            return True
        case ("compare" | "tables" | "figures" | "sizes",) | (*_, "notes" | "title"):
            return True
        case ("sizes", _, "models" | "data") | (*_, "recipe" | "arch" | "model" | "attack"):
            return False
    return not blank


class _IgnoringEmptyKeys(Document):
    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value not in (None, [])}


class TrainingEntry(Document):
    """How a model is trained. Any other key is a setting of the recipe."""

    model_config = ConfigDict(extra="allow")

    arch: str | None = None
    recipe: str | None = None
    seeds: Annotated[list[int], Field(min_length=1)] | None = None
    samples: Count | None = None
    test_samples: Count | None = None
    model: str | None = None
    """A registered model, which is used as it is."""

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        if self.arch and not is_own_code(self.arch):
            check_architecture(self.arch)
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice")
        if self.model and (unused := self.model_fields_set - {"model", "test_samples"}):
            raise ValueError(f"a registered model is used as it is, so it takes no {', '.join(sorted(unused))}")
        load_recipe({}, self.model_extra)
        return self


class MeasureEntry(ThreatEntry):
    read: str | None = None
    checkpoint: Literal["best", "last"] | None = None
    source: str | None = None
    samples: Count | None = None
    attack: str | None = None
    step_size: Several[str] | None = None  # type: ignore[assignment]
    """One, or one per ε."""

    @field_validator("read")
    @classmethod
    def _known(cls, read: str | None) -> str | None:
        if read is not None and read not in READINGS:
            raise unknown_name("reading", read, READINGS)
        return read


def _published(value: Any) -> Any:
    """`51.5`, `51.5%` or `51.5±0.2`, in percent, as a mean and a standard deviation from 0 to 1."""
    if value is None:
        return None
    parts = str(value).replace("+-", "±").replace("%", "").split("±", 1)
    share, *deviation = (round(parse_number(part, "a paper's value") / 100, 12) for part in parts)
    if not all(0 <= part <= 1 for part in (share, *deviation)):
        raise ValueError(f"a paper's value is in percent, from 0 to 100, not {value}")
    return share, next(iter(deviation), None)


def _require_percent(values: list[Any]) -> None:
    """One value under 1 among others is a model that an attack broke. If all are, they may be fractions of 1."""
    if not any("%" in str(value) for value in values):
        largest = max((_published(value)[0] for value in values), default=0)
        if 0 < largest <= 0.01:
            typed = largest * 100
            raise ValueError(f"a paper's value of {typed:g} is ambiguous: write {typed * 100:g}% or {typed:g}%")


PaperValue = tuple[float, float | None]
Published = Annotated[PaperValue | None, BeforeValidator(_published)]


class SectionEntry(_IgnoringEmptyKeys):
    """A table or a figure."""

    title: str | None = None
    dataset: str
    models: Names = Field(default_factory=list)
    measures: Names = Field(default_factory=list)
    notes: Notes = Field(default_factory=list)


class TableEntry(SectionEntry):
    paper: dict[str, Annotated[list[Published], _OneOrMore]] = Field(default_factory=dict)
    """For each model, a value per measure and ε."""

    @model_validator(mode="before")
    @classmethod
    def _rows_follow_the_paper(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("paper"), dict):
            _require_percent(listed(values["paper"].values()))
            return {"models": list(values["paper"])} | values
        return values


class FigureEntry(SectionEntry):
    plot: Plot


class Size(Document):
    """What differs from the rest of the file, which is the paper's size."""

    data: dict[str, str] | None = None
    """The data sets that are run, each with the one that is used in its place. By default all, as they are."""
    training: TrainingEntry = Field(default_factory=TrainingEntry)
    models: dict[str, Annotated[TrainingEntry, _MayBeEmpty]] | None = None
    """Those that are run. By default all."""
    samples: Count | None = None
    measures: dict[str, MeasureEntry] = Field(default_factory=dict)
    skip: Several[str] = Field(default_factory=list)
    """Measures, tables and figures."""
    notes: Notes = Field(default_factory=list)

    def dataset_for(self, dataset: str) -> str:
        return (self.data or {}).get(dataset, dataset)


class StudyFile(Description, _IgnoringEmptyKeys):
    title: str | None = None
    notes: Notes = Field(default_factory=list)
    wide: bool = False
    training: TrainingEntry = Field(default_factory=TrainingEntry)
    training_on: dict[str, TrainingEntry] = Field(default_factory=dict)
    models: dict[str, Annotated[TrainingEntry, _MayBeEmpty]]
    measures: dict[str, MeasureEntry] = Field(default_factory=dict)
    compare: list[tuple[str, str]] = Field(default_factory=list)
    tables: dict[str, TableEntry] = Field(default_factory=dict)
    figures: dict[str, FigureEntry] = Field(default_factory=dict)
    sizes: dict[str, Annotated[Size, _MayBeEmpty]] = Field(default_factory=dict)

    @field_validator("compare", mode="before")
    @classmethod
    def _in_pairs(cls, pairs: Any) -> Any:
        for pair in pairs if isinstance(pairs, list) else ():
            if not isinstance(pair, list) or len(pair) != 2 or pair[0] == pair[1]:
                raise ValueError("write pairs of different models, as in [[a, b], [a, c]]")
        return pairs

    @field_validator("sizes")
    @classmethod
    def _add_paper_size(cls, sizes: dict[str, Size]) -> dict[str, Size]:
        return sizes and {"paper": Size()} | sizes

    @property
    def is_replication(self) -> bool:
        return any(value for table in self.tables.values() for values in table.paper.values() for value in values)

    @property
    def sections(self) -> dict[tuple[str, str], SectionEntry]:
        """By the keys at which the file has them."""
        tables = {("tables", name): table for name, table in self.tables.items()}
        return {**tables, **{("figures", name): figure for name, figure in self.figures.items()}}

    def require_known_names(self, parsed: ParsedDescription) -> None:
        """Checks the names by which the parts of a study refer to each other."""
        require = parsed.require_known
        datasets = {entry.dataset for entry in self.sections.values()}
        skippable = [*self.measures, *self.tables, *self.figures]
        require(("training_on",), "data set", self.training_on, datasets)
        require(("compare",), "model", [model for pair in self.compare for model in pair], self.models)
        for name, measure in self.measures.items():
            require(("measures", name, "source"), "model", filter(None, [measure.source]), self.models)
        for keys, entry in self.sections.items():
            require((*keys, "models"), "model", entry.models, self.models)
            require((*keys, "paper"), "model", getattr(entry, "paper", ()), entry.models)
            require((*keys, "measures"), "measure", entry.measures, self.measures)
        for name, size in self.sizes.items():
            sources = [measure.source for measure in size.measures.values() if measure.source]
            require(("sizes", name, "data"), "data set", size.data, datasets)
            require(("sizes", name, "models"), "model", size.models, self.models)
            require(("sizes", name, "measures"), "measure", size.measures, self.measures)
            require(("sizes", name, "measures"), "model", sources, self.models)
            require(("sizes", name, "skip"), "measure, table or figure", size.skip, skippable)

"""From a study file and a size to the work that they ask for. Every mistake is found here, with its key and line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robench.documents import Document, Keys
from robench.errors import unknown_name
from robench.loading.description import read_description
from robench.models.architectures import check_architecture
from robench.results.report import Plot
from robench.studies.file import ROBUST, MeasureEntry, PaperValue, SectionEntry, Size, StudyFile, may_be_empty
from robench.studies.location import as_typed, is_called
from robench.studies.work import Column, Measurement, StudyModel, columns_of
from robench.training.recipe import load_recipe, recipe_path

MOST_MEASUREMENTS = 20_000
PLOTTED_COMMAND = {
    "eigenvalues": "features",
    "variation": "features",
    "layers": "layers",
    "histograms": "detect",
    "grad-cam": "explain",
    "examples": "explain",
    "bands": "explain",
}
PLOTS_OF_EVERY_SEED = ("eigenvalues", "calibration")
BOUNDED_BY_SIEVE = (ROBUST, "spectrum.attacked_accuracy")


@dataclass(frozen=True)
class RowPlan:
    """One model under one column, with a measurement per seed. It has none if this size does not run it."""

    model: str
    column: Column
    paper: PaperValue | None
    measured: list[Measurement]
    sieve: list[Measurement]


@dataclass(frozen=True)
class SectionPlan:
    """A table or a figure."""

    keys: tuple[str, str]
    entry: SectionEntry
    plot: Plot | None
    """None for a table."""
    dataset: str
    """As the size names it."""
    models: dict[str, list[StudyModel]]
    rows: list[RowPlan]

    @property
    def name(self) -> str:
        return self.keys[1]


class StudyPlan:
    """Making one checks all that can be checked without data. With no size it is the file as written."""

    def __init__(self, path: Path, size: str | None = None, only: Sequence[str] = ()) -> None:
        self.file, self.parsed = read_description(path, StudyFile, may_be_empty)
        self.name = self.file.name or path.stem
        sizes = {name.lower(): name for name in self.file.sizes}
        if size is not None and size.lower() not in sizes:
            raise unknown_name(f"size of {self.name}", size, self.file.sizes)
        self.size_name = size and sizes[size.lower()]
        self.size = self.file.sizes[self.size_name] if self.size_name else Size()
        self.file.require_known_names(self.parsed)
        self.columns = {name: self._columns(name, self.size) for name in self.file.measures}
        self._seeds: dict[tuple[str, str], list[StudyModel]] = {}
        self._measurement_count = 0
        sections = [self._section(keys, entry) for keys, entry in self.file.sections.items()]
        if not sections:
            raise self.parsed.mistake((), "a study needs tables or figures")
        for wanted in only:
            if not any(is_called(one.name, wanted) for one in sections):
                raise unknown_name("table or figure", wanted, [as_typed(one.name) for one in sections])
        self.sections = [one for one in sections if not only or any(is_called(one.name, name) for name in only)]

    @property
    def measurements(self) -> list[Measurement]:
        rows = [row for section in self.sections for row in section.rows]
        return list(dict.fromkeys(one for row in rows for one in (*row.measured, *row.sieve)))

    @property
    def models(self) -> list[StudyModel]:
        shown = [one for section in self.sections for seeds in section.models.values() for one in seeds]
        return list(dict.fromkeys([*shown, *(one.source for one in self.measurements if one.source)]))

    @property
    def datasets(self) -> dict[str, Keys]:
        """Those in use, each with the first place at which the file asks for it."""
        return {
            model.dataset: (*section.keys, "dataset")
            for section in reversed(self.sections)
            for seeds in section.models.values()
            for model in seeds
        }

    def seeds_of(self, name: str, dataset: str) -> list[StudyModel]:
        """`dataset` is as the file has it. Empty if this size does not run the model."""
        if self.size.models is not None and name not in self.size.models:
            return []
        if (name, dataset) not in self._seeds:
            with self.parsed.blaming(("models", name)):
                self._seeds[name, dataset] = self._resolved(name, dataset)
        return self._seeds[name, dataset]

    def _resolved(self, name: str, dataset: str) -> list[StudyModel]:
        file, size = self.file, self.size
        resized = (size.models or {}).get(name)
        settings = _merged(file.training, file.training_on.get(dataset), file.models[name], size.training, resized)
        keys = ("model", "arch", "recipe", "seeds", "samples", "test_samples")
        registered, arch, recipe, seeds, samples, test_samples = (settings.pop(key, None) for key in keys)
        model = StudyModel(name, self.parsed.dataset(size.dataset_for(dataset)), test_samples=test_samples)
        if registered and not (resized and resized.arch):
            return [replace(model, registered=registered)]
        arch = self.parsed.spec(arch or name)
        model = replace(model, arch=arch, own_code=check_architecture(arch), samples=samples)
        chosen = load_recipe(recipe_path(recipe or "standard", self.parsed.folder), settings)
        return [replace(model, recipe=chosen, seed=seed) for seed in seeds or [0]]

    def _columns(self, measure: str, size: Size) -> list[Column]:
        entry = MeasureEntry(**_merged(self.file.measures[measure], size.measures.get(measure)))
        with self.parsed.blaming(("measures", measure)):
            return columns_of(measure, entry, size.samples, self.parsed)

    def _published(self, keys: Keys, entry: SectionEntry) -> dict[tuple[object, ...], PaperValue | None]:
        """By model and the `paper_key` of a column."""
        columns = [column for measure in entry.measures for column in self._columns(measure, Size())]
        published: dict[tuple[object, ...], PaperValue | None] = {}
        for model, values in getattr(entry, "paper", {}).items():
            if len(values) != len(columns):
                problem = f"it needs {len(columns)} values, one per measure and ε, not {len(values)}"
                raise self.parsed.mistake((*keys, "paper", model), problem)
            published |= {(model, one.paper_key): value for one, value in zip(columns, values, strict=True) if value}
        return published

    def _section(self, keys: tuple[str, str], entry: SectionEntry) -> SectionPlan:
        columns = [column for measure in entry.measures for column in self.columns[measure]]
        plot: Plot | None = getattr(entry, "plot", None)
        if not entry.models or (not columns and plot != "calibration"):
            raise self.parsed.mistake(keys, f"it needs {'measures' if entry.models else 'models'}")
        published = {} if plot else self._published(keys, entry)
        threats = {(column.settings.norm, column.settings.eps) for column in columns}
        same_threat_twice = plot in ("examples", "bands") and len(threats) < len(columns)
        if same_threat_twice or (plot == "grad-cam" and len(entry.measures) > 1):
            raise self.parsed.mistake((*keys, "measures"), "one plot cannot tell these attacks apart: make two figures")
        runs = keys[1] not in self.size.skip and entry.dataset in (self.size.data or [entry.dataset])
        most_seeds = 1 if plot and plot not in PLOTS_OF_EVERY_SEED else None
        models = {name: self.seeds_of(name, entry.dataset)[:most_seeds] if runs else [] for name in entry.models}
        self._measurement_count += len(columns) * sum(len(seeds) or 1 for seeds in models.values())
        if self._measurement_count > MOST_MEASUREMENTS:
            raise self.parsed.mistake(keys, f"the study goes past the limit of {MOST_MEASUREMENTS:,} measurements")
        rows = []
        for column in columns:
            command = PLOTTED_COMMAND.get(plot, "") if plot else column.command
            with self.parsed.blaming(("measures", column.measure)):
                column.check(command, keys[1])
            for name, seeds in models.items():
                measured = self._measurements(seeds, column, command, entry.dataset)
                sieve = [one.under_sieve() for one in measured if not plot and column.read in BOUNDED_BY_SIEVE]
                # Where the paper's attack is too slow for this size, sieve still gives a result.
                measured = [] if column.measure in self.size.skip else measured
                rows.append(RowPlan(name, column, published.get((name, column.paper_key)), measured, sieve))
        if rows:
            used = {row.model for row in rows if row.measured or row.sieve}
            models = {name: seeds for name, seeds in models.items() if name in used}
        dataset = self.size.dataset_for(entry.dataset) if runs else entry.dataset
        return SectionPlan(keys, entry, plot, dataset, models, rows)

    def _measurements(self, seeds: list[StudyModel], column: Column, command: str, dataset: str) -> list[Measurement]:
        sources = self.seeds_of(column.source, dataset) if column.source and seeds else []
        if column.source and not sources:
            return []
        measured = []
        for place, model in enumerate(seeds):
            if column.last and model.registered:
                problem = f"{model.label} has no last checkpoint in this study"
                raise self.parsed.mistake(("measures", column.measure), problem)
            source = sources[place % len(sources)] if sources else None
            if source and not (source.registered or model.registered) and source.recipe.split != model.recipe.split:
                problem = f"{source.label} and {model.label} have different splits, and so no test images in common"
                raise self.parsed.mistake(("measures", column.measure), problem)
            # `test_samples` limits only white-box attacks: a source's examples are made once for all of its targets.
            white_box = not source and column.settings.eps > 0
            settings = column.settings.on_at_most(model.test_samples if white_box else None)
            measured.append(Measurement(command, model, settings, column.last, source))
        return measured


def _merged(*layers: Document | None) -> dict[str, Any]:
    """The keys that each layer sets, over those of the layers before it."""
    return {key: value for layer in layers if layer for key, value in layer.model_dump(exclude_unset=True).items()}

"""From a study file and a size to the work that they ask for. Every mistake is found here, with its key and line."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robench.data.named import known_name
from robench.documents import Keys
from robench.errors import unknown_name
from robench.files import data_folder
from robench.models.architectures import check_architecture
from robench.studies.columns import Column, columns_of
from robench.studies.file import (
    ROBUST,
    Figure,
    FigureEntry,
    MeasureEntry,
    ModelEntry,
    Size,
    StudyFile,
    TableEntry,
    beside,
    may_be_empty,
)
from robench.studies.references import as_typed, is_called, require_known_names
from robench.studies.work import Measurement, StudyModel, at_most
from robench.suites.file import read_suite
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
class Cell:
    """One model under one column, with a measurement for each seed. It has none if this size does not run it."""

    model: str
    column: Column
    measured: list[Measurement]
    sieve: list[Measurement]


@dataclass(frozen=True)
class Planned:
    """A table or a figure."""

    keys: tuple[str, str]
    entry: TableEntry | FigureEntry
    dataset: str | None
    """None if this size does not run it."""
    learners: dict[str, list[StudyModel]]
    cells: list[Cell]
    published: dict[tuple[object, ...], Figure]
    """By model and the subject of a column."""

    @property
    def name(self) -> str:
        return self.keys[1]


class StudyPlan:
    """Making one checks all that can be checked without data. With no size it is the file as written."""

    def __init__(self, path: Path, size: str | None = None, only: Sequence[str] = ()) -> None:
        self.file, self.parsed = read_suite(path, StudyFile, may_be_empty)
        self.name, self.folder = self.file.name or path.stem, path.absolute().parent
        sizes = {name.lower(): name for name in self.file.sizes}
        if size is not None and size.lower() not in sizes:
            raise unknown_name(f"size of {self.name}", size, self.file.sizes)
        self.size_name = size and sizes[size.lower()]
        self.size = self.file.sizes[self.size_name] if self.size_name else Size()
        require_known_names(self.file, self.parsed)
        self.columns = {name: self._columns(name, self.size) for name in self.file.measures}
        self._learners: dict[tuple[str, str], list[StudyModel]] = {}
        self._room = MOST_MEASUREMENTS
        exhibits = [self._planned(keys, entry) for keys, entry in self.file.exhibits.items()]
        if not exhibits:
            raise self.parsed.mistake((), "a study needs tables or figures")
        for wanted in only:
            if not any(is_called(one.name, wanted) for one in exhibits):
                raise unknown_name("table or figure", wanted, [as_typed(one.name) for one in exhibits])
        self.exhibits = [one for one in exhibits if not only or any(is_called(one.name, name) for name in only)]

    @property
    def measurements(self) -> list[Measurement]:
        cells = [cell for exhibit in self.exhibits for cell in exhibit.cells]
        return list(dict.fromkeys(one for cell in cells for one in (*cell.measured, *cell.sieve)))

    @property
    def learners(self) -> list[StudyModel]:
        shown = [one for exhibit in self.exhibits for seeds in exhibit.learners.values() for one in seeds]
        return list(dict.fromkeys([*shown, *(one.source for one in self.measurements if one.source)]))

    @property
    def datasets(self) -> dict[str, Keys]:
        """Those in use, each with a place at which the file asks for it."""
        return {
            learner.dataset: (*exhibit.keys, "dataset")
            for exhibit in reversed(self.exhibits)
            for seeds in exhibit.learners.values()
            for learner in seeds
        }

    def seeds_of(self, model: str, dataset: str) -> list[StudyModel]:
        """`dataset` is as the file has it. Empty if this size does not run the model."""
        if (model, dataset) not in self._learners:
            runs = self.size.models is None or model in self.size.models
            with self.parsed.blaming(("models", model)):
                self._learners[model, dataset] = self._resolved(model, dataset) if runs else []
        return self._learners[model, dataset]

    def _resolved(self, model: str, dataset: str) -> list[StudyModel]:
        file, size, nothing = self.file, self.size, ModelEntry()
        layers = [file.training, file.training_on.get(dataset, nothing), file.models[model], size.training]
        settings: dict[str, Any] = {}
        for layer in [*layers, resized := (size.models or {}).get(model, nothing)]:
            settings |= layer.model_dump(exclude_unset=True)
        keys = ("model", "arch", "recipe", "seeds", "samples", "test_samples")
        registered, arch, recipe, seeds, samples, test_samples = (settings.pop(key, None) for key in keys)
        learner = StudyModel(model, self._located((size.data or {}).get(dataset, dataset)), test_samples=test_samples)
        if registered and not resized.arch:
            return [replace(learner, registered=registered)]
        arch = beside(self.folder, arch or model)
        learner = replace(learner, arch=arch, own_code=check_architecture(arch), samples=samples)
        chosen = load_recipe(recipe_path(recipe or "standard", self.folder), settings)
        return [replace(learner, recipe=chosen, seed=seed) for seed in seeds or [0]]

    def _located(self, dataset: str) -> str:
        """A path is taken from the study's folder or the data root, never from the folder that the command runs in."""
        places = [folder / Path(dataset).expanduser() for folder in (self.folder, data_folder().absolute())]
        return known_name(dataset) or str(next(filter(os.path.exists, places), places[0]))

    def _columns(self, measure: str, size: Size) -> list[Column]:
        layers = [self.file.measures[measure], size.measures.get(measure, MeasureEntry())]
        with self.parsed.blaming(("measures", measure)):
            return columns_of(measure, layers, size.samples, self.folder)

    def _published(self, keys: Keys, entry: TableEntry) -> dict[tuple[object, ...], Figure]:
        columns = [column for measure in entry.measures for column in self._columns(measure, Size())]
        for model, figures in entry.paper.items():
            if len(figures) != len(columns):
                problem = f"its measures and their radii make {len(columns)} figures, not {len(figures)}"
                raise self.parsed.mistake((*keys, "paper", model), problem)
        return {
            (model, column.subject): figure
            for model, figures in entry.paper.items()
            for column, figure in zip(columns, figures, strict=True)
            if figure
        }

    def _planned(self, keys: tuple[str, str], entry: TableEntry | FigureEntry) -> Planned:
        columns = [column for measure in entry.measures for column in self.columns[measure]]
        plot = entry.plot if isinstance(entry, FigureEntry) else None
        if not entry.models or (not columns and plot != "calibration"):
            raise self.parsed.mistake(keys, f"it needs {'measures' if entry.models else 'models'}")
        published = self._published(keys, entry) if isinstance(entry, TableEntry) else {}
        threats = {(column.options.norm, column.options.eps) for column in columns}
        if (plot == "grad-cam" and len(entry.measures) > 1) or (
            plot in ("examples", "bands") and len(threats) < len(columns)
        ):
            raise self.parsed.mistake(
                (*keys, "measures"), "a picture cannot tell these attacks apart: make two figures"
            )
        runs = keys[1] not in self.size.skip and entry.dataset in (self.size.data or [entry.dataset])
        count = 1 if plot and plot not in PLOTS_OF_EVERY_SEED else None
        learners = {model: self.seeds_of(model, entry.dataset)[:count] if runs else [] for model in entry.models}
        self._room -= len(columns) * sum(len(seeds) or 1 for seeds in learners.values())
        if self._room < 0:
            raise self.parsed.mistake(keys, f"the study goes past the limit of {MOST_MEASUREMENTS:,} measurements")
        cells = []
        for column in columns:
            command = PLOTTED_COMMAND.get(plot, "") if plot else column.command
            with self.parsed.blaming(("measures", column.measure)):
                column.check(command, keys[1])
            cells += [self._cell(model, seeds, column, command, entry) for model, seeds in learners.items()]
        dataset = (self.size.data or {}).get(entry.dataset, entry.dataset) if runs else None
        used = {cell.model for cell in cells if cell.measured or cell.sieve} if cells else learners.keys()
        return Planned(
            keys, entry, dataset, {model: learners[model] for model in learners if model in used}, cells, published
        )

    def _cell(
        self, model: str, seeds: list[StudyModel], column: Column, command: str, entry: TableEntry | FigureEntry
    ) -> Cell:
        sources = self.seeds_of(column.source, entry.dataset) if column.source and seeds else []
        if column.source and not sources:
            return Cell(model, column, [], [])
        measured = []
        for place, learner in enumerate(seeds):
            if column.last and learner.registered:
                raise self.parsed.mistake(("measures", column.measure), f"{model} has no last checkpoint in this study")
            # Examples from a source are made once, so all of its targets get as many.
            cheap = sources or column.options.eps == 0
            samples = at_most(column.options.samples, None if cheap else learner.test_samples)
            source = sources[place % len(sources)] if sources else None
            if source and not (source.registered or learner.registered) and source.recipe.split != learner.recipe.split:
                problem = f"{source.label} and {model} have different splits, and so no test images in common"
                raise self.parsed.mistake(("measures", column.measure), problem)
            measured.append(
                Measurement(command, learner, replace(column.options, samples=samples), column.last, source)
            )
        bounded = isinstance(entry, TableEntry) and column.read in BOUNDED_BY_SIEVE
        sieve = [one.under_sieve() for one in measured if bounded]
        # Where the paper's attack is too slow for this size, sieve still gives a figure.
        return Cell(model, column, [] if column.measure in self.size.skip else measured, sieve)

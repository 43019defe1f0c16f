"""From a study file and a size to the work that they ask for. Every mistake is found here, with its key and line."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robench.api.suite_file import read_suite
from robench.attacks.threats import parse_threat
from robench.data.named import known_name
from robench.documents import Keys
from robench.errors import InputError, unknown_name
from robench.files import data_folder
from robench.models.architectures import check_architecture
from robench.registry.card import slug
from robench.studies.file import CLEAN, ROBUST, FigureEntry, ModelEntry, Size, StudyFile, TableEntry
from robench.studies.work import Learner, Measurement, Options, at_most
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
    learners: dict[str, list[Learner]]
    cells: list[Cell]

    @property
    def name(self) -> str:
        return self.keys[1]


class StudyPlan:
    """Making one checks all that can be checked without data. With no size it is the file as written."""

    def __init__(self, path: Path, size: str | None = None, only: Sequence[str] = ()) -> None:
        self.file, self.parsed = read_suite(path, StudyFile)
        self.name, self.folder = self.file.name or path.stem, path.absolute().parent
        sizes = {name.lower(): name for name in self.file.sizes}
        if size is not None and size.lower() not in sizes:
            raise unknown_name(f"size of {self.name}", size, self.file.sizes)
        self.size_name = size and sizes[size.lower()]
        self.size = self.file.sizes[self.size_name] if self.size_name else Size()
        self._require_known_names()
        self.columns = {name: self._columns(name) for name in self.file.measures}
        self._learners: dict[tuple[str, str], list[Learner]] = {}
        self._room = MOST_MEASUREMENTS
        exhibits = [self._planned(keys, entry) for keys, entry in self.file.exhibits.items()]
        if not exhibits:
            raise self.parsed.mistake((), "a study needs tables or figures")
        for wanted in only:
            if not any(_is_called(one.name, wanted) for one in exhibits):
                raise unknown_name("table or figure", wanted, [slug(one.name) for one in exhibits])
        self.exhibits = [one for one in exhibits if not only or any(_is_called(one.name, name) for name in only)]

    @property
    def measurements(self) -> list[Measurement]:
        cells = [cell for exhibit in self.exhibits for cell in exhibit.cells]
        return list(dict.fromkeys(one for cell in cells for one in (*cell.measured, *cell.sieve)))

    @property
    def learners(self) -> list[Learner]:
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

    def seeds_of(self, model: str, dataset: str) -> list[Learner]:
        """`dataset` is as the file has it. Empty if this size does not run the model."""
        if (model, dataset) not in self._learners:
            runs = self.size.models is None or model in self.size.models
            with self.parsed.blaming(("models", model)):
                self._learners[model, dataset] = self._resolved(model, dataset) if runs else []
        return self._learners[model, dataset]

    def _resolved(self, model: str, dataset: str) -> list[Learner]:
        file, size, nothing = self.file, self.size, ModelEntry()
        layers = [file.training, file.training_on.get(dataset, nothing), file.models[model], size.training]
        settings: dict[str, Any] = {}
        for layer in [*layers, (size.models or {}).get(model, nothing)]:
            settings |= layer.model_dump(exclude_unset=True)
        keys = ("model", "arch", "recipe", "seeds", "samples", "test_samples")
        registered, arch, recipe, seeds, samples, test_samples = (settings.pop(key, None) for key in keys)
        learner = Learner(model, self._located((size.data or {}).get(dataset, dataset)), test_samples=test_samples)
        if registered:
            return [replace(learner, registered=registered)]
        arch = arch or model
        if arch.rpartition(":")[0].endswith(".py"):
            arch = str(self.folder / Path(arch).expanduser())
        learner = replace(learner, arch=arch, own_code=check_architecture(arch), samples=samples)
        chosen = load_recipe(recipe_path(recipe or "standard", self.folder), settings)
        return [replace(learner, recipe=chosen, seed=seed) for seed in seeds or [0]]

    def _located(self, dataset: str) -> str:
        """A path is taken from the study's folder or the data root, never from the folder that the command runs in."""
        places = [folder / Path(dataset).expanduser() for folder in (self.folder, data_folder().absolute())]
        return known_name(dataset) or str(next(filter(os.path.exists, places), places[0]))

    def _columns(self, measure: str) -> list[Column]:
        layers = (self.file.measures[measure], self.size.measures.get(measure))
        given = {key: value for one in layers if one for key, value in one.model_dump(exclude_unset=True).items()}
        given = {key: value for key, value in given.items() if value is not None}
        read, source, last = given.pop("read", ROBUST), given.pop("source", None), given.pop("checkpoint", 0) == "last"
        given["samples"] = at_most(given.get("samples"), self.size.samples)
        with self.parsed.blaming(("measures", measure)):
            if source and read != ROBUST:
                raise InputError("a measure with a source reads robust accuracy")
            if read.startswith(CLEAN.removesuffix("accuracy")):
                return [Column(measure, read, Options(0, "fgsm", samples=given["samples"]), last, None)]
            if not (radii := given.pop("eps", None)):
                raise InputError(f"it needs an eps, or `read: {CLEAN}`")
            sizes = given.pop("step_size", [None])
            if len(sizes) not in (1, len(radii)):
                raise InputError("give one step_size, or one for each eps")
            threats = [parse_threat(given.get("norm", "linf"), eps) for eps in radii]
            given["norm"] = threats[0].norm
            return [
                Column(
                    measure,
                    read,
                    Options(**given, eps=threat.eps, step_size=size),
                    last,
                    source,
                )
                for threat, size in zip(threats, sizes * len(radii), strict=False)
            ]

    def _planned(self, keys: tuple[str, str], entry: TableEntry | FigureEntry) -> Planned:
        columns = [column for measure in entry.measures for column in self.columns[measure]]
        plot = entry.plot if isinstance(entry, FigureEntry) else None
        if not entry.models or (not columns and plot != "calibration"):
            raise self.parsed.mistake(keys, f"it needs {'measures' if entry.models else 'models'}")
        for model, figures in entry.paper.items() if isinstance(entry, TableEntry) else ():
            if len(figures) != len(columns):
                problem = f"its measures and their radii make {len(columns)} figures, not {len(figures)}"
                raise self.parsed.mistake((*keys, "paper", model), problem)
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
                _require_fit(column, command, keys[1])
            cells += [self._cell(model, seeds, column, command, entry) for model, seeds in learners.items()]
        dataset = (self.size.data or {}).get(entry.dataset, entry.dataset) if runs else None
        used = {cell.model for cell in cells if cell.measured or cell.sieve} if cells else learners.keys()
        return Planned(keys, entry, dataset, {model: learners[model] for model in learners if model in used}, cells)

    def _cell(
        self, model: str, seeds: list[Learner], column: Column, command: str, entry: TableEntry | FigureEntry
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
            measured.append(
                Measurement(command, learner, replace(column.options, samples=samples), column.last, source)
            )
        bounded = isinstance(entry, TableEntry) and column.read in BOUNDED_BY_SIEVE
        sieve = [one.under_sieve() for one in measured if bounded]
        # Where the paper's attack is too slow for this size, sieve still gives a figure.
        return Cell(model, column, [] if column.measure in self.size.skip else measured, sieve)

    def _require_known_names(self) -> None:
        file = self.file
        datasets = {entry.dataset for entry in file.exhibits.values()}
        skippable = [*file.measures, *file.tables, *file.figures]
        self._require(("training_on",), "data set", file.training_on, datasets)
        self._require(("compare",), "model", [model for pair in file.compare for model in pair], file.models)
        for name, measure in file.measures.items():
            self._require(("measures", name, "source"), "model", filter(None, [measure.source]), file.models)
        for keys, entry in file.exhibits.items():
            self._require((*keys, "models"), "model", entry.models, file.models)
            self._require((*keys, "paper"), "model", getattr(entry, "paper", ()), entry.models)
            self._require((*keys, "measures"), "measure", entry.measures, file.measures)
        for name, size in file.sizes.items():
            sources = [measure.source for measure in size.measures.values() if measure.source]
            self._require(("sizes", name, "data"), "data set", size.data or (), datasets)
            self._require(("sizes", name, "models"), "model", size.models or (), file.models)
            self._require(("sizes", name, "measures"), "measure", size.measures, file.measures)
            self._require(("sizes", name, "measures"), "model", sources, file.models)
            self._require(("sizes", name, "skip"), "measure, table or figure", size.skip, skippable)

    def _require(self, keys: Keys, kind: str, names: Iterable[str], known: Iterable[str]) -> None:
        for name in sorted(set(names) - set(known)):
            raise self.parsed.mistake(self.parsed.written((*keys, name)), str(unknown_name(kind, name, known)))


def _require_fit(column: Column, command: str, exhibit: str) -> None:
    if not command:
        raise InputError(f"{exhibit} is drawn from training logs, and takes no measures")
    if column.source and command not in ("transfer", "explain"):
        raise InputError(f"{exhibit} attacks each model itself, and takes no measure with a source")
    column.options.check(command)


def _is_called(name: str, wanted: str) -> bool:
    """`table-1` is Table 1 on every data set, but not Table 10. `figure-6` is Figures 6a and 6b."""
    return name == wanted or bool(slug(wanted) and re.match(rf"{re.escape(slug(wanted))}[a-z]?(-|$)", slug(name)))

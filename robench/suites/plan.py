"""From a suite file to the work that it asks for. Every mistake is found here, with its key and line."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from robench.attacks.threats import Threat, parse_threat
from robench.data.named import known_name
from robench.documents import Keys
from robench.errors import InputError, unknown_name
from robench.evaluation.task import EvalConfig, EvalTask, parse_threats
from robench.files import PathLike, data_folder
from robench.loading.adaptive import AdaptiveOptions, adapted, parse_bpda
from robench.loading.model_and_data import ModelAndData, load_model_and_data
from robench.loading.models import is_file_name
from robench.loading.options import checked_options
from robench.models.checkpoints import require_file
from robench.quantities import format_eps
from robench.results.attack import AttackResult
from robench.suites.baselines import Baseline
from robench.suites.file import DataEntry, GateEntry, ModelEntry, SuiteFile, ThreatEntry, read_suite


@dataclass(frozen=True)
class Check:
    """A gate, at one ε of a job."""

    gate: GateEntry
    threat: Threat
    baseline: AttackResult | None


@dataclass
class GatedTask:
    assignment: EvalTask
    checks: list[Check]


class SuitePlan:
    """Making one checks all that can be checked without loading a model."""

    def __init__(self, path: PathLike, updating_baselines: bool = False) -> None:
        self.suite, self._parsed = read_suite(path, SuiteFile)
        self.name = self.suite.name or Path(path).stem
        self.folder = Path(path).expanduser().absolute().parent
        self._model_sources = [self._source(("models", index), one) for index, one in enumerate(self.suite.models)]
        self._data_sources = [self._source(("data", index), one) for index, one in enumerate(self.suite.data)]
        self._settings = [self._settings_of(index, one) for index, one in enumerate(self.suite.threats)]
        self._require_distinct()
        self.baseline_paths = {self._beside(gate.baseline) for gate in self.suite.gates if gate.baseline}
        self._gates = [
            (index, gate) for index, gate in enumerate(self.suite.gates) if not (updating_baselines and gate.baseline)
        ]
        self._baselines: dict[int, Baseline] = {}
        for index, gate in enumerate(self.suite.gates):
            self._require_something_to_judge(("gates", index), gate)
            if gate.baseline and not updating_baselines:
                with self._parsed.blaming(("gates", index, "baseline")):
                    self._baselines[index] = Baseline(self._beside(gate.baseline), gate.baseline_model)

    def jobs(self, device: torch.device) -> list[GatedTask]:
        """Loads every model with its images, and finds every baseline figure."""
        jobs = []
        for model, data in product(range(len(self.suite.models)), range(len(self.suite.data))):
            loaded, entry = self._loaded(model, data, device), self.suite.data[data]
            for index, settings in enumerate(self._settings):
                with self._parsed.blaming(("threats", index)):
                    assignment = EvalTask(loaded, settings, device)
                jobs.append(GatedTask(assignment, list(self._checks(assignment, self.suite.models[model], entry))))
        return jobs

    def _loaded(self, model: int, data: int, device: torch.device) -> ModelAndData:
        source = self._data_sources[data] | self._model_sources[model]
        entry, images = self.suite.models[model], self.suite.data[data]
        adaptive: Any = {key: source.pop(key) for key in AdaptiveOptions.__annotations__ if key in source}
        with self._parsed.blaming(("models", model), f"on {images.label}: " if len(self.suite.data) > 1 else ""):
            loaded = load_model_and_data(source.pop("model", None), device=device, **source)
            loaded = adapted(loaded, adaptive, device)
        if len(loaded.images) < (images.samples or 0):
            raise self._mistake(("data", data, "samples"), f"there are only {len(loaded.images):,} images")
        if images.name or len(self.suite.data) > 1:
            loaded.images.name = images.label or loaded.images.name
        return replace(loaded, name=entry.label)

    def _checks(self, assignment: EvalTask, model: ModelEntry, data: DataEntry) -> Iterator[Check]:
        for index, gate in self._gates:
            if not (_admits(gate.model, model.label) and _admits(gate.data, data.label)):
                continue
            threats = self._threats_of(gate)
            # Clean accuracy is the same under every threat model, so it is judged once.
            for threat in threats[:1] if gate.accuracy == "clean" else threats:
                if threat in assignment.settings.threats:
                    stored = self._baselines.get(index)
                    with self._parsed.blaming(("gates", index, "baseline")):
                        baseline = stored.figure(assignment, threat, gate.accuracy) if stored else None
                    yield Check(gate, threat, baseline)

    def _all_threats(self) -> list[Threat]:
        return [threat for settings in self._settings for threat in settings.threats]

    def _threats_of(self, gate: GateEntry) -> list[Threat]:
        norms = gate.norm and [norm.lower() for norm in gate.norm]
        return [one for one in self._all_threats() if _admits(norms, one.norm) and _admits(gate.eps, one.eps)]

    def _require_something_to_judge(self, keys: Keys, gate: GateEntry) -> None:
        threats = self._all_threats()
        choices = {
            "model": (gate.model, [entry.label for entry in self.suite.models]),
            "data": (gate.data, [entry.label for entry in self.suite.data]),
            "norm": ([norm.lower() for norm in gate.norm or ()], [threat.norm for threat in threats]),
        }
        for key, (wanted, known) in choices.items():
            for name in set(wanted or ()) - set(known):
                raise self._mistake((*keys, key), str(unknown_name(f"{key} in this suite", name, filter(None, known))))
        for eps in set(gate.eps or ()) - {threat.eps for threat in self._threats_of(gate)}:
            raise self._mistake((*keys, "eps"), f"no threat model that this gate covers has ε = {format_eps(eps)}")

    def _require_distinct(self) -> None:
        """Gates and baselines find a figure by these."""
        for section in ("models", "data"):
            seen = set()
            for index, entry in enumerate(getattr(self.suite, section)):
                if entry.label in seen:
                    raise self._mistake((section, index), f"another entry is called {entry.label!r}: give each a name")
                seen.add(entry.label)
        threats: set[Threat] = set()
        for index, settings in enumerate(self._settings):
            for threat in threats.intersection(settings.threats):
                raise self._mistake(("threats", index), f"{threat.norm} at {format_eps(threat.eps)} is listed already")
            threats.update(settings.threats)

    def _settings_of(self, index: int, entry: ThreatEntry) -> EvalConfig:
        suite, keys = self.suite, ("threats", index)
        with self._parsed.blaming((*keys, "norm")):
            parse_threat(entry.norm, 0)
        with self._parsed.blaming((*keys, "eps")):
            threats = parse_threats(entry.norm, entry.eps)
        options = suite.model_dump(include={"per_class", "calibration", "batch_size", "seed"})
        listed_at = (*keys, "attacks") if entry.attacks or "attacks" not in suite.model_fields_set else ("attacks",)
        for place, spec in enumerate(entry.attacks or suite.attacks):
            with self._parsed.blaming((*listed_at, place)):
                EvalConfig(threats, [spec])
        return EvalConfig(threats, entry.attacks or suite.attacks, **options)

    def _source(self, keys: Keys, entry: ModelEntry | DataEntry) -> dict[str, Any]:
        """The entry as arguments of `load_subject`."""
        source = entry.model_dump(exclude_none=True, exclude={"name"})
        root = self._beside(source["data_root"]) if "data_root" in source else None
        for key, value in source.items():
            with self._parsed.blaming((*keys, key)):
                source[key] = self._located(key, value, root)
                if key != "model" and key not in AdaptiveOptions.__annotations__:
                    checked_options({key: source[key]})  # type: ignore[misc]
        return source

    def _located(self, key: str, value: Any, data_root: Path | None) -> Any:
        """A path is taken from the suite's folder, never from the one that the command runs in."""
        if key in ("weights", "labels"):
            require_file(self._beside(value), "the file")
        if key in ("weights", "labels", "data_root"):
            return self._beside(value)
        if key == "dataset" and not known_name(value):
            places = [self._beside(value), data_folder(data_root).absolute() / value]
            for place in filter(os.path.exists, places):
                return place
            raise InputError(f"{value} is neither a named data set nor in {self.folder} or {data_folder(data_root)}")
        if key == "bpda":
            return {name: self._located("model", one, None) for name, one in parse_bpda(value).items()}
        if key in ("model", "surrogate") and (".py:" in value or is_file_name(value)):
            return str(self._beside(value))
        if key == "class_map" and isinstance(value, str) and value.lower().endswith((".json", ".csv", ".tsv", ".txt")):
            return self._beside(value)
        return value

    def _beside(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

    def _mistake(self, keys: Keys, problem: str) -> InputError:
        return self._parsed.mistake(self._parsed.written(keys), problem)


def _admits(wanted: Sequence[object] | None, value: object) -> bool:
    return not wanted or value in wanted

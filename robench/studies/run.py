"""A study from start to end. No work is done twice: models are kept in the registry, and measurements beside it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import robench
from robench import progress
from robench.data.named import READERS, is_downloaded
from robench.data.sources import open_parts
from robench.errors import InputError, writing
from robench.execution.executor import Devices, Executor
from robench.execution.resume import code_digest, digest
from robench.files import data_folder, home, write_text
from robench.loading.registered import choose_entry, load_registered
from robench.quantities import format_eps
from robench.registry import Card, store
from robench.registry.card import LAST, slug
from robench.results.analysis import DetectionResult, Explanation, FeatureSpectrum, FrequencyResponse, LayerSimilarity
from robench.results.attack import AttackResult, TransferResult
from robench.results.record import Record, read_records, to_json
from robench.results.report import StudyReport, Workload
from robench.results.training import Epoch
from robench.studies import sections
from robench.studies.departures import departures
from robench.studies.plan import StudyPlan
from robench.studies.work import Measurement, StudyModel
from robench.training.run import read_log, run_folder

RECORDS: dict[str, type[Record]] = {
    "attack": AttackResult,
    "transfer": TransferResult,
    "detect": DetectionResult,
    "explain": Explanation,
    "features": FeatureSpectrum,
    "frequency": FrequencyResponse,
    "layers": LayerSimilarity,
}


def run_study(
    path: Path, size: str | None, only: Sequence[str], *, dry_run: bool, device: Devices, ray: str | None
) -> StudyReport:
    """Trains what is missing, measures, and compares with the paper."""
    paper = StudyPlan(path, None, only)
    title = paper.file.title or paper.name
    sizes: list[str | None] = [size] if size is not None else [*paper.file.sizes] or [None]
    plans = [StudyPlan(path, one, only) for one in sizes]
    if dry_run:
        workloads = [StudyRunner(plan, device, ray, download=False).workload() for plan in plans]
        return StudyReport(name=paper.name, title=title, size=size and plans[0].size_name, costs=workloads)
    if len(plans) > 1:
        raise InputError(f"choose a --size of {paper.name}: {', '.join(paper.file.sizes)}. --dry-run compares them")
    (plan,) = plans
    runner = StudyRunner(plan, device, ray, download=True)
    records = runner.measure_all()
    return StudyReport(
        name=paper.name,
        title=title,
        size=plan.size_name,
        replication=plan.file.is_replication,
        wide=plan.file.wide,
        notes=[*plan.file.notes, *plan.size.notes],
        tables=[sections.table(one, records, plan.file.compare) for one in plan.sections if not one.plot],
        figures=[sections.figure(one, records, runner.history) for one in plan.sections if one.plot],
        departures=departures(plan, paper),
    )


class StudyRunner:
    def __init__(self, plan: StudyPlan, device: Devices, ray: str | None, *, download: bool) -> None:
        self.plan = plan
        self._execution: dict[str, Any] = {"device": device, "ray": ray}
        self.device = Executor(device, ray).device
        self._fingerprints: dict[str, dict[str, str]] = {}
        """Of each part of each data set. Without `download`, data sets that would need one are left out."""
        for dataset, keys in plan.datasets.items():
            with plan.parsed.blaming(keys):
                if download or dataset not in READERS or is_downloaded(dataset, data_folder()):
                    # The images may be of many sizes. Any one will do, since a fingerprint is of the files' contents.
                    parts = {part: opener().transformed(1, 1) for part, opener in open_parts(dataset).items()}
                    self._fingerprints[dataset] = {part: images.fingerprint for part, images in parts.items()}
        self._cards: dict[tuple[StudyModel, bool], Card] = {}
        for model in plan.models:
            if model.registered:
                with plan.parsed.blaming(("models", model.label)):
                    self._cards[model, False] = self._registered(model, build=download)

    def workload(self) -> Workload:
        models = [one for one in self.plan.models if not one.registered]
        return Workload(
            size=self.plan.size_name,
            device=str(self.device),
            models=len(models),
            models_left=sum(not self._card(one) for one in models),
            measurements=len(self.plan.measurements),
            measurements_left=sum(not self._cached(one) for one in self.plan.measurements),
            to_download=sorted(self.plan.datasets.keys() - self._fingerprints.keys()),
        )

    def _registered(self, model: StudyModel, build: bool) -> Card:
        entry = choose_entry(model.registered or "", model.dataset)
        if entry.usable and not build:
            return entry.card
        return load_registered(model.registered or "", model.dataset, device=self.device)[0]

    def _ending(self, model: StudyModel, version_1: bool = False) -> str:
        """The end of its name: a digest of all that decides its weights, so that a stale model is never reused."""
        settings = model.recipe.model_dump(exclude_defaults=True, exclude={"adapt"})
        if not version_1:  # its recipes had no `adapt`
            settings["adapt"] = model.recipe.adapt
        identity = digest(model.arch + model.own_code, settings, model.samples, self._fingerprints[model.dataset])
        return f".s{model.seed}.{identity[:8]}"

    def _card(self, model: StudyModel, last: bool = False) -> Card | None:
        """None if it is yet to be trained."""
        if (model, last) not in self._cards and model.dataset in self._fingerprints:
            names, endings = set(store.names()), (self._ending(model), self._ending(model, version_1=True))
            if finished := [name for name in names if name.endswith(endings) and name + LAST in names]:
                name = min(finished) + LAST if last else min(finished)
                self._cards[model, last] = store.entries_named(name)[0].card
        return self._cards.get((model, last))

    def _trained(self, model: StudyModel, last: bool = False) -> Card:
        if not self._card(model, last):
            progress.say(f"Training {model.label} on {Path(model.dataset).name}, seed {model.seed}.")
            robench.train(
                model.arch,
                model.dataset,
                model.recipe.model_dump(),
                name=f"{slug(self.plan.name)[:20] or 'study'}.{slug(model.label)[:24]}{self._ending(model)}",
                seed=model.seed,
                samples=model.samples,
                device=self.device,
                replace=True,
            )
        card = self._card(model, last)
        assert card
        return card

    def history(self, model: StudyModel) -> list[Epoch]:
        return read_log(run_folder(self._trained(model)))

    def _cached(self, measurement: Measurement) -> list[Any] | None:
        """Its records, if an earlier run made them. A damaged file only means that its work is done again."""
        if path := self._path(measurement):
            with suppress(InputError):
                return read_records(path, RECORDS[measurement.command])
        return None

    def _path(self, one: Measurement) -> Path | None:
        cards = [self._card(one.model, one.last), *([self._card(one.source)] if one.source else [])]
        if None in cards or one.model.dataset not in self._fingerprints:
            return None
        # Without its name and epoch, a last checkpoint that is also the best is measured once.
        models = [card.model_dump(exclude={"name", "epoch", "robustness"}) for card in cards if card]
        data = self._fingerprints[one.model.dataset]
        code = robench.__version__, code_digest(), one.settings.own_code
        identity = digest(one.command, one.settings.model_dump(), models, data, code)
        return home() / "studies" / "measured" / f"{identity}.json"

    def measure_all(self) -> dict[Measurement, list[Any]]:
        """Each model is trained when it is first needed."""
        groups: dict[object, list[Measurement]] = {}
        for one in self.plan.measurements:
            # A source is attacked once for all of its targets.
            groups.setdefault((one.command, one.settings, one.source) if one.source else one, []).append(one)
        records: dict[Measurement, list[Any]] = {}
        for place, group in enumerate(groups.values(), 1):
            records |= {one: cached for one in group if (cached := self._cached(one))}
            if missing := [one for one in group if one not in records]:
                progress.say(f"Step {place} of {len(groups)}: {_described(missing)}")
                records |= self._measure(missing)
        return records

    def _measure(self, group: list[Measurement]) -> dict[Measurement, list[Any]]:
        names = [self._reference(one.model, one.last) for one in group]
        rows = self._call(group, names)
        models = list(dict.fromkeys(row.model for row in rows))
        found = dict(zip(dict.fromkeys(names), models, strict=True))
        records = {
            one: [row for row in rows if row.model == found[name]] for one, name in zip(group, names, strict=True)
        }
        for one, own in records.items():
            with writing(path := self._path(one) or "", "; the same command resumes"):
                write_text(path, to_json(own))
        return records

    def _reference(self, model: StudyModel, last: bool = False) -> str:
        return model.registered or self._trained(model, last).name

    def _call(self, group: list[Measurement], models: list[str]) -> list[Any]:
        one = group[0]
        source = self._reference(one.source) if one.source else None
        # A model that learnt little is a finding here, not a sign that its input was prepared wrongly.
        lenient = any(model and not model.registered for each in group for model in (each.model, each.source))
        options = one.settings.model_dump(exclude_none=True) | self._execution
        options |= {"dataset": one.model.dataset, "allow_low_accuracy": lenient}
        if one.command == "attack":
            clean = one.settings.eps == 0  # which is no result for the leaderboard
            return robench.attack(models, calibration=clean, store=not clean, **options)
        if one.command == "transfer":
            return robench.transfer_matrix(sources=source, targets=models, **options)
        if one.command == "explain":
            return robench.explain(models, source=source, **options)
        if one.command == "detect":
            return robench.detect(models, **options)
        return robench.spectrum(models, view=one.command, **options)


def _described(group: list[Measurement]) -> str:
    first, settings = group[0], group[0].settings
    attack = f"{settings.attack} at {settings.norm} {format_eps(settings.eps)}" if settings.eps else "clean"
    model = f"from {first.source.label}" if first.source else f"{first.model.label}, seed {first.model.seed}"
    return f"{first.command}, {attack}, {model}."

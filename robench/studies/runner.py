"""Does a study's work, and none of it twice: models are kept in the registry, and measurements beside it."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import robench
from robench import progress
from robench.data.images import ImageSet
from robench.data.named import READERS, is_at_hand
from robench.data.sources import open_parts
from robench.errors import InputError, writing
from robench.execution.executor import Devices, Executor
from robench.execution.resume import code_digest, digest
from robench.files import data_folder, home, write_text
from robench.loading.registered import choose_entry, load_entry
from robench.registry import Card, store
from robench.registry.card import LAST, slug
from robench.results.attack import AttackResult
from robench.results.detection import DetectionResult
from robench.results.explanation import Explanation
from robench.results.record import Record, read_records, to_json
from robench.results.spectrum import FeatureSpectrum, FrequencyResponse, LayerSimilarity
from robench.results.training import Epoch
from robench.results.transfer import TransferResult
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


class StudyRunner:
    def __init__(self, plan: StudyPlan, device: Devices, ray: str | None, *, download: bool) -> None:
        self.plan, self.devices, self.ray = plan, device, ray
        self.device = Executor(device, ray).device
        self.data: dict[str, dict[str, ImageSet]] = {}
        """The parts of each data set. Without `download`, those that would need it are left out."""
        for dataset, keys in plan.datasets.items():
            with plan.parsed.blaming(keys):
                if download or dataset not in READERS or is_at_hand(dataset, data_folder()):
                    self.data[dataset] = {part: opener() for part, opener in open_parts(dataset).items()}
        # The images may be of many sizes. Any one will do, since a fingerprint is of the files' own contents.
        self._fingerprints = {
            dataset: {part: images.transformed(1, 1).fingerprint for part, images in parts.items()}
            for dataset, parts in self.data.items()
        }
        self._cards: dict[tuple[StudyModel, bool], Card] = {}
        for learner in plan.learners:
            if learner.registered:
                with plan.parsed.blaming(("models", learner.label)):
                    self._cards[learner, False] = self._registered(learner, build=download)

    def _registered(self, learner: StudyModel, build: bool) -> Card:
        entry = choose_entry(learner.registered or "", learner.dataset)
        if entry.usable and not build:
            return entry.card
        return load_entry(learner.registered or "", learner.dataset, device=self.device)[0]

    def _ending(self, learner: StudyModel) -> str:
        """Of its name: all that decides its weights, so that other settings or images never meet an old model."""
        settings = learner.recipe.model_dump(exclude_defaults=True)
        identity = digest(
            learner.arch + learner.own_code, settings, learner.samples, self._fingerprints[learner.dataset]
        )
        return f".s{learner.seed}.{identity[:8]}"

    def card(self, learner: StudyModel, last: bool = False) -> Card | None:
        """None if it is yet to be trained."""
        if (learner, last) not in self._cards and learner.dataset in self.data:
            names, ending = set(store.names()), self._ending(learner)
            for name in sorted(name for name in names if name.endswith(ending) and name + LAST in names)[:1]:
                self._cards[learner, last] = store.entries_named(name + LAST * last)[0].card
        return self._cards.get((learner, last))

    def trained(self, learner: StudyModel, last: bool = False) -> Card:
        if not self.card(learner, last):
            progress.say(f"Training {learner.label} on {Path(learner.dataset).name}, seed {learner.seed}.")
            robench.train(
                learner.arch,
                learner.dataset,
                learner.recipe.model_dump(),
                name=f"{slug(self.plan.name)[:20] or 'study'}.{slug(learner.label)[:24]}{self._ending(learner)}",
                seed=learner.seed,
                samples=learner.samples,
                device=self.device,
                replace=True,
            )
        card = self.card(learner, last)
        assert card
        return card

    def history(self, learner: StudyModel) -> list[Epoch]:
        return read_log(run_folder(self.trained(learner)))

    def kept(self, measurement: Measurement) -> list[Any] | None:
        """Its records, if an earlier run made them. A damaged file only means that its work is done again."""
        if path := self._path(measurement):
            with suppress(InputError):
                return read_records(path, RECORDS[measurement.command])
        return None

    def _path(self, one: Measurement) -> Path | None:
        cards = [self.card(one.model, one.last), *([self.card(one.source)] if one.source else [])]
        if None in cards or one.model.dataset not in self.data:
            return None
        # Without its name and epoch, a last checkpoint that is also the best is measured once.
        models = [card.model_dump(exclude={"name", "epoch", "robustness"}) for card in cards if card]
        data = self._fingerprints[one.model.dataset]
        code = robench.__version__, code_digest(), one.options.own_code
        identity = digest(one.command, asdict(one.options), models, data, code)
        return home() / "studies" / "measured" / f"{identity}.json"

    def measure_all(self) -> dict[Measurement, list[Any]]:
        """Each model is trained when it is first needed."""
        groups: dict[object, list[Measurement]] = {}
        for one in self.plan.measurements:
            # A source is attacked once for all of its targets.
            groups.setdefault((one.command, one.options, one.source) if one.source else one, []).append(one)
        records: dict[Measurement, list[Any]] = {}
        for place, group in enumerate(groups.values(), 1):
            records |= {one: kept for one in group if (kept := self.kept(one))}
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

    def _reference(self, learner: StudyModel, last: bool = False) -> str:
        return learner.registered or self.trained(learner, last).name

    def _call(self, group: list[Measurement], models: list[str]) -> list[Any]:
        one = group[0]
        source = self._reference(one.source) if one.source else None
        # A model that learnt little is a finding here, not a sign that its input was prepared wrongly.
        lenient = any(model and not model.registered for each in group for model in (each.model, each.source))
        options: dict[str, Any] = one.options.given() | {"dataset": one.model.dataset, "allow_low_accuracy": lenient}
        if one.command == "attack":
            clean = one.options.eps == 0  # which is no result for the leaderboard
            options |= {"calibration": clean, "store": not clean}
            return robench.attack(models, device=self.devices, ray=self.ray, **options)
        options["device"] = self.device
        if one.command == "transfer":
            return robench.transfer_matrix(sources=source, targets=models, **options)
        if one.command == "explain":
            return robench.explain(models, source=source, **options)
        if one.command == "detect":
            return robench.detect(models, **options)
        return robench.spectrum(models, view=one.command, **options)


def _described(group: list[Measurement]) -> str:
    first = group[0]
    attack = f"{first.options.attack} at {first.options.norm} {first.options.eps:.4g}" if first.options.eps else "clean"
    model = f"from {first.source.label}" if first.source else f"{first.model.label}, seed {first.model.seed}"
    return f"{first.command}, {attack}, {model}."

"""Accuracy under common corruptions, which are generated in each chunk or read from the data set's files."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from robench import progress
from robench.attacks.corruptions import CommonCorruptions
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.data.classes import IMAGENET_CLASSES
from robench.data.corruptions.generate import corrupt
from robench.data.corruptions.names import NAMES, SEVERITIES, Corruption
from robench.data.corruptions.official import ALEXNET_ERRORS, CorruptedStore
from robench.evaluation import judge
from robench.evaluation.config import EvalConfig
from robench.evaluation.measurement import CLEAN_SAMPLE
from robench.evaluation.records import accuracy_fields, common_fields
from robench.evaluation.task import EvalTask, Run
from robench.execution.chunk import Chunk, Cost, PerImageResults, spent
from robench.execution.executor import Executor
from robench.execution.runner import Runner
from robench.loading.model_and_data import ModelAndData
from robench.progress import Advance
from robench.results.attack import AttackResult
from robench.results.corruptions import CORRUPTIONS, CorruptionMean, pack_counts

IMAGENET_C_SIZE = (224, 224)
_ABOUT_SCORES = {Finding.RANDOM, Finding.BATCH_DEPENDENT, Finding.STATEFUL}
"""The other diagnostics are about gradients, which nothing here needs."""


@dataclass(frozen=True)
class CorruptionChunk(Chunk):
    corruptions: Sequence[Corruption | None]
    """None stands for the clean images."""
    generates: bool
    """Otherwise there is one corruption, and the pixels come with it."""

    def evaluate(self, models: Sequence[AttackModel], x_clean: Tensor, advance: Advance) -> PerImageResults:
        meter, model = spent(models), models[0]
        # To reject an image that no one has attacked is to get it wrong.
        criterion = replace(self.criterion.to(model.device), reject=None)
        findings, each = model.diagnostics.findings & _ABOUT_SCORES, []
        sample = torch.arange(min(len(x_clean), CLEAN_SAMPLE), device=model.device)
        clean = judge.score(model, x_clean[sample], criterion.subset(sample), findings)
        for corruption in self.corruptions:
            x = corrupt(x_clean, corruption, self.seed) if corruption and self.generates else x_clean
            each.append({"correct": judge.score(model, x, criterion, findings)["correct"]})
            advance(len(x) / len(self.corruptions))
        return PerImageResults(clean, each, [spent(models) - meter], findings)

    def without_attack(self) -> Chunk:
        return replace(self, corruptions=())


def corruption_task(loaded: ModelAndData, config: EvalConfig) -> EvalTask:
    """Settles where the corruptions come from. A folder's fingerprint then covers all the files that will be read."""
    threat, images = config.corruptions, loaded.images
    assert threat
    if isinstance(images.store, CorruptedStore):
        images.store.folder.require(threat.each)
        loaded = replace(loaded, images=replace(images, store=CorruptedStore(images.store.folder, threat.each)))
        return EvalTask(loaded, replace(config, threats=[replace(threat, source="files")]))
    return EvalTask(loaded, replace(config, threats=[replace(threat, source="generated")]))


def evaluate_corruptions(task: EvalTask, executor: Executor) -> list[AttackResult]:
    """One record, of the mean, which is stored."""
    threat, count = task.config.corruptions, len(task.loaded.images)
    assert threat
    correct: dict[Corruption | None, Tensor] = {}
    findings: set[Finding] = set()
    with task.started(executor, attacks=False) as run:
        cost, waves = Cost(), list(_waves(run, threat))
        with progress.task(f"{task.loaded.name}: corruptions", count * len(waves)) as advance:
            for runner, chunks in waves:
                for chunk, results in run.cache.run(runner, chunks, advance):
                    findings |= results.findings
                    cost += results.costs[0]
                    for corruption, columns in zip(chunk.corruptions, results.attacked, strict=True):
                        correct.setdefault(corruption, torch.zeros(count))[chunk.rows] = columns["correct"]
                cost += runner.take_setup_cost()
        cost += run.runner.take_setup_cost()
    rows = [_mean_record(run, threat, correct, findings, cost)]
    executor.store_results(CORRUPTIONS, rows)
    return rows


def _waves(run: Run, threat: CommonCorruptions) -> Iterator[tuple[Runner, list[CorruptionChunk]]]:
    """Generated corruptions share one reading of the images. Those in files each have a runner over their own."""
    images, parts = run.runner.images, run.split(None)
    if not isinstance(images.store, CorruptedStore):
        yield run.runner, [CorruptionChunk(*part, [None, *threat.each], generates=True) for part in parts]
        return
    for corruption in threat.each:
        its = replace(images, store=CorruptedStore(images.store.folder, [corruption]))
        runner = replace(run.runner, images=its, setup_cost=Cost())
        yield runner, [CorruptionChunk(*part, [corruption], generates=False) for part in parts]


def _mean_record(
    run: Run, threat: CommonCorruptions, correct: dict[Corruption | None, Tensor], findings: set[Finding], cost: Cost
) -> AttackResult:
    """An image's results under the corruptions are not independent, so the interval is that of so many images."""
    task, each = run.task, torch.stack([correct[one] for one in threat.each]).double()
    accuracies: dict[str, dict[int, float]] = {name: {} for name in threat.names}
    for (name, severity), its in zip(threat.each, each, strict=True):
        accuracies[name][severity] = float(its.sum()) / len(its)
    unused = dict.fromkeys(("correct", "success", "distance", "pixel_distance"), torch.zeros(each.shape[1]))
    clean, mean = unused | {"correct": correct.get(None, unused["correct"])}, unused | {"correct": each.mean(0)}
    fields: dict[str, Any] = common_fields(task, CORRUPTIONS, threat, mean, findings)
    fields |= accuracy_fields(run, clean, mean, cost)
    # No attack ran that could have been too weak, and there is no ε that a distance could be held against.
    fields |= {"verdict": "ok", "weak": False, "pixel_distance": math.nan}
    if None not in correct:
        fields |= {"clean_correct": None, "clean_accuracy": math.nan, "clean_interval": (math.nan, math.nan)}
    has_mce = (threat.names, threat.severities) == (NAMES, SEVERITIES) and _is_imagenet_c(task.loaded)
    assert threat.source
    details = CorruptionMean(
        source=threat.source,
        accuracies=accuracies,
        mce=mean_corruption_error(accuracies) if has_mce else None,
        counts=pack_counts((each > 0.5).sum(0).numpy()),
    )
    origin = {key: value for key, value in task.loaded.origin.items() if key != "norm"}
    return AttackResult(**fields, corruptions=details, repeat=origin | task.config.as_arguments())


def mean_corruption_error(accuracies: dict[str, dict[int, float]]) -> float:
    return fmean((1 - fmean(its.values())) / ALEXNET_ERRORS[name] for name, its in accuracies.items())


def _is_imagenet_c(loaded: ModelAndData) -> bool:
    """Whether AlexNet's errors apply: to all of ImageNet's classes, at the size at which they were corrupted."""
    images = loaded.images
    if not isinstance(images.store, CorruptedStore) or "index" in loaded.origin:
        return False
    wordnet_ids = [name for name in images.store.folder.images().classes or () if re.fullmatch(r"n\d{8}", name)]
    return len(wordnet_ids) == IMAGENET_CLASSES and images.shape[1:] == images.store.size == IMAGENET_C_SIZE

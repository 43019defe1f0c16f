"""From per-image results to the records that commands return."""

import math
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Attack
from robench.attacks.findings import SUSPECT, Finding, codes, sentences
from robench.attacks.threats import Threat
from robench.evaluation import gallery
from robench.evaluation.task import EvalTask, Run
from robench.execution.chunk import Columns, Cost, Gallery, PerImageResults
from robench.loading.accuracy_check import require_cards_accuracy
from robench.results.attack import WORST_CASE, AttackResult, pack_bits, pack_radii
from robench.results.per_image import ImageColumns
from robench.results.statistics import calibration_error, success_curve, wilson_interval


def attack_records(run: Run, attack: Attack | None, results: PerImageResults) -> list[AttackResult]:
    """One for each ε. Without `attack`, they are of the worst case over all the task's attacks."""
    task, clean = run.task, results.clean
    weak = all(one.weak for one in ([attack] if attack else task.config.attacks))
    records = []
    for at, (threat, attacked) in enumerate(zip(task.config.threats, results.attacked, strict=True)):
        images = _image_columns(task, clean, attacked, results.galleries[at])
        if attack and attack.minimises and "radius" in attacked:
            radius, nearest = attacked["radius"].numpy(), attacked["nearest"].numpy()
            images = replace(images, is_minimal=True, distance=radius, adversarial_prediction=nearest)
        row = AttackResult(
            **common_fields(task, attack.name if attack else WORST_CASE, threat, attacked, results.findings),
            **accuracy_fields(run, clean, attacked, results.costs[at]) | _minimal_fields(task, images),
            **_optional_fields(task, clean, attacked),
            **(_attack_fields(attack, task.loaded.class_count, clean, attacked) if attack else {}),
            per_class=images.by_class() if task.config.per_class else None,
            weak=weak or task.config.target is not None,
            repeat=task.loaded.origin | task.config.as_arguments(),
        )
        records.append(row.with_images(images))
    return records


def _minimal_fields(task: EvalTask, images: ImageColumns) -> dict[str, Any]:
    if not images.is_minimal:
        return {}
    attacked, targets = images.correct > 0.5, task.criterion.targets
    radii = np.where(attacked, images.distance, 0)
    if targets is not None:
        attacked &= (targets != task.criterion.labels).numpy()
    median = float(np.median(radii[attacked])) if attacked.any() else math.inf
    return {"radii": pack_radii(radii), "median_distance": median if math.isfinite(median) else None}


def _image_columns(task: EvalTask, clean: Columns, attacked: Columns, shown: Gallery) -> ImageColumns:
    images = task.loaded.images
    return ImageColumns(
        index=images.store_rows,
        file=images.files,
        label=images.labels.numpy(),
        prediction=clean["prediction"].numpy(),
        adversarial_prediction=attacked["prediction"].numpy(),
        correct=clean["correct"].numpy(),
        robust=attacked["correct"].numpy(),
        distance=attacked["distance"].numpy(),
        classes=task.loaded.classifier.classes or images.classes or [],
        examples=gallery.examples(shown, images.labels, attacked),
    )


def common_fields(
    task: EvalTask, attack: str, threat: Threat, attacked: Columns, findings: set[Finding]
) -> dict[str, Any]:
    """Those of every command's records."""
    loaded = task.loaded
    if loaded.has_seen_images:
        findings = findings | {Finding.TRAINING_IMAGES}
    return {
        "model": loaded.name,
        "dataset": loaded.images.name,
        "norm": threat.norm,
        "eps": threat.eps,
        "threat": threat.key,
        "attack": attack,
        "samples": len(loaded.images),
        "pixel_distance": float(attacked["pixel_distance"].max()),
        "verdict": "suspect" if findings & SUSPECT else "ok",
        "findings": sentences(findings),
        "finding_codes": codes(findings),
        "seed": task.config.seed,
        "model_checksum": loaded.checksum,
        "data_fingerprint": loaded.images.fingerprint,
    }


def accuracy_fields(run: Run, clean: Columns, attacked: Columns, cost: Cost) -> dict[str, Any]:
    """Those that the records of `attack` and `transfer_matrix` add."""
    loaded = run.task.loaded
    if loaded.expected_card:
        require_cards_accuracy(loaded.expected_card, clean["correct"], loaded.images.name)
    count, correct, robust = len(loaded.images), _total(clean["correct"]), _total(attacked["correct"])
    distances = attacked["distance"][attacked["success"] > clean["success"]]
    distances = distances[distances.isfinite()]
    return {
        "clean_correct": round(correct),
        "robust_correct": round(robust),
        "clean_accuracy": correct / count,
        "robust_accuracy": robust / count,
        "interval": wilson_interval(robust, count),
        "clean_interval": wilson_interval(correct, count),
        "median_distance": float(distances.median()) if len(distances) else None,
        "clean_bits": pack_bits((clean["correct"] > 0.5).numpy()),
        "robust_bits": pack_bits((attacked["correct"] > 0.5).numpy()),
        **asdict(cost),
        "environment": run.environment,
        "source_checksum": loaded.source_checksum,
        "weights_digest": loaded.weights_digest,
        "checkpoints": loaded.checkpoints,
        "source_fingerprint": loaded.images.source_fingerprint,
        "input": loaded.images.preparation,
        "test_set": loaded.test_set,
        "created": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


def _attack_fields(attack: Attack, classes: int, clean: Columns, attacked: Columns) -> dict[str, Any]:
    fields: dict[str, Any] = {"rechecked": int(attacked["rechecked"].sum())} if attack.escalates else {}
    if len(parts := attack.parts(classes)) > 1 and "part" in attacked:
        after = (torch.where(attacked["part"] <= at, attacked["correct"], clean["correct"]) for at in range(len(parts)))
        fields["parts"] = {part: _total(correct) / len(correct) for part, correct in zip(parts, after, strict=True)}
    return fields


def _optional_fields(task: EvalTask, clean: Columns, attacked: Columns) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    config, labels = task.config, task.criterion.labels
    if (targets := task.criterion.targets) is not None:
        successes = attacked["success"][(clean["correct"] > 0) & (targets != labels)]
        fields["target"] = str(config.target)
        fields["target_success_rate"] = _total(successes) / len(successes) if len(successes) else None
    if config.budget:
        wanted = (clean["correct"] > 0.5) & (True if targets is None else targets != labels)
        # The judge may find that the last point of a search that failed is an example after all.
        queries = attacked["queries"].masked_fill(attacked["queries"] == 0, config.budget.queries)
        broken_at = queries.masked_fill(attacked["success"] <= 0.5, math.inf)[wanted].numpy()
        fields |= config.budget.as_arguments() | {"success_curve": success_curve(broken_at, config.budget.queries)}
    if config.calibration:
        fields["clean_calibration_error"] = calibration_error(clean["confidence"], clean["correct"])
        fields["robust_calibration_error"] = calibration_error(attacked["confidence"], attacked["correct"])
    return fields


def _total(values: Tensor) -> float:
    return float(values.double().sum())

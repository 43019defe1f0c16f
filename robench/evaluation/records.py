"""From the judge's rulings to result records."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from robench import __version__
from robench.attacks.base import Attack
from robench.attacks.findings import SUSPECT, sentences
from robench.evaluation.chunk import PerImageResults
from robench.evaluation.robustness import Evaluation, Plan
from robench.loading.accuracy_check import require_cards_accuracy
from robench.loading.model_and_data import ModelAndData
from robench.results.attack import AttackResult, ClassResult, pack_bits
from robench.results.statistics import calibration_error, wilson_interval
from robench.results.store import timestamp


def environment(device: torch.device) -> dict[str, str]:
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    versions = {name: version(name) for name in ("torch", "torchattacks", "pyautoattack")}
    return {"robench": __version__, **versions, "device": str(device), "processor": processor}


@dataclass(frozen=True)
class Recorder:
    loaded: ModelAndData
    plan: Plan
    repeat: dict[str, Any]

    def rows(self, attack: str, weak: bool, evaluation: Evaluation, one: Attack | None = None) -> list[AttackResult]:
        """One for each ε. `one` is the attack, unless these are the worst case of several."""
        images, clean = self.loaded.images, evaluation.clean
        if self.loaded.held_to:
            require_cards_accuracy(self.loaded.held_to, clean.correct, images.name)
        shared: dict[str, Any] = {
            "model": self.loaded.name,
            "dataset": images.name,
            "attack": attack,
            "samples": len(images),
            "verdict": "suspect" if evaluation.findings & SUSPECT else "ok",
            "findings": sentences(evaluation.findings),
            "weak": weak or self.plan.criterion.targets is not None,
            "seed": self.plan.seed,
            "repeat": self.repeat,
            "environment": environment(self.plan.device),
            "model_checksum": self.loaded.checksum,
            "source_checksum": self.loaded.source_checksum,
            "weights_digest": self.loaded.weights_digest,
            "data_fingerprint": images.fingerprint,
            "created": timestamp(),
        }
        return [
            AttackResult(
                norm=threat.norm,
                eps=threat.eps,
                **shared,
                **asdict(cost),
                **_figures(clean, tally),
                **self._extras(clean, tally),
                **(self._details(one, clean, tally) if one else {}),
            )
            for threat, tally, cost in zip(self.plan.threats, evaluation.attacked, evaluation.costs(), strict=True)
        ]

    def _details(self, attack: Attack, clean: PerImageResults, attacked: PerImageResults) -> dict[str, Any]:
        details: dict[str, Any] = {"rechecked": int(attacked.rechecked.sum())} if attack.escalates else {}
        if len(parts := attack.parts(self.loaded.class_count)) > 1:
            details["parts"] = {
                name: _total(torch.where(attacked.part <= index, attacked.correct, clean.correct)) / len(clean.correct)
                for index, name in enumerate(parts)
            }
        return details

    def _extras(self, clean: PerImageResults, attacked: PerImageResults) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        criterion, names = self.plan.criterion, self.loaded.classifier.classes or self.loaded.images.classes or []
        if criterion.targets is not None:
            tried = (clean.correct > 0) & (criterion.targets != criterion.labels)
            extras["target"] = str(self.repeat["target"])
            extras["target_success_rate"] = _total(attacked.hit[tried]) / int(tried.sum()) if tried.any() else None
        if self.repeat.get("calibration"):
            extras["clean_calibration_error"] = calibration_error(clean.confidence, clean.correct)
            extras["robust_calibration_error"] = calibration_error(attacked.confidence, attacked.correct)
        if self.repeat.get("per_class"):
            extras["per_class"] = [
                ClassResult(
                    label=label,
                    name=names[label] if label < len(names) else str(label),
                    samples=int((criterion.labels == label).sum()),
                    clean_correct=round(_total(clean.correct[criterion.labels == label])),
                    robust_correct=round(_total(attacked.correct[criterion.labels == label])),
                )
                for label in criterion.labels.unique().tolist()
            ]
        return extras


def _figures(clean: PerImageResults, attacked: PerImageResults) -> dict[str, Any]:
    count, right, standing = len(clean.correct), _total(clean.correct), _total(attacked.correct)
    broken = attacked.distance[attacked.hit > clean.hit]
    return {
        "clean_correct": round(right),
        "robust_correct": round(standing),
        "clean_accuracy": right / count,
        "robust_accuracy": standing / count,
        "interval": wilson_interval(standing, count),
        "clean_interval": wilson_interval(right, count),
        "pixel_distance": float(attacked.pixel_distance.max()),
        "median_distance": float(broken.median()) if len(broken) else None,
        "clean_bits": pack_bits((clean.correct > 0.5).numpy()),
        "robust_bits": pack_bits((attacked.correct > 0.5).numpy()),
    }


def _total(values: Tensor) -> float:
    return float(values.double().sum())

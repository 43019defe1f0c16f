"""`robench.detect` and `robench.apply_detector`: telling attacked images from clean ones by their frequencies."""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from robench import progress
from robench.analysis import benign
from robench.analysis.detector import Detector, flagged, histograms
from robench.analysis.frequency import jpeg_coefficients
from robench.attacks.findings import Finding
from robench.attacks.full_strength import parse_full_strength
from robench.attacks.model import AttackModel
from robench.attacks.threats import Ball, searchable
from robench.data.folders import picture_files
from robench.data.images import ImageSet, require_images, runs
from robench.data.pictures import FileStore
from robench.data.sampling import deal
from robench.errors import InputError, writing
from robench.evaluation import judge
from robench.evaluation.eight_bits import to_eight_bits
from robench.evaluation.measurement import Inquiry, InquiryOptions, Models, Names, Radii, Trial
from robench.evaluation.task import parse_threats
from robench.execution.runner import probing
from robench.extras import import_quickly
from robench.files import PathLike, check_writable
from robench.loading.model_and_data import ModelAndData
from robench.outputs import Kind, matching, reserved
from robench.quantities import format_eps, listed
from robench.results.detection import DetectionResult, FileVerdict, Histogram, UnseenAttack
from robench.results.statistics import wilson_interval

FEWEST_IMAGES = 20
PLOTTED = ("clean", "attacked", "noise")
COEFFICIENT_EDGES = np.linspace(-16.25, 16.25, 66)
PIXEL_EDGES = np.linspace(-0.5, 255.5, 65)
DETECTOR = Kind("a detector", matching(r'(?s)\s*\{.*"fitted_on":.*"nodes":'))


def detect(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: Names = "pgd",
    test_attack: Names = None,
    test_eps: Radii = None,
    save_detector: PathLike | None = None,
    **options: Unpack[InquiryOptions],
) -> list[DetectionResult]:
    """Fits a detector on half of the images and tests it on the rest, once for each model, attack and ε.

    Arguments have the names and meanings of the options of `robench detect`.
    """
    inquiry = Inquiry.plan(attack, eps, options)
    unseen = [_unseen_trials(trial, listed(test_attack), listed(test_eps)) for trial in inquiry.trials]
    if not all(threat.eps for threat in inquiry.threats):
        raise InputError("--eps 0 leaves nothing to detect")
    if save_detector:
        if max(len(listed(model)), 1) * len(inquiry.trials) > 1:
            raise InputError("--save-detector holds one detector: give one model, one --attack and one --eps")
        check_writable(save_detector)
    results = []
    guard = reserved("--save-detector", save_detector, DETECTOR) if save_detector else nullcontext()
    with guard, inquiry.running():
        for loaded in inquiry.subjects(model, FEWEST_IMAGES, "fitting and testing a detector"):
            with probing(loaded, inquiry.device, inquiry.batch_size) as probe:
                for trial, others in zip(inquiry.trials, unseen, strict=True):
                    detector, result = _fit_and_test(inquiry, loaded, probe, trial, others)
                    results.append(result)
        if save_detector:
            with writing(save_detector):
                detector.save(save_detector)
    return results


def _unseen_trials(trial: Trial, names: list[str], radii: list[str | float]) -> list[Trial]:
    """Other attacks at the same ε, and the same attack at other ε."""
    attack, threat = trial
    other = "pgd" if attack.name == "fgsm" else "fgsm"
    attacks = parse_full_strength(names or [other])
    threats = parse_threats(threat.norm, radii or [threat.eps / 2])
    for chosen in attacks:
        chosen.check(threat, False)
    trials = [*((one, threat) for one in attacks), *((attack, one) for one in threats)]
    return [other for other in trials if other != trial]


class _Survey:
    """The detector's features: clean and attacked for fitting, and of the held-out images in every version."""

    def __init__(
        self, inquiry: Inquiry, loaded: ModelAndData, probe: AttackModel, trial: Trial, held_out: np.ndarray
    ) -> None:
        self.findings: set[Finding] = set()
        self.correct = self.pixel_distance = 0.0
        self._coefficients, self._pixels = (
            {name: np.zeros(len(edges) - 1) for name in PLOTTED} for edges in (COEFFICIENT_EDGES, PIXEL_EDGES)
        )
        fitting, testing, threat = defaultdict(list), defaultdict(list), searchable(trial[1])
        self.count, is_held_out = 0, torch.from_numpy(np.isin(np.arange(len(loaded.images)), held_out))
        for batch in inquiry.examples(loaded.name, [probe], loaded.images, trial, self.findings):
            self.correct += float(judge.rule(probe, batch.attacked, batch.criterion, self.findings).correct.sum())
            self.pixel_distance = max(self.pixel_distance, batch.pixel_distance)
            held = is_held_out[self.count : self.count + len(batch.clean)].to(batch.clean.device)
            self.count += len(held)
            plotted = {"clean": batch.clean, "attacked": batch.attacked, "noise": benign.noisy(batch.clean, threat)}
            for name, x in plotted.items():
                self._coefficients[name] += _shares(jpeg_coefficients(x), COEFFICIENT_EDGES)
                self._pixels[name] += _shares(255 * x, PIXEL_EDGES)
            for name in ("clean", "attacked") if not held.all() else ():
                fitting[name].append(histograms(plotted[name][~held]))
            if held.any():
                versions = {name: x[held] for name, x in plotted.items()}
                for name, x in (versions | _as_saved(versions["clean"], versions["attacked"], threat)).items():
                    testing[name].append(histograms(x))
        self.fitting, self.testing = (
            {name: np.concatenate(arrays) for name, arrays in parts.items()} for parts in (fitting, testing)
        )

    def plotted(self) -> dict[str, Any]:
        """The record's two histograms."""
        both = {"coefficient": (COEFFICIENT_EDGES, self._coefficients), "pixel": (PIXEL_EDGES, self._pixels)}
        return {
            f"{kind}_histogram": Histogram(
                edges=edges.tolist(), shares={k: (v / self.count).tolist() for k, v in sums.items()}
            )
            for kind, (edges, sums) in both.items()
        }


def _as_saved(clean: Tensor, attacked: Tensor, threat: Ball) -> dict[str, Tensor]:
    return {
        "jpeg": benign.recompressed(clean),
        "rounded clean": (clean * 255).round() / 255,
        "rounded attacked": to_eight_bits(threat, attacked, clean),
    }


def _shares(values: Tensor, edges: np.ndarray) -> np.ndarray:
    """Each image's share of values in each bin, summed over the images."""
    return values.cpu().histc(len(edges) - 1, edges[0], edges[-1]).numpy() / values[0].numel()


def _fit_and_test(
    inquiry: Inquiry, loaded: ModelAndData, probe: AttackModel, trial: Trial, others: list[Trial]
) -> tuple[Detector, DetectionResult]:
    roc_auc_score = import_quickly("sklearn.metrics").roc_auc_score
    images, (attack, threat) = loaded.images, trial
    # Images are dealt, not their versions, so an image and its attacked twin land on the same side.
    _, held_out = deal(images.labels, [len(images) // 2])
    survey = _Survey(inquiry, loaded, probe, trial, held_out)
    detector = Detector.fit(
        survey.fitting["clean"],
        survey.fitting["attacked"],
        f"{loaded.name}, {images.name}, {attack.name}, {threat.norm} ε = {format_eps(threat.eps)}",
        images.full_transform(),
    )
    scores = {name: detector.scores(features) for name, features in survey.testing.items()}
    rates = {name: float(flagged(values).mean()) for name, values in scores.items()}

    def auroc(attacked: np.ndarray) -> float:
        return float(roc_auc_score(np.repeat([0, 1], len(held_out)), np.concatenate([scores["clean"], attacked])))

    unseen = []
    for other in others:
        batches = inquiry.examples(loaded.name, [probe], images.subset(held_out), other, survey.findings)
        its = detector.scores(np.concatenate([histograms(batch.attacked) for batch in batches]))
        unseen.append(UnseenAttack(attack=other[0].name, eps=other[1].eps, tpr=flagged(its).mean(), auroc=auroc(its)))
    return detector, DetectionResult(
        **inquiry.heading(loaded, trial, survey.findings),
        pixel_distance=survey.pixel_distance,
        held_out=len(held_out),
        accuracy=(rates["attacked"] + 1 - rates["clean"]) / 2,
        tpr=rates["attacked"],
        fpr=rates["clean"],
        auroc=auroc(scores["attacked"]),
        tpr_interval=wilson_interval(int(flagged(scores["attacked"]).sum()), len(held_out)),
        fpr_interval=wilson_interval(int(flagged(scores["clean"]).sum()), len(held_out)),
        noise_fpr=rates["noise"],
        jpeg_fpr=rates["jpeg"],
        rounded_tpr=rates["rounded attacked"],
        rounded_fpr=rates["rounded clean"],
        unseen=unseen,
        attacked_accuracy=survey.correct / len(images),
        **survey.plotted(),
    )


def apply_detector(detector: PathLike, images: PathLike) -> list[FileVerdict]:
    """A saved detector's verdict on an image file, or on each one in a folder and its subfolders."""
    loaded, path = Detector.load(detector), Path(images).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist")
    folder, files = (path, picture_files(path)) if path.is_dir() else (path.parent, [path.name])
    require_images(len(files), path)
    store, unlabelled = FileStore(path.name, folder, files), torch.zeros(len(files), dtype=torch.int64)
    pictures, parts = ImageSet(path.name, store, unlabelled, transform=loaded.transform), []
    with progress.task(f"Reading {path}", len(files)) as advance:
        for rows in runs(pictures.store_rows, pictures.shape):
            parts.append(loaded.scores(histograms(pictures.read(rows))))
            advance(len(rows))
    scores = np.concatenate(parts)
    return [
        FileVerdict(
            file=file,
            attacked=hit,
            verdict="attacked" if hit else "clean",
            score=score,
            resized=store.header(row)[0] != loaded.size,
            detector=f"{loaded.fitted_on}, at {loaded.size[0]}×{loaded.size[1]}",
        )
        for row, (file, score, hit) in enumerate(zip(files, scores.tolist(), flagged(scores).tolist(), strict=True))
    ]

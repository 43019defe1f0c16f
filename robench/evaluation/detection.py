"""Fitting a detector of attacked images on half of the images, and testing it on the rest."""

import numpy as np
import torch
from torch import Tensor

from robench.analysis.detector import Detector, flagged, histograms, noisy, recompressed
from robench.analysis.frequency import jpeg_coefficients
from robench.attacks.base import Attack, Problem
from robench.attacks.threats import Threat, searchable
from robench.data.sampling import stratified_split
from robench.evaluation.measurement import analysis_fields, measure, scores
from robench.evaluation.saving import to_eight_bits
from robench.evaluation.task import Run
from robench.execution.chunk import Columns
from robench.extras import import_quickly
from robench.quantities import format_eps
from robench.results.analysis import DetectionResult, Histogram, UnseenAttack
from robench.results.statistics import wilson_interval

FEWEST_IMAGES = 20
PLOTTED = ("clean", "attacked", "noise")
TESTED = (*PLOTTED, "jpeg", "rounded clean", "rounded attacked")
EDGES = {"coefficient": np.linspace(-16.25, 16.25, 66), "pixel": np.linspace(-0.5, 255.5, 65)}


def fit_and_test(
    run: Run, attack: Attack, threat: Threat, others: list[tuple[Attack, Threat]]
) -> tuple[Detector, DetectionResult]:
    """`others` are tested on without fitting."""
    roc_auc_score = import_quickly("sklearn.metrics").roc_auc_score
    loaded, images = run.task.loaded, run.runner.images
    # The split is of images, not of their versions, so an image and its attacked twin land on the same side.
    fitting, held_out = stratified_split(images.labels, [len(images) // 2])
    measured = measure(run, attack, threat, [scores, _other_versions])
    benign = measure(run, None, threat, [_as_saved], rows=torch.from_numpy(held_out))
    features = {version: (benign.columns | measured.columns)[version].numpy() for version in TESTED}
    detector = Detector.fit(
        features["clean"][fitting],
        features["attacked"][fitting],
        f"{loaded.name}, {images.name}, {attack.name}, {threat.norm} ε = {format_eps(threat.eps)}",
        images.full_transform(),
    )
    suspicion = {version: detector.scores(values[held_out]) for version, values in features.items()}
    rates = {version: float(flagged(values).mean()) for version, values in suspicion.items()}

    def auroc(attacked: np.ndarray) -> float:
        return float(roc_auc_score(np.repeat([0, 1], len(held_out)), np.concatenate([suspicion["clean"], attacked])))

    unseen = []
    for other, its_threat in others:
        tested = measure(run, other, its_threat, [_attacked], rows=torch.from_numpy(held_out))
        measured.findings |= tested.findings
        its = detector.scores(tested.columns["attacked"].numpy()[held_out])
        unseen.append(UnseenAttack(attack=other.name, eps=its_threat.eps, tpr=flagged(its).mean(), auroc=auroc(its)))
    return detector, DetectionResult(
        **analysis_fields(run.task, attack, measured),
        held_out=len(held_out),
        accuracy=(rates["attacked"] + 1 - rates["clean"]) / 2,
        tpr=rates["attacked"],
        fpr=rates["clean"],
        auroc=auroc(suspicion["attacked"]),
        tpr_interval=wilson_interval(int(flagged(suspicion["attacked"]).sum()), len(held_out)),
        fpr_interval=wilson_interval(int(flagged(suspicion["clean"]).sum()), len(held_out)),
        noise_fpr=rates["noise"],
        jpeg_fpr=rates["jpeg"],
        rounded_tpr=rates["rounded attacked"],
        rounded_fpr=rates["rounded clean"],
        unseen=unseen,
        attacked_accuracy=float(measured.columns["correct"].double().mean()),
        coefficient_histogram=_mean_histogram(measured.columns, "coefficient"),
        pixel_histogram=_mean_histogram(measured.columns, "pixel"),
    )


def _attacked(problem: Problem, x: Tensor) -> Columns:
    return {"attacked": torch.from_numpy(histograms(x))}


def _as_saved(problem: Problem, x: Tensor) -> Columns:
    versions = {"jpeg": recompressed(x), "rounded clean": (x * 255).round() / 255}
    return {version: torch.from_numpy(histograms(values)) for version, values in versions.items()}


def _other_versions(problem: Problem, x: Tensor) -> Columns:
    """The detector's features of the other TESTED versions, and the finer histograms of those that are PLOTTED."""
    clean, threat = problem.x_clean, searchable(problem.threat)
    versions = {
        "clean": clean,
        "attacked": x,
        "noise": noisy(clean, threat),
        "rounded attacked": to_eight_bits(threat, x, clean),
    }
    columns = {version: torch.from_numpy(histograms(values)) for version, values in versions.items()}
    for version in PLOTTED:
        scaled = {"coefficient": jpeg_coefficients(versions[version]), "pixel": 255 * versions[version]}
        for kind, edges in EDGES.items():
            # Only the mean over all images is plotted, so each row holds that of its chunk.
            counts = scaled[kind].cpu().histc(len(edges) - 1, edges[0], edges[-1])
            columns[f"{version} {kind}"] = (counts / scaled[kind].numel()).expand(len(x), -1)
    return columns


def _mean_histogram(columns: Columns, kind: str) -> Histogram:
    shares = {version: columns[f"{version} {kind}"].double().mean(0).tolist() for version in PLOTTED}
    return Histogram(edges=EDGES[kind].tolist(), shares=shares)

"""`robench.detect` and `robench.apply_detector`: telling attacked images from clean ones by their frequencies."""

from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

import numpy as np
import torch

from robench import progress
from robench.analysis.detector import Detector, flagged, histograms
from robench.attacks.base import Attack
from robench.attacks.threats import Threat, parse_threats
from robench.data.images import ImageSet, require_images, row_chunks
from robench.data.pictures import FileStore, files_under, is_picture
from robench.errors import InputError, writing
from robench.evaluation.config import EvalConfig, EvalOptions, Models, Names, Radii, parse_options, take_models
from robench.evaluation.detection import FEWEST_IMAGES, fit_and_test
from robench.evaluation.measurement import load_tasks
from robench.files import PathLike, check_writable
from robench.outputs import Kind, matching, reserved
from robench.quantities import listed
from robench.results.analysis import DetectionResult, FileVerdict

DETECTOR = Kind("a detector", matching(r'(?s)\s*\{.*"fitted_on":.*"nodes":'))


def detect(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: Names = "pgd",
    test_attack: Names = None,
    test_eps: Radii = None,
    save_detector: PathLike | None = None,
    **options: Unpack[EvalOptions],
) -> list[DetectionResult]:
    """Fits a detector on half of the images and tests it on the rest, once for each model, attack and ε.

    Arguments have the names and meanings of the options of `robench detect`.
    """
    config, executor, loading = parse_options(attack, eps, options, usual=[1], full_strength=True)
    models = take_models(model, loading)
    unseen = [_unseen(*pair, listed(test_attack), listed(test_eps)) for pair in config.pairs]
    if not config.threats[0].eps:
        raise InputError("--eps 0 leaves nothing to detect")
    if save_detector:
        if len(models) * len(config.pairs) > 1:
            raise InputError("--save-detector holds one detector: give one model, one --attack and one --eps")
        check_writable(save_detector)
    results = []
    guard = reserved("--save-detector", save_detector, DETECTOR) if save_detector else nullcontext()
    with guard, executor:
        for task in load_tasks(
            models, config, executor.device, loading, FEWEST_IMAGES, "fitting and testing a detector"
        ):
            with task.started(executor) as run:
                for pair, others in zip(config.pairs, unseen, strict=True):
                    detector, result = fit_and_test(run, *pair, others)
                    results.append(result)
        if save_detector:
            with writing(save_detector):
                detector.save(save_detector)
    return results


def _unseen(attack: Attack, threat: Threat, names: list[str], radii: list[str | float]) -> list[tuple[Attack, Threat]]:
    """Other attacks at the same ε, and the same attack at other ε."""
    other_attacks = EvalConfig([threat], names or ["pgd" if attack.name == "fgsm" else "fgsm"], full_strength=True)
    other_radii = [(attack, one) for one in parse_threats(threat.norm, radii or [threat.eps / 2])]
    return [pair for pair in (*other_attacks.pairs, *other_radii) if pair != (attack, threat)]


def apply_detector(detector: PathLike, images: PathLike) -> list[FileVerdict]:
    """A saved detector's verdict on an image file, or on each one in a folder and its subfolders."""
    loaded, path = Detector.load(detector), Path(images).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist")
    folder, files = (path, [*filter(is_picture, files_under(path))]) if path.is_dir() else (path.parent, [path.name])
    require_images(len(files), path)
    store, unlabelled = FileStore(path.name, folder, files), torch.zeros(len(files), dtype=torch.int64)
    pictures, parts = ImageSet(path.name, store, unlabelled, transform=loaded.transform), []
    with progress.task(f"Reading {path}", len(files)) as advance:
        for rows in row_chunks(pictures.store_rows, pictures.shape):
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

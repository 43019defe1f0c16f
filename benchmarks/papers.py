"""Trains the papers' main models until they stop improving, and attacks them. It needs a GPU.

    python benchmarks/papers.py sf-cifar10 sf-imagenette fsr     train and attack, several models at a time
    python benchmarks/papers.py                                  print the tables and draw the curves of what has run

The results are JSON files in build/papers. An interrupted run resumes.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from papers_report import report

import robench
from robench.loading.model_and_data import load_model_and_data
from robench.models.architectures.spatial_frequency import SFLayer
from robench.models.dct import block_dct
from robench.training.recipe import parse_settings

FILLED_CHANNELS = 36
"""The 12 lowest frequencies of each colour. Enlarged CIFAR-10 leaves the other 156 channels nearly empty."""


@dataclass(frozen=True)
class Trial:
    training: dict[str, Any]
    models: dict[str, dict[str, Any]]
    seeds: int
    eps: list[str]
    samples: int


SF_TRAINING = {"recipe": "sf-paper", "eps": "0.003", "validation_samples": 512}
SF_MODELS = {
    "ResNet18": {"arch": "resnet18"},
    "C88": {"arch": "c88-resnet18"},
    "SF-ResNet18": {"arch": "sf-resnet18"},
}
SF_EPS = ["0.003", "0.01"]
TRIALS = {
    "sf-cifar10": Trial(
        SF_TRAINING | {"dataset": "cifar10", "image_size": 96},
        SF_MODELS | {"SF-ResNet18 with weight decay": {"arch": "sf-resnet18", "weight_decay": 0.5}},
        seeds=1,
        eps=SF_EPS,
        samples=2000,
    ),
    "sf-imagenette": Trial(
        SF_TRAINING | {"dataset": "imagenette", "image_size": 192, "epochs": 40, "validation_samples": 256},
        SF_MODELS,
        seeds=1,
        eps=SF_EPS,
        samples=1000,
    ),
    "fsr": Trial(
        {"arch": "cifar-resnet18", "dataset": "cifar10", "recipe": "pgd-at"}
        | {"samples": 6400, "epochs": 100, "validation_samples": 256},
        {"AT": {}, "AT + FSR": {"fsr": 0.01}},
        seeds=2,
        eps=["8/255"],
        samples=5000,
    ),
}


def train_and_attack(trial_name: str, model: str, seed: int, changes: dict[str, Any], folder: Path) -> None:
    trial, name = TRIALS[trial_name], f"{trial_name}-{[*TRIALS[trial_name].models].index(model)}-{seed}"
    path = folder / f"{name}.json"
    if path.exists():
        return
    settings = trial.training | trial.models[model] | changes
    trained = robench.train(name=name, seed=seed, adapt=False, replace=True, **settings)
    history = [epoch.model_dump() for epoch in trained.history]
    result = {"trial": trial_name, "model": model, "seed": seed, "best_epoch": trained.best_epoch, "history": history}
    checkpoints = {"best": trained.model, "last": trained.last_model}
    result["attacks"] = {key: attacked(one, trial, samples=trial.samples) for key, one in checkpoints.items()}
    if settings["arch"] == "sf-resnet18":
        loaded = load_model_and_data(trained.last_model, samples=trial.samples)
        data = loaded.images.read(slice(None)), loaded.images.labels
        result["coefficient_rms"] = filled_and_other(block_dct(data[0][:200] * 255 - 128))
        layers = list(loaded.classifier.modules())
        convolution = next(layer for layer in layers if isinstance(layer, torch.nn.Conv2d))
        result["weight_rms"] = filled_and_other(convolution.weight)
        next(layer for layer in layers if isinstance(layer, SFLayer)).dct[FILLED_CHANNELS:] = 0
        result["attacks"]["zeroed"] = attacked(loaded.classifier, trial, dataset=data, allow_low_accuracy=True)
    if trial_name == "fsr":
        (spectrum,) = robench.spectrum(trained.last_model, eps="4/255", attack="fgsm", samples=trial.samples)
        result["pc_id"] = spectrum.pc_id
    path.write_text(json.dumps(result))


def filled_and_other(values: torch.Tensor) -> list[float]:
    """The root mean square over the filled channels, and over the others."""
    return [round(part.square().mean().sqrt().item(), 4) for part in values.tensor_split([FILLED_CHANNELS], 1)]


def attacked(model: Any, trial: Trial, **options: Any) -> list[dict[str, Any]]:
    kept = {"eps", "samples", "clean_bits", "robust_bits", "verdict", "finding_codes", "clean_calibration_error"}
    rows = robench.attack(model, eps=trial.eps, calibration=True, store=False, **options)
    return [row.model_dump(mode="json", include=kept) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL")
    parser.add_argument("--jobs", type=int, default=4, help="how many models train at once")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a recipe's setting")
    parser.add_argument("--folder", type=Path, default=Path("build/papers"))
    given = parser.parse_args()
    if unknown := set(given.trials) - TRIALS.keys():
        parser.error(f"no trial {', '.join(unknown)}: choose from {', '.join(TRIALS)}")
    given.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(given.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(train_and_attack, name, model, seed, parse_settings(given.set), given.folder)
            for name in given.trials
            for seed in range(TRIALS[name].seeds)
            for model in TRIALS[name].models
        ]
    for job in jobs:
        job.result()
    report(given.folder)


if __name__ == "__main__":
    main()

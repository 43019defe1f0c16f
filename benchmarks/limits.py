"""Measures lower bounds on a command's time: its imports, one pass through a model, and the parts of a training step.

python benchmarks/limits.py [--device cuda]
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from subprocess import check_call

import numpy as np
import torch
from cases import RESNET, VIT
from peers import load_model
from tabulate import tabulate
from torch import nn

from robench.attacks.descent import make_grad_fn
from robench.data.arrays import from_arrays
from robench.models.architectures import build_architecture
from robench.runtime import tuning
from robench.runtime.allocator import keep_freed_memory
from robench.runtime.device import half_precision, pick_device
from robench.training.methods import top_eigenvalue_sum
from robench.training.optimizers import Optimizer
from robench.training.recipe import load_recipe

IMPORTS = (
    "torch",
    "torch, sklearn.tree",
    "torch, torch._dynamo, matplotlib.figure",
    "torch, timm",
    "pydantic, yaml, typer",
)
TRAINING_BATCH = 128


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """The fastest of three runs."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        torch.ones(1, device=device).item()  # waits for a GPU
        times.append(time.perf_counter() - started)
    return 1000 * min(times)


def imports(device: torch.device) -> None:
    """For the column `At best`, the garbage collector is off and the interpreter exits without cleaning up."""
    rows = []
    for names in IMPORTS:
        scripts = (f"import {names}", f"import gc, os; gc.disable(); import {names}; os._exit(0)")
        runs = (partial(check_call, [sys.executable, "-c", script]) for script in scripts)
        rows.append([names, *(milliseconds(run, device) / 1000 for run in runs)])
    print(tabulate(rows, ["A process that only imports", "Seconds", "At best"], floatfmt=".2f"), end="\n\n")


def gradient(model: nn.Module, x: torch.Tensor) -> object:
    return make_grad_fn(model, lambda scores, rows: scores[:, 0])(x, x)


def passes(device: torch.device) -> None:
    rows, x = [], torch.rand(8 if device.type == "cpu" else 256, 3, 224, 224, device=device)
    for spec in (RESNET["model"], VIT["model"]):
        model = load_model(spec).to(device).eval().requires_grad_(False)
        forms = [model, tuning.streamlined(model, device)]
        forms += [tuning.HalfPrecision(forms[1], dtype)] if (dtype := half_precision(device)) else []
        works = [partial(model, x), *(partial(gradient, form, x) for form in forms)]
        rows.append([spec, *(milliseconds(work, device) / len(x) for work in works)])
    headers = ["ms per image", "Forward", "Gradient", "Streamlined", "In bfloat16"]
    print(tabulate(rows, headers, floatfmt=".1f"), end="\n\n")


def training_step(device: torch.device) -> None:
    network = build_architecture("cifar-resnet18", classes=10, channels=3, size=32)
    network.to(device, memory_format=torch.channels_last)
    x, features = torch.rand(TRAINING_BATCH, 3, 32, 32, device=device), torch.rand(TRAINING_BATCH, 512, device=device)
    images = from_arrays(np.zeros((TRAINING_BATCH, 32, 32, 3), np.uint8), np.arange(TRAINING_BATCH) % 2).transformed(
        128
    )

    def learn() -> None:
        with torch.autocast(device.type, dtype := half_precision(device), enabled=dtype is not None):
            scores = network(x)
        scores.sum().backward()

    parts = {
        "One pass, forward and back": learn,
        "Muon's step": partial(Optimizer(network, load_recipe("quick")).step, 0),
        "FSR": lambda: top_eigenvalue_sum(features.requires_grad_(), 1).backward(),
        "Reading the batch at 128 pixels": partial(images.read, slice(None)),
    }
    rows = [[name, milliseconds(work, device)] for name, work in parts.items()]
    print(tabulate(rows, [f"Training cifar-resnet18 on {TRAINING_BATCH} images", "ms"], floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    where = pick_device(parser.parse_args().device)
    keep_freed_memory()
    for measure in (imports, passes, training_step):
        measure(where)

"""Measures the overhead per chunk of images of distributing a run and keeping it resumable.

    python benchmarks/shards.py [FOLDER of 224-pixel images in class folders]

The model is trivial and ε is 0, so only the overhead remains. The larger chunks are the size that a GPU gets.
"""

import os
import statistics
import sys
import tempfile
import time

import numpy as np
import torch
from tabulate import tabulate
from torch import nn

from robench.attacks.criterion import Criterion
from robench.attacks.sieve.attack import Sieve
from robench.attacks.threats import Linf
from robench.evaluation.attack_chunk import AttackChunk
from robench.execution.executor import Executor
from robench.execution.resume import ResumeCache
from robench.execution.runner import ModelSetup
from robench.loading.model_and_data import load_model_and_data

REPEATS = 5
EXECUTORS = {"this process": ("cpu", None), "worker process": ("cpu,cpu", None), "Ray, local": ("cpu", "local")}


def load(dataset, count):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    return load_model_and_data(model, dataset=dataset, samples=count, device="cpu", allow_low_accuracy=True)


def noise(count, side):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8), np.arange(count) % 10


def overheads(executor, loaded):
    """Seconds from requesting a chunk to having it on disk, minus its compute time. The first includes start-up."""
    rows, cache, found = torch.arange(len(loaded.images)), ResumeCache("benchmark"), []
    started = time.perf_counter()
    with executor.runner([loaded], ModelSetup.of(loaded.images, None)) as runner:
        for seed in range(REPEATS + 1):
            chunk = AttackChunk(rows, Criterion(loaded.images.labels), seed, Sieve(), [Linf(0.0)])
            ((_, result),) = cache.run(runner, [chunk], lambda done: None)
            working = result.costs[0].seconds
            found.append(time.perf_counter() - started - working)
            started = time.perf_counter()
    cache.discard()
    return found


def main():
    inputs = {
        "10 of 32 px": load(noise(10, 32), 10),
        "1,250 of 32 px": load(noise(1250, 32), 1250),
        "445 of 224 px": load(noise(445, 224), 445),
    }
    if sys.argv[1:]:
        inputs["445 files"] = load(sys.argv[1], 445)
    table = []
    for name, (device, ray) in EXECUTORS.items():
        with Executor(device, ray) as executor:
            found = [overheads(executor, loaded) for loaded in inputs.values()]
        table.append([name, f"{found[0][0]:.2f} s", *(f"{statistics.median(one[1:]) * 1000:.0f} ms" for one in found)])
    print(tabulate(table, ["Where", "Start", *inputs], disable_numparse=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBENCH_HOME"] = scratch
        main()

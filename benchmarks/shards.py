"""What it costs to share a run out and to keep it resumable, for each shard.

    python benchmarks/shards.py [FOLDER of 224-pixel images in class folders]

The model is nearly free and ε is 0, so what is left is the overhead. Shards are as large as a GPU is given.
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
from robench.evaluation.chunk import Chunk
from robench.execution.executor import Executor
from robench.execution.resume import ResumeCache
from robench.loading.model_and_data import load_model_and_data

REPEATS = 5
SITES = {"this process": ("cpu", None), "worker process": ("cpu,cpu", None), "Ray, local": ("cpu", "local")}


def subject_of(dataset, count):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    return load_model_and_data(model, dataset=dataset, samples=count, device="cpu", allow_low_accuracy=True)


def noise(count, side):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8), np.arange(count) % 10


def overheads(site, loaded):
    """Seconds from asking for one shard to having it on disk, less the worker's own. The first includes the start."""
    rows, journal, found = torch.arange(len(loaded.images)), ResumeCache("benchmark"), []
    started = time.perf_counter()
    with site.runner(loaded, None, []) as runner:
        for seed in range(REPEATS + 1):
            chunk = Chunk(Sieve(), [Linf(0.0)], rows, Criterion(loaded.images.labels), seed)
            ((_, result),) = journal.run(runner, [chunk], lambda done: None)
            working = result.clean.cost.seconds + result.attacked[0].cost.seconds
            found.append(time.perf_counter() - started - working)
            started = time.perf_counter()
    journal.discard()
    return found


def main():
    subjects = {
        "10 of 32 px": subject_of(noise(10, 32), 10),
        "1,250 of 32 px": subject_of(noise(1250, 32), 1250),
        "445 of 224 px": subject_of(noise(445, 224), 445),
    }
    if sys.argv[1:]:
        subjects["445 files"] = subject_of(sys.argv[1], 445)
    table = []
    for name, (device, ray) in SITES.items():
        with Executor(device, ray) as site:
            found = [overheads(site, loaded) for loaded in subjects.values()]
        table.append([name, f"{found[0][0]:.2f} s", *(f"{statistics.median(one[1:]) * 1000:.0f} ms" for one in found)])
    print(tabulate(table, ["Where", "Start", *subjects], disable_numparse=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBENCH_HOME"] = scratch
        main()

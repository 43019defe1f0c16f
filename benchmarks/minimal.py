"""Compares `--minimal` with adv-lib's best attack in each norm at 1,000 steps, or with sieve at given radii.

    python benchmarks/minimal.py --model small-cnn --samples 30
    python benchmarks/minimal.py --model small-cnn --samples 1000 --norm linf --eps 4/255,8/255

It needs `pip install --no-deps adv-lib`. All attacks get the correctly classified images, and the same model judges
their examples. The peers are slow, so `--cache` keeps their results.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from robench.attacks.base import AttackLog, Problem
from robench.attacks.criterion import Criterion
from robench.attacks.findings import codes
from robench.attacks.minimal.attack import Minimal
from robench.attacks.model import AttackModel
from robench.attacks.sieve.attack import Sieve
from robench.attacks.sieve.recheck import RECHECKS
from robench.attacks.threats import NORMS, parse_threats
from robench.loading.model_and_data import load_model_and_data
from robench.runtime.allocator import keep_freed_memory
from robench.runtime.seeding import seeded

PEERS = {
    "linf": ("fmn", {"norm": torch.inf, "steps": 1000, "α_init": 10}),
    "l2": ("ddn", {"steps": 1000, "levels": None}),  # not rounded to 8 bits, as the others are not
    "l1": ("pdpgd", {"norm": 1, "num_steps": 1000}),
    "l0": ("sigma_zero", {"num_steps": 1000}),
}


def peer(problem):
    sys.modules.setdefault("visdom", ModuleType("visdom"))  # which adv-lib imports for its plots
    from adv_lib import attacks

    name, options = PEERS[problem.threat.norm]
    attack = partial(getattr(attacks, name), problem.model.unmodified, **options)
    return problem.model.batcher.map(attack, problem.x_clean, problem.criterion.labels).detach()


def measure(attack, problem):
    problem = replace(problem, log=AttackLog(set(problem.model.diagnostics.findings), RECHECKS))
    passes, count = problem.model.passes, len(problem.x_clean)
    before, started = replace(passes), time.process_time()
    with seeded(0):
        x = attack(problem)
    seconds = time.process_time() - started
    cost = f"{(passes.forward - before.forward) / count:.0f} + {(passes.backward - before.backward) / count:.0f}"
    fooled = problem.criterion.is_reached(problem.model.exact(x).argmax(1))
    distances = problem.threat.distance(x, problem.x_clean).masked_fill(~fooled, torch.inf)
    return {"distances": distances.tolist(), "seconds": seconds, "passes": cost, "found": codes(problem.log.findings)}


def show(name, result, summary):
    print(
        f"  {name:16} {summary}, {result['passes']} passes, {result['seconds']:.1f} CPU s", *result["found"], flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset")
    parser.add_argument("--samples", type=int, required=True)
    parser.add_argument("--norm", default=",".join(PEERS))
    parser.add_argument("--eps", help="compare with sieve at these, and not with the peer")
    parser.add_argument("--cache", type=Path, help="a JSON file")
    options = vars(parser.parse_args())
    norms, radii, cache = (options.pop(name) for name in ("norm", "eps", "cache"))
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}
    keep_freed_memory()

    loaded = load_model_and_data(device="cpu", **options)
    x, labels = loaded.images.read(slice(None)), loaded.images.labels
    model = AttackModel(loaded.classifier.eval().requires_grad_(False), x[:8])
    scores = model.exact(x)
    correct = scores.argmax(1) == labels
    for norm in norms.split(","):
        print(f"{options['model']}, {norm}: {correct.sum()} of {len(x)} images are classified correctly")
        everything = NORMS[norm](NORMS[norm](0).diameter(x))
        problem = Problem(model, everything, x[correct], Criterion(labels[correct]), scores[correct])
        ours = measure(Minimal().run, problem)
        distances = np.array(ours["distances"])
        show("minimal", ours, f"median {np.median(distances):.4g}")
        for threat in parse_threats(norm, radii) if radii else [everything]:
            key = json.dumps([options, threat.key])
            other = known[key] = known.get(key) or measure(
                Sieve().run if radii else peer, replace(problem, threat=threat)
            )
            if cache:
                cache.write_text(json.dumps(known))
            theirs = np.array(other["distances"])
            if radii:
                robust = f"{np.isinf(theirs).sum()} robust, and by minimal {(distances > threat.eps).sum()}"
                show(f"sieve {threat.eps:.4g}", other, robust)
            else:
                nearer, further = (theirs < 0.99 * distances).sum(), (0.99 * theirs > distances).sum()
                summary = f"median {np.median(theirs):.4g}, 1% nearer on {nearer} and further on {further}"
                show(PEERS[norm][0], other, f"{summary}, {other['seconds'] / ours['seconds']:.1f}x the time")


if __name__ == "__main__":
    main()

"""Compares sieve with the reference AutoAttack in L1, and with σ-zero in L0.

    python benchmarks/sparse.py --model small-cnn --samples 50 --norm l1 --eps 12
    python benchmarks/sparse.py --model small-cnn --samples 100 --norm l0 --eps 5

The judge scores every attack. σ-zero runs twice: as adv-lib has it, which must be installed, and adapted to this threat
model. The peers are slow, so `--cache` keeps their results.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import robench
from robench.attacks.criterion import margin
from robench.attacks.threats import L0, per_image
from robench.results.attack import unpack_bits

PEERS = {"l1": ["autoattack"], "l0": [f"{__file__}:sigma_zero", f"{__file__}:sigma_zero_on_pixels"]}


def sigma_zero(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """It changes as few values as it can. Its example counts if they lie in at most ε pixels."""
    from adv_lib.attacks.sigma_zero import sigma_zero as attack

    examples = attack(model, x, y).clamp(0, 1)
    return torch.where(per_image(L0(eps).contains(examples, x)), examples, x)


def sigma_zero_on_pixels(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int = 1000) -> Tensor:
    """Cinà et al. (2025), but it penalises and thresholds whole pixels, and leaves an image once it is broken."""
    examples, left = x.clone(), torch.arange(len(x), device=x.device)
    delta, threshold = torch.zeros_like(x, requires_grad=True), x.new_full((len(x),), 0.3)
    optimiser = torch.optim.Adam([delta], 1.0)
    for step in range(steps):
        points = (x[left] + delta[left]).clamp(0, 1)
        margins, squares = margin(model(points), y[left]), delta[left].square().sum(1)
        optimiser.zero_grad()
        (margins.clamp_min(0).sum() + (squares / (squares + 1e-3)).mean((1, 2)).sum()).backward()
        with torch.no_grad():
            delta.grad /= delta.grad.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)
            optimiser.step()
            rate = optimiser.param_groups[0]["lr"] = 0.1 + 0.45 * (1 + math.cos(math.pi * step / steps))
            threshold[left] = (threshold[left] + 0.01 * rate * torch.where(margins < 0, 1, -1)).clamp(0, 1)
            delta.clamp_(-x, 1 - x)
            delta *= delta.abs().amax(1, keepdim=True) >= per_image(threshold)
            broken = (margins < 0) & L0(eps).contains(points, x[left])
            examples[left[broken]] = points[broken]
            if not len(left := left[~broken]):
                break
    return examples


def measure(attack: str, **options: Any) -> dict[str, Any]:
    started = time.process_time()
    (row,) = robench.attack(attack=attack, device="cpu", store=False, **options)
    return {
        "seconds": time.process_time() - started,
        "clean": row.clean_correct,
        "robust": unpack_bits(row.robust_bits, row.samples).tolist(),
        "passes": f"{row.forward_passes / row.samples:.0f} + {row.backward_passes / row.samples:.0f}",
        "verdict": " ".join([row.verdict, *row.finding_codes]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset")
    parser.add_argument("--samples", type=int, required=True)
    parser.add_argument("--norm", choices=PEERS, required=True)
    parser.add_argument("--eps", type=float, required=True)
    parser.add_argument("--peer", action="append", help="in place of the usual ones, as --attack takes it")
    parser.add_argument("--cache", type=Path, help="a JSON file")
    options = vars(parser.parse_args())
    peers, cache = options.pop("peer") or PEERS[options["norm"]], options.pop("cache")
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}

    measure("sieve", **options | {"eps": 0})  # so that no attack pays for imports
    ours = measure("sieve", **options)
    print(f"{options['model']}, {options['norm']} {options['eps']:g}: {ours['clean']} of {options['samples']} clean")
    for attack in ("sieve", *peers):
        name = attack.removeprefix(f"{__file__}:")
        key = json.dumps([name, options])
        result = ours if attack == "sieve" else known.get(key) or measure(attack, **options)
        if cache and attack != "sieve":
            cache.write_text(json.dumps(known := known | {key: result}))
        missed = np.greater(ours["robust"], result["robust"]).sum()
        print(
            f"  {name:22} {sum(result['robust']):4} robust, {missed} broken that sieve missed,",
            f"{result['passes']} passes per image, {result['seconds']:.1f} CPU s",
            f"({result['seconds'] / ours['seconds']:.1f}x), {result['verdict']}",
            flush=True,
        )


if __name__ == "__main__":
    main()

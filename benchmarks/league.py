"""Compares sieve with AutoAttack on the published checkpoints of league.yaml, at two ε each in L∞ and L2.

    python benchmarks/league.py reference WEIGHTS DATA --results FOLDER [NAME ...]
    python benchmarks/league.py sieve WEIGHTS DATA --results FOLDER [--held-out] [NAME ...]

WEIGHTS holds each checkpoint as OWNER/REPOSITORY/PATH. DATA holds mnist-test.npz and cifar10-test.npz, with uint8
images `x`, channels last, and labels `y`. Tune sieve without --held-out, which selects the other half of the
checkpoints for the final evaluation.

A case's `best` robust accuracy counts the images that survive both AutoAttack (the reference) and every seed of sieve.
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from league_models import build
from torch import Tensor, nn

SAMPLES, SEEDS = 100, (0, 1, 2)
NORMS = {"linf": "Linf", "l2": "L2"}
SLACK = 1
"""How many percentage points above `best` a result may be."""


@dataclass
class Case:
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    norm: str
    eps: float
    file: Path

    def survivors(self, examples: Tensor) -> Tensor:
        """An example counts only if it lies in the ε-ball and in [0, 1]."""
        distances = (examples - self.x).flatten(1).norm(2 if self.norm == "L2" else torch.inf, dim=1)
        valid = (distances <= self.eps * 1.0001) & ((examples >= 0) & (examples <= 1)).flatten(1).all(1)
        return (self.model(self.x).argmax(1) == self.y) & ((self.model(examples).argmax(1) == self.y) | ~valid)


@dataclass
class Outcome:
    """Accuracies are in percent. Without a stored reference, `apgd` is None and `best` comes from sieve alone."""

    name: str
    runs: list[Any]
    best: float
    apgd: float | None

    def excess(self, run: Any) -> float:
        return round(100 * run.robust_correct / run.samples - self.best, 6)

    @property
    def verdicts(self) -> set[str]:
        return {run.verdict for run in self.runs}

    @property
    def false_alarm(self) -> bool:
        return "suspect" in self.verdicts and self.apgd is not None and round(self.apgd - self.best, 6) <= SLACK


def cases(entries: list[dict[str, Any]], weights: Path, data: Path, results: Path, samples: int) -> Iterator[Case]:
    for entry in entries:
        with np.load(data / f"{entry['dataset']}-test.npz") as arrays:
            x = torch.tensor(arrays["x"][:samples]).permute(0, 3, 1, 2).contiguous() / 255
            y = torch.tensor(arrays["y"][:samples]).long()
        model = build(entry, weights)
        for key, norm in NORMS.items():
            for radius in map(str, entry[key]):
                file = results / f"{entry['name']}_{key}_{radius.replace('/', 'over')}.json"
                yield Case(f"{entry['name']} {norm} {radius}", model, x, y, norm, float(Fraction(radius)), file)


def reference(case: Case) -> None:
    """Each attack in AutoAttack seeds itself, so pausing after the two APGDs does not affect the others."""
    from pyautoattack import AutoAttack

    started, examples = time.perf_counter(), case.x.clone()
    attack = AutoAttack(case.model, norm=case.norm, eps=case.eps, version="standard", seed=0)
    parts, survived = attack.attacks_to_run, case.survivors(examples)
    flags = {"clean": survived}
    for stage, attack.attacks_to_run in (("apgd", parts[:2]), ("robust", parts[2:])):
        if survived.any():
            examples[survived] = attack.run_standard_evaluation(case.x[survived], case.y[survived])[0].detach()
        flags[stage] = survived = case.survivors(examples)
    seconds = round(time.perf_counter() - started, 1)
    record = {stage: bits.int().tolist() for stage, bits in flags.items()} | {"seconds": seconds}
    (partial := case.file.with_suffix(".partial")).write_text(json.dumps(record))
    partial.replace(case.file)
    print(f"{case.name:32}", *(f"{stage} {bits.sum():3}" for stage, bits in flags.items()), f"{seconds} s", flush=True)


def sieve(case: Case) -> Outcome:
    import robench
    from robench.results.attack import unpack_bits

    options = {"eps": case.eps, "norm": case.norm, "store": False, "device": "cpu", "allow_low_accuracy": True}
    runs = [robench.attack(case.model, dataset=(case.x, case.y), seed=seed, **options)[0] for seed in SEEDS]
    count, apgd, against = len(case.y), None, "NO REFERENCE"
    survived = np.all([unpack_bits(run.robust_bits, count) for run in runs], axis=0)
    if case.file.exists():
        stored = json.loads(case.file.read_text())
        first, robust = (np.array(stored[stage][:count], bool) for stage in ("apgd", "robust"))
        survived &= robust
        apgd, against = 100 * first.mean(), f"APGD {first.sum():3}, AutoAttack {robust.sum():3}"
    print(
        f"{case.name:32} best {survived.sum():3}  {against:24}  sieve",
        ", ".join(f"{run.robust_correct:3} {run.verdict:7}" for run in runs),
        f" {passes(runs)}, {np.mean([run.seconds for run in runs]):.1f} s",
        flush=True,
    )
    return Outcome(case.name, runs, 100 * survived.mean(), apgd)


def passes(runs: list[Any]) -> str:
    forward, backward = np.mean(
        [(run.forward_passes / run.samples, run.backward_passes / run.samples) for run in runs], 0
    )
    return f"{forward:.0f} + {backward:.0f} passes per image"


def listing(title: str, items: list[str]) -> None:
    print(f"{title}: {len(items)}", *items, sep="\n  ")


def summarise(outcomes: list[Outcome]) -> None:
    runs = [(outcome, run) for outcome in outcomes for run in outcome.runs]
    unmatched = sum(outcome.apgd is None for outcome in outcomes)
    print(f"\n{len(outcomes)} cases ({unmatched} without a reference), {len(runs)} runs")
    missed = [(outcome, run) for outcome, run in runs if run.verdict == "ok" and outcome.excess(run) > SLACK]
    listing(
        f"Runs that are ok but more than {SLACK} point above best",
        [f"{outcome.name}, seed {run.seed}: +{outcome.excess(run):g}" for outcome, run in missed],
    )
    for verdict in ("ok", "suspect"):
        excesses = [outcome.excess(run) for outcome, run in runs if run.verdict == verdict]
        print(f"Largest excess among {len(excesses)} {verdict} runs:", f"{max(excesses):g}" if excesses else "none")
    listing("Verdicts that flip between seeds", [outcome.name for outcome in outcomes if len(outcome.verdicts) > 1])
    listing("False alarms", [outcome.name for outcome in outcomes if outcome.false_alarm])
    print(f"Mean: {passes([run for _, run in runs])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["reference", "sieve"])
    parser.add_argument("weights", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=[], help="only these checkpoints")
    parser.add_argument("--results", type=Path, required=True, help="the folder of reference results")
    parser.add_argument("--held-out", action="store_true", help="sieve: the held-out half")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="sieve: fewer images, for a quick look")
    arguments = parser.parse_intermixed_args()
    if not 0 < arguments.samples <= SAMPLES:
        parser.error(f"--samples must be from 1 to {SAMPLES}")

    entries = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))["checkpoints"]
    entries.sort(key=lambda entry: entry["held_out"])
    if arguments.what == "sieve":
        entries = [entry for entry in entries if entry["held_out"] == arguments.held_out]
    if unknown := set(arguments.names) - {entry["name"] for entry in entries}:
        parser.error(f"unknown, or in the other half: {', '.join(sorted(unknown))}")
    entries = [entry for entry in entries if not arguments.names or entry["name"] in arguments.names]

    folders = arguments.weights, arguments.data, arguments.results
    if arguments.what == "sieve":
        summarise([sieve(case) for case in cases(entries, *folders, arguments.samples)])
        return
    arguments.results.mkdir(parents=True, exist_ok=True)
    for case in cases(entries, *folders, SAMPLES):
        if not case.file.exists():
            reference(case)


if __name__ == "__main__":
    main()

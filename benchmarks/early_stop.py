"""How often --early-stop decides otherwise than the full run, and what it saves.

python benchmarks/early_stop.py                                                    simulates the decisions
python benchmarks/early_stop.py --model MODEL --dataset cifar10 --eps 8/255        times it against the full run
"""

import argparse
import time
from bisect import bisect_left
from functools import cache
from itertools import pairwise

import numpy as np

import robench
from robench.evaluation.early_stop import FIRST_SAMPLE, LEAST_GROWTH
from robench.results.gates import EARLY_STOP_RISK
from robench.results.sequential import reaches, total_bounds
from robench.results.statistics import paired_p_value

IMAGES, RUNS = 10_000, 200_000
ENDS = np.unique((FIRST_SAMPLE * LEAST_GROWTH ** np.arange(30)).round().clip(max=IMAGES).astype(int))
"""The most often that a run looks."""
GENERATOR = np.random.default_rng(0)


def floors(needed, total):
    """The share of wrong decisions, and the mean number of images."""
    hits, decided, wrong, used = np.zeros(RUNS, int), np.zeros(RUNS, bool), 0, 0
    for start, end in pairwise([0, *ENDS.tolist()]):
        hits += GENERATOR.hypergeometric(total - hits, IMAGES - start - total + hits, end - start)

        def side(count, end=end):
            return {False: -1, None: 0, True: 1}[reaches(needed, count, end, IMAGES, EARLY_STOP_RISK)]

        fails, passes = (bisect_left(range(end + 1), edge, key=side) for edge in (0, 1))
        settled = ~decided & ((hits < fails) | (hits >= passes))
        wrong += (settled & ((hits >= passes) != (total >= needed))).sum()
        used += end * settled.sum()
        decided |= settled
    return wrong / RUNS, used / RUNS


def baselines(lost, gained, tolerance, runs=10_000):
    """The same, for a baseline that has half of the images right."""
    half, bounds = IMAGES // 2, cache(lambda hits, seen: total_bounds(hits, seen, half, EARLY_STOP_RISK / 2))

    def fails(lost, gained):
        return lost - gained > tolerance * IMAGES and paired_p_value(lost, gained, one_sided=True) <= 0.05

    kinds = np.repeat([0, 1, 2, 3], [lost, half - lost, gained, half - gained])
    wrong = used = 0
    for _ in range(runs):
        counts = np.eye(4, dtype=int)[GENERATOR.permutation(kinds)].cumsum(0)[ENDS - 1].tolist()
        for end, (losses, kept, gains, others) in zip(ENDS, counts, strict=True):
            low, high = bounds(losses, losses + kept), bounds(gains, gains + others)
            if (answer := fails(low[0], high[1])) == fails(low[1], high[0]):
                wrong, used = wrong + (answer != fails(lost, gained)), used + end
                break
    return wrong / runs, used / runs


def timed(**options):
    started = time.process_time()
    (row,) = robench.attack(store=False, **options)
    return row, time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "dataset", "eps"):
        parser.add_argument(f"--{name}")
    given = vars(parser.parse_args())
    if not given["model"]:
        for needed, total in ((5000, 4999), (5000, 5000), (500, 499), (5000, 4500), (5000, 3500)):
            print(f"floor {needed}, robust {total}: {'{:.3%} wrong, {:.0f} images'.format(*floors(needed, total))}")
        for case in ((200, 100, 0.01), (201, 100, 0.01), (5, 0, 0), (0, 0, 0.01)):
            print(f"lost, gained, tolerance {case}: {'{:.3%} wrong, {:.0f} images'.format(*baselines(*case, 2000))}")
        return
    timed(**given, samples=8, attack="fgsm")  # so that neither side pays for the imports
    full, seconds = timed(**given)
    print(f"full: {full.robust_accuracy:.2%} of {full.samples}, {seconds:.1f} s of CPU", flush=True)
    for offset in (-0.15, 0.15, -0.05, 0.05):
        floor = round(full.robust_accuracy + offset, 4)
        runs = [timed(**given, early_stop=True, fail_under=floor, seed=seed) for seed in range(3)]
        ratio = seconds / np.mean([its for _, its in runs])
        print(f"floor {offset:+.0%}: {[row.samples for row, _ in runs]} images, {ratio:.1f}x", flush=True)


if __name__ == "__main__":
    main()

"""The tables and curves of the runs that papers.py has finished."""

import json
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from robench.render.plots import model_colours, new_figure, save_figure
from robench.results.attack import unpack_bits
from robench.results.statistics import paired_margin, seed_margin, wilson_interval

Models = dict[str, list[dict[str, Any]]]
"""Each model's runs, one per seed."""


def report(folder: Path) -> None:
    trials: dict[str, Models] = defaultdict(lambda: defaultdict(list))
    for path in sorted(folder.glob("*.json")):
        run = json.loads(path.read_text())
        trials[run["trial"]][run["model"]].append(run)
    for name, models in trials.items():
        print(f"\n## {name}\n\n{table(models)}\n")
        for model, runs in models.items():
            print(f"{model}: {'; '.join(map(details, runs))}")
        draw_curves(models, folder / f"{name}.png")


def table(models: Models) -> str:
    correct = {(model, key): outcomes(runs, key) for model, runs in models.items() for key in runs[0]["attacks"]}
    rows = [{"Model": model, "Checkpoint": key} | accuracies(one) for (model, key), one in correct.items()]
    for (first, one), (second, other) in combinations(correct.items(), 2):
        if first[1] == second[1] or (first[0] == second[0] and (first[1], second[1]) == ("last", "zeroed")):
            gains = {column: difference(other[column], one[column]) for column in one}
            rows.append({"Model": f"{second[0]} − {first[0]}", "Checkpoint": second[1]} | gains)
    return tabulate(rows, "keys", "github")


def outcomes(runs: list[dict[str, Any]], checkpoint: str) -> dict[str, np.ndarray]:
    """For each column, whether each seed's model gets each image right."""
    columns = defaultdict(list)
    for rows in (run["attacks"][checkpoint] for run in runs):
        columns["Clean"].append(unpack_bits(rows[0]["clean_bits"], rows[0]["samples"]))
        for row in rows:
            columns[f"ε = {row['eps']:.3g}"].append(unpack_bits(row["robust_bits"], row["samples"]))
    return {column: np.array(seeds, float) for column, seeds in columns.items()}


def accuracies(columns: dict[str, np.ndarray]) -> dict[str, str]:
    def cell(correct: np.ndarray) -> str:
        if len(correct) > 1:
            return f"{100 * correct.mean():.1f} ± {100 * correct.mean(1).std(ddof=1):.1f}"
        low, high = wilson_interval(correct.sum(), correct.size)
        return f"{100 * correct.mean():.1f} ({100 * low:.1f}–{100 * high:.1f})"

    return {column: cell(correct) for column, correct in columns.items()}


def difference(one: np.ndarray, other: np.ndarray) -> str:
    """With a 95% interval over both images and seeds."""
    gains = one.mean(0) - other.mean(0)
    gain, margin = 100 * gains.mean(), 100 * np.hypot(paired_margin(gains), seed_margin(one.mean(1), other.mean(1)))
    return f"{gain:+.1f} ({gain - margin:+.1f} to {gain + margin:+.1f})"


def details(run: dict[str, Any]) -> str:
    rows = [row for rows in run["attacks"].values() for row in rows]
    parts = [f"best epoch {run['best_epoch']}", f"verdicts {sorted({row['verdict'] for row in rows})}"]
    parts.append(f"last training accuracy {run['history'][-1]['train_accuracy']:.1%}")
    parts.append(f"last calibration error {run['attacks']['last'][0]['clean_calibration_error']:.1%}")
    parts += [f"{key} {run[key]}" for key in ("pc_id", "coefficient_rms", "weight_rms") if key in run]
    return ", ".join(parts)


def draw_curves(models: Models, path: Path) -> None:
    figure, colours = new_figure(8, 3.2), model_colours(models)
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("clean", "robust"), strict=True):
        for model, runs in models.items():
            curve = np.mean([[100 * epoch[f"{kind}_accuracy"] for epoch in run["history"]] for run in runs], 0)
            axes.plot(np.arange(len(curve)) + 1, curve, color=colours[model], label=model if kind == "clean" else None)
        axes.set(xlabel="Epoch", title=f"{kind.title()} validation accuracy (%)")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(models), frameon=False)
    save_figure(figure, path)

"""Minimal scripts that list model cards and rank results. Unlike robench, they do not validate what they read."""

import base64
import json
import os
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate

HOME, ZOO = Path(os.environ["ROBENCH_HOME"]), Path(__file__).parents[1] / "model_zoo"


def list_models() -> dict[str, Any]:
    import yaml

    cards = [yaml.load(path.read_text(), yaml.CSafeLoader) for root in (HOME, ZOO) for path in root.rglob("*.yaml")]
    columns = ("name", "dataset", "architecture", "clean_accuracy")
    print(tabulate([[card.get(column) for column in columns] for card in cards], columns), file=sys.stderr)
    return {"outcome": [len(cards)]}


def leaderboard() -> dict[str, Any]:
    from scipy.stats import binomtest

    robust: dict[str, int] = {}
    for path in HOME.glob("results/attack/*.json"):
        for row in json.loads(path.read_text())["results"]:
            robust[row["model"]] = robust.get(row["model"], -1) & int.from_bytes(base64.b64decode(row["robust_bits"]))
    ranked, table = sorted(robust, key=lambda name: -robust[name].bit_count()), []
    for name, below in zip(ranked, [*ranked[1:], ranked[-1]], strict=True):
        ahead, differing = (robust[name] & ~robust[below]).bit_count(), (robust[name] ^ robust[below]).bit_count()
        table.append([name, robust[name].bit_count(), binomtest(ahead, differing).pvalue if differing else 1])
    print(tabulate(table, ["model", "robust", "p"]), file=sys.stderr)
    return {"outcome": [len(table)]}

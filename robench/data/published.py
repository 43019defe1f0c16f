"""RobustBench's entries and their published results, from the table in `robustbench.csv`. Needs no torch."""

import csv
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from robench.quantities import parse_number, parse_share

HUB = "robustbench"
GOOGLE_DRIVE = "https://drive.google.com/uc?id="


@dataclass(frozen=True)
class PublishedEntry:
    name: str
    """It may be used for several data sets and threat models, each with its own weights."""
    dataset: str
    """cifar10, cifar100 or imagenet."""
    threat_model: str
    """Linf, L2 or corruptions."""
    spec: str
    """What `--model` takes for this entry and no other."""
    norm: str | None
    eps: float | None
    """Not always the leaderboard's: a few CIFAR-10 entries were evaluated at 0.031."""
    architecture: str
    samples: int
    """How many images the accuracies were measured on."""
    clean_accuracy: float
    autoattack_accuracy: float | None
    robust_accuracy: float
    """The lowest known under any attack, or the mean over the common corruptions."""
    unreliable: bool
    """Whether RobustBench flags AutoAttack's result as potentially unreliable."""
    extra_data: bool
    citation: str
    link: str
    licence: str | None
    """Of the weights, if RobustBench has any."""
    loadable: bool
    weights: tuple[str, ...]
    """The address of each checkpoint. An ensemble has several."""
    weights_key: str
    """Which state dict was evaluated, if the checkpoint has several."""
    network: str
    """The name of a builder in `models.robustbench`, and its arguments."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resizing: str
    """For ImageNet: the final side, then `crop`, `stretch`, or the shorter side to resize to and the interpolation."""


def published_entries() -> list[PublishedEntry]:
    return list(_table())


@cache
def _table() -> tuple[PublishedEntry, ...]:
    lines = (files("robench.data") / "robustbench.csv").read_text(encoding="utf-8").splitlines()
    return tuple(map(_entry, csv.DictReader(line for line in lines if not line.startswith("#"))))


def _entry(row: dict[str, str]) -> PublishedEntry:
    def share(column: str) -> float:
        return parse_share(f"{row[column]}%", column)

    return PublishedEntry(
        name=row["name"],
        dataset=row["dataset"],
        threat_model=row["threat_model"],
        spec=f"{HUB}:{row['name']}@{row['dataset']}/{row['threat_model']}",
        norm=row["threat_model"].lower() if row["eps"] else None,
        eps=parse_number(row["eps"], "eps") if row["eps"] else None,
        architecture=row["architecture"],
        samples=5000 if row["dataset"] == "imagenet" else 10000,
        clean_accuracy=share("clean"),
        autoattack_accuracy=share("autoattack") if row["autoattack"] else None,
        robust_accuracy=share("robust"),
        unreliable=bool(row["unreliable"]),
        extra_data=bool(row["extra_data"]),
        citation=row["citation"],
        link=row["link"],
        licence=row["licence"] or None,
        loadable=bool(row["network"]),
        weights=tuple(where if "://" in where else GOOGLE_DRIVE + where for where in row["weights"].split()),
        weights_key=row["weights_key"],
        network=row["network"],
        mean=tuple(map(float, row["mean"].split())),
        std=tuple(map(float, row["std"].split())),
        resizing=row["resizing"],
    )

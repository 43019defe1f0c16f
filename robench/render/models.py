"""Registry entries as tables."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

from pydantic import BaseModel, RootModel

from robench.data.published import PublishedEntry
from robench.registry.card import Registered
from robench.render.table import Cell, Columns, Table, from_columns, grouped, percent

MAX_LISTED, WIDTH = 12, 54


def as_records(entries: Sequence[Registered | PublishedEntry]) -> list[BaseModel]:
    """In the form that JSON and CSV are written from."""
    return [RootModel[PublishedEntry](one) if isinstance(one, PublishedEntry) else one for one in entries]


def listing(entries: Sequence[Registered]) -> list[Table]:
    """The user's entries, the zoo's that can be used now, and then those that would have to be trained."""
    yours: list[list[str]] = []
    zoo: list[list[str | Cell]] = []
    unbuilt: dict[str, list[str]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.status != "ready", entry.name)):
        row = [entry.name, _short(entry.dataset), _shape(entry), percent(entry.clean_accuracy)]
        if entry.status == "no weights":
            unbuilt.setdefault(entry.name, []).append(entry.dataset)
        elif entry.source == "user":
            yours.append([*row, _short(entry.architecture)])
        else:
            zoo.append([*row, Cell(entry.status, "green" if entry.status == "ready" else "dim")])
    headers = ["Model", "Data set", "Input", "Clean"]
    tables = [
        Table("Your models", [*headers, "Architecture"], yours, numeric=["Clean"]),
        Table("The zoo", [*headers, "Weights"], zoo, numeric=["Clean"]),
        Table(
            "Cards without weights",
            ["Model", "Data sets"],
            [[name, ", ".join(datasets)] for name, datasets in unbuilt.items()],
            ["`robench models show NAME` says how to train one, and how long that takes."],
        ),
    ]
    return [table for table in tables if table.rows] or [Table("No model is for this data set", headers, [])]


def published_listing(entries: Sequence[PublishedEntry]) -> list[Table]:
    """A table for each of RobustBench's leaderboards, with the most robust entry first."""
    columns: Columns[PublishedEntry] = {
        "Model": lambda entry: entry.name,
        "Architecture": lambda entry: entry.architecture,
        "Clean": lambda entry: percent(entry.clean_accuracy),
        "Robust": lambda entry: percent(entry.robust_accuracy),
        "Notes": _remarks,
    }
    tables = []
    for (dataset, threat), board in grouped(entries, lambda entry: (entry.dataset, entry.threat_model)).items():
        board.sort(key=lambda entry: -entry.robust_accuracy)
        notes = [f"Results as RobustBench publishes them. To load one: --model robustbench:NAME@{dataset}/{threat}"]
        title = f"RobustBench: {dataset}, {threat}"
        tables.append(from_columns(title, board, columns, notes, text=["Model", "Architecture", "Notes"]))
    return tables or [Table("RobustBench has models only for cifar10, cifar100 and imagenet", list(columns), [])]


def _remarks(entry: PublishedEntry) -> str:
    remarks = {
        "no weights": not entry.weights,
        "cannot be loaded": entry.weights and not entry.loadable,
        "extra data": entry.extra_data,
        "flagged unreliable": entry.unreliable,
        f"ε = {entry.eps}": entry.eps not in (None, 8 / 255, 4 / 255, 0.5),
    }
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def _short(name: str) -> str:
    """`models show` has the whole path."""
    return Path(name).name if Path(name).is_absolute() else name


def details(entry: Registered | PublishedEntry) -> Table:
    if isinstance(entry, PublishedEntry):
        return _published_details(entry)
    fields: dict[str, Any] = {
        "Description": entry.description,
        "Architecture": entry.architecture,
        "Fine-tuned from": entry.base,
        "Split": entry.split if entry.recipe else None,
        "Input": _shape(entry),
        "Mean": entry.mean,
        "Std": entry.std,
        "Channel order": None if entry.channel_order == "rgb" else entry.channel_order,
        "Layout": None if entry.layout == "nchw" else entry.layout,
        "Classes": entry.classes,
        "Recipe": entry.recipe,
        "Seed": entry.seed,
        "Epoch": entry.epoch,
        "Clean accuracy": entry.samples and f"{percent(entry.clean_accuracy)} of {entry.samples:,} images",
        **{
            f"Robust, {r.norm} {r.eps}": f"{percent(r.accuracy)} of {r.samples:,} images, under {r.attack}"
            for r in entry.robustness
        },
        "Weights": entry.weights or entry.status,
        "SHA-256": entry.checksum,
        "Training cost": entry.cost,
    }
    notes = [f"To train it: {entry.build_command}"] if entry.status == "no weights" else []
    return _field_table(f"{entry.name} on {entry.dataset}", fields, notes)


def _published_details(entry: PublishedEntry) -> Table:
    fields = {
        "Architecture": entry.architecture,
        "Clean accuracy": f"{percent(entry.clean_accuracy)} of {entry.samples:,} images",
        "Robust accuracy": percent(entry.robust_accuracy),
        "Under AutoAttack": percent(entry.autoattack_accuracy) or None,
        "Notes": _remarks(entry) or None,
        "Paper": f"{entry.citation} {entry.link}",
        "Licence": entry.licence,
        "Weights": " ".join(entry.weights) or None,
    }
    return _field_table(entry.spec, fields, ["Results as RobustBench publishes them."])


def _field_table(title: str, fields: dict[str, Any], notes: list[str]) -> Table:
    rows = [
        ["" if number else key, line]
        for key, value in fields.items()
        if value is not None
        for number, line in enumerate(wrap(_text(value), WIDTH, break_long_words=False, break_on_hyphens=False))
    ]
    return Table(title, ["Field", "Value"], rows, notes)


def _shape(entry: Registered) -> str:
    return "×".join(map(str, (entry.channels, *entry.size)))


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_text(item).replace(', ', ',')}" for key, item in value.items())
    if not isinstance(value, list):
        return f"{value:g}" if isinstance(value, float) else str(value)
    more = f" and {len(value) - MAX_LISTED} more" if len(value) > MAX_LISTED else ""
    return ", ".join(map(_text, value[:MAX_LISTED])) + more

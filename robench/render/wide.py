"""`--wide`: a paper's table, with a row for each model and a column for each attack or ε."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from pydantic import RootModel

from robench.render.table import Cell, Table, grouped
from robench.results.attack import UNION

CLEAN = "Clean"
SUSPECT_NOTE = "? marks a suspect result, which may be too high."


class WideRow(RootModel[dict[str, Any]]):
    """A row for JSON and CSV, with a key for each column."""

    @property
    def has_several_norms(self) -> bool:
        return UNION in (self.root.get("norm") or "")


@dataclass(frozen=True)
class Value:
    model: str
    column: str
    shares: Sequence[float]
    """One for each checkpoint or seed."""
    suspect: bool = False
    std: float | None = None
    """If it is known without the single results."""
    published: bool = False
    lower_is_better: bool = False

    @property
    def mean(self) -> float:
        return fmean(self.shares)

    @property
    def deviation(self) -> float | None:
        return stdev(self.shares) if len(self.shares) > 1 else self.std


@dataclass(frozen=True)
class WideTable:
    title: str
    about: dict[str, Any]
    """`dataset`, `norm`, `eps` and `samples`, or None where they vary, and whatever else the rows share."""
    values: Sequence[Value]
    notes: Sequence[str] = ()
    order: Sequence[str] = ()
    """Of the columns, if not that of the values."""
    derived: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Columns that a table leaves out if they only repeat one of those that they are derived from."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.order, *(value.column for value in self.values)]))

    def _rows(self) -> dict[str, dict[str, Value]]:
        by_model = grouped(self.values, lambda value: value.model)
        return {model: {value.column: value for value in values} for model, values in by_model.items()}

    def _best(self) -> set[tuple[str, str]]:
        """A suspect result may be too high, and a published one is of other images, so neither can be the best."""
        best = set()
        for values in grouped((one for one in self.values if not one.published), lambda one: one.column).values():
            means = {one.model: round(one.mean, 10) for one in values if not one.suspect}
            top = (min if values[0].lower_is_better else max)(means.values(), default=-1)
            if len(values) > 1 and [*means.values()].count(top) < len(values):
                best |= {(model, values[0].column) for model, mean in means.items() if mean == top}
        return best

    def table(self) -> Table:
        by_column = grouped(self.values, lambda value: value.column)
        contents = {
            name: {one.model: ([round(share, 10) for share in one.shares], one.suspect) for one in its}
            for name, its in by_column.items()
        }
        best = self._best()
        columns = [
            name for name in self.columns if contents.get(name, {}) not in map(contents.get, self.derived.get(name, ()))
        ]
        rows: list[list[str | Cell]] = [
            [model, *(_cell(values.get(column), (model, column) in best) for column in columns)]
            for model, values in self._rows().items()
        ]
        notes = [*self.notes, *([SUSPECT_NOTE] if any(value.suspect for value in self.values) else [])]
        return Table(self.title, ["Model", *columns], rows, notes, columns)

    def records(self) -> list[WideRow]:
        best, columns, records = self._best(), self.columns, []
        varying = {value.column for value in self.values if value.deviation is not None}
        for model, values in self._rows().items():
            row = {"model": model, **self.about}
            for column in columns:
                value, key = values.get(column), f"{column} (measure)" if column in row else column
                row[key] = value and value.mean
                if column in varying:
                    row[f"{key} std"] = value and value.deviation
            row["best"] = [column for column in columns if (model, column) in best]
            row["suspect"] = [column for column, value in values.items() if value.suspect]
            records.append(WideRow(row))
        return records


def _cell(value: Value | None, best: bool) -> Cell:
    if value is None:
        return Cell("–")
    text = f"{100 * value.mean:.2f}" + ("" if value.deviation is None else f" ± {100 * value.deviation:.2f}")
    return Cell(f"?{text}", "yellow") if value.suspect else Cell(text, "dim" if value.published else "", best)


def shared(values: Iterable[Any]) -> Any:
    """The value that all have, or None."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def records_and_tables(wide: Sequence[WideTable]) -> tuple[list[WideRow], list[Table]]:
    return [row for one in wide for row in one.records()], [one.table() for one in wide]

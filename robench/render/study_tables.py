"""The tables of a study. Only a replication has a paper's values beside its own."""

from collections.abc import Iterator, Sequence

from robench.quantities import format_eps
from robench.render.labels import norm_name
from robench.render.table import Cell, Table, grouped
from robench.render.wide import Value, WideRow, WideTable, shared
from robench.results.report import Comparison, Estimate, StudyTable

LEGEND = [
    "Values are in percent: with a 95% interval for one seed, or as mean ± standard deviation over seeds. "
    "Sieve is a strong white-box attack within the same ε, so its robust accuracy is the one to trust. "
    "Differences are in percentage points, with a 95% interval over images and seeds, and * if it excludes zero."
]


def comparison_tables(table: StudyTable, replication: bool, wide: bool) -> Iterator[Table]:
    if not (results := _that_ran(table)):
        return
    digits = 1 if all(round(row.paper, 3) == row.paper for row in results if row.paper) else 2

    def with_values(title: str, headers: list[str], rows: list[Comparison], notes: Sequence[str] = ()) -> Table:
        lines = []
        for row in rows:
            model = f"{row.model} − {row.against}" if row.against else row.model
            own = [model, row.measure, _radius(row), *([] if row.against else [_images(row)])]
            lines.append([*own, *([_published(row, digits)] if has_paper else []), *_measured(row)])
        values = [*(["Paper"] if has_paper else []), "Paper's attack" if replication else "Result", "Sieve"]
        return Table(title, [*headers, *values], lines, notes, ["Images", *values])

    has_paper = any(row.paper is not None for row in table.rows)
    if wide:
        yield _wide(table).table()
    else:
        yield with_values(table.title, ["Model", "Measure", "ε", "Images"], results, _notes(table))
    if differences := [row for row in table.rows if row.against]:
        yield with_values(f"{table.name}: differences", ["Models", "Measure", "ε"], differences, LEGEND if wide else ())


def wide_records(table: StudyTable) -> list[WideRow]:
    return _wide(table).records() if _that_ran(table) else []


def _that_ran(table: StudyTable) -> list[Comparison]:
    ran = {row.model for row in table.rows if row.measured or row.sieve}
    return [row for row in table.rows if row.model in ran and not row.against]


def _notes(table: StudyTable) -> list[str]:
    notes, results = list(table.notes), _that_ran(table)
    if left_out := dict.fromkeys(row.model for row in table.rows if row.model not in {one.model for one in results}):
        notes.append(f"Not run at this size: {', '.join(left_out)}.")
    return [*notes, *dict.fromkeys(f"{row.model}, {_radius(row)}: {text}" for row in results for text in row.findings)]


def _wide(table: StudyTable) -> WideTable:
    rows = _that_ran(table)
    threat = shared((row.norm, row.eps) for row in rows if row.eps)
    columns = list(grouped(rows, lambda row: (row.measure, row.norm, row.eps)).values())

    def header(name: str, row: Comparison) -> str:
        return name if threat or not row.eps else f"{name} {_threat(row)}"

    values = [value for column in columns for row in column for value in _values(row, header(row.measure, row))]
    # Measures that are bounded by the same run of sieve share its column.
    bounded = (column for column in columns if any(row.sieve for row in column))
    bounds = [same[0] for same in grouped(bounded, lambda its: repr([(row.eps, row.sieve) for row in its])).values()]
    bounds = [column for column in bounds if not any(_is_sieve_of(other, column) for other in columns)]
    headers = [header("Sieve", column[0]) for column in bounds]
    for name, column in zip(headers, bounds, strict=True):
        is_clear = headers.count(name) == 1 and name not in {value.column for value in values}
        name = name if is_clear else f"{name} (as {column[0].measure})"
        values += [_value(row, name, row.sieve) for row in column if row.sieve]
    places = {model: at for at, model in enumerate(name for row in rows for name in (row.model, _of_paper(row)))}
    estimates = [one for row in rows for one in (row.measured, row.sieve) if one]
    counts = sorted({one.samples for one in estimates})
    note = f"In percent, on {' or '.join(f'{count:,}' for count in counts)} images."
    if any(one.deviation is not None for one in estimates):
        note += " Mean ± standard deviation over seeds."
    norm, eps = threat or (None, None)
    return WideTable(
        f"{table.title}, {norm_name(threat[0])} ε = {format_eps(threat[1])}" if threat else table.title,
        {"dataset": rows[0].dataset, "norm": norm, "eps": eps, "samples": shared(counts), "table": table.name},
        sorted(values, key=lambda value: places[value.model]),
        [note, *_notes(table)],
        [value.column for value in values],
    )


def _is_sieve_of(column: list[Comparison], other: list[Comparison]) -> bool:
    is_sieve = (column[0].attack, column[0].norm, column[0].eps) == ("sieve", other[0].norm, other[0].eps)
    return is_sieve and [row.measured for row in column] == [row.sieve for row in other]


def _of_paper(row: Comparison) -> str:
    return f"{row.model} (paper)"


def _threat(row: Comparison) -> str:
    return format_eps(row.eps) if row.norm == "linf" else f"{norm_name(row.norm)} {format_eps(row.eps)}"


def _values(row: Comparison, header: str) -> Iterator[Value]:
    if row.measured:
        yield _value(row, header, row.measured)
    if row.paper is not None:
        yield Value(_of_paper(row), header, [row.paper], std=row.paper_deviation, published=True)


def _value(row: Comparison, header: str, estimate: Estimate) -> Value:
    is_error = estimate is row.measured and row.read.endswith(("fpr", "error"))
    return Value(row.model, header, estimate.seeds, estimate.verdict == "suspect", lower_is_better=is_error)


def _radius(row: Comparison) -> str:
    if not row.eps:
        return ""
    pixels = f" ({row.measured.pixel_distance:.3f} per pixel)" if row.norm == "dct" and row.measured else ""
    return _threat(row) + pixels


def _images(row: Comparison) -> str:
    return ", ".join(dict.fromkeys(f"{one.samples:,}" for one in (row.measured, row.sieve) if one))


def _published(row: Comparison, digits: int) -> str:
    if row.paper is None:
        return ""
    sign = "+" if row.against else ""
    std = "" if row.paper_deviation is None else f" ± {100 * row.paper_deviation:.{digits}f}"
    return f"{100 * row.paper:{sign}.{digits}f}{std}"


def _measured(row: Comparison) -> list[str | Cell]:
    missing = "" if row.against else "not run"
    return [_estimate(row.measured) if row.measured else missing, _estimate(row.sieve) if row.sieve else ""]


def _estimate(one: Estimate) -> Cell:
    value, low, high = (100 * share for share in (one.value, *(one.interval or (0, 0))))
    if not one.seeds:
        star = "*" if low > 0 or high < 0 else ""
        text = f"{value:+.1f} ({low:+.1f} to {high:+.1f}){star}"
    elif one.deviation is None:
        text = f"{value:.1f} ({low:.1f}–{high:.1f})" if one.interval else f"{value:.1f}"
    else:
        text = f"{value:.2f} ± {100 * one.deviation:.2f}"
    return Cell(f"{text} suspect", "bold yellow") if one.verdict == "suspect" else Cell(text)

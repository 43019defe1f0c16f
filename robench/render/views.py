"""Each kind of result in all its forms, for the command line and for `robench.format_results`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from robench.errors import InputError
from robench.render import formats
from robench.render.page import page
from robench.render.plots import Figure
from robench.render.suite import gate_tables
from robench.render.table import Table

if TYPE_CHECKING:
    from robench.results.attack import AttackResult
    from robench.results.corruption_rows import CorruptionResult
    from robench.results.gates import Gates, SuiteResult
    from robench.results.leaderboard import LeaderboardEntry
    from robench.results.report import StudyReport


@dataclass(frozen=True)
class View:
    records: formats.Records
    tables: Sequence[Table]
    draw: Callable[[], Figure] | None = None
    page: Callable[[], str] | None = None
    """Makes the HTML, if that is to hold more than the tables."""
    submitted: Sequence["AttackResult"] = ()

    def text(self, form: str) -> str:
        if form == formats.SUBMISSION:
            from robench.results.submission import submission

            return submission(self.submitted)
        if form == "html" and self.page:
            return self.page()
        return formats.render(self.records, self.tables, form)


def illustrated(records: formats.Records, tables: Sequence[Table], draw: Callable[[], Figure]) -> View:
    """Its page has the tables and the plot."""
    draw = cache(draw)
    return View(records, tables, draw, lambda: page(tables[0].title, [*tables, draw()]))


def attack_view(
    results: Sequence["AttackResult"],
    wide: bool = False,
    title: str | None = None,
    commands: Sequence[str] = (),
    gates: "Gates" = (),
) -> View:
    from robench.render.attack import attack_tables
    from robench.render.checkpoints import as_shown
    from robench.render.curves import robustness_curves
    from robench.render.wide import records_and_tables
    from robench.render.wide_attacks import wide_attack_tables

    def report() -> str:
        from robench.render.attack_page import attack_page

        return attack_page(results, title=title, wide=wide, commands=commands, gates=gates)

    records: formats.Records = results
    shown = as_shown(results)
    tables = attack_tables(shown)
    if wide:
        records, tables = records_and_tables(wide_attack_tables(shown))
    return View(records, tables, lambda: robustness_curves(shown), report, results)


def corruptions_view(rows: Sequence["CorruptionResult"], wide: bool = False, gates: "Gates" = ()) -> View:
    from robench.render.corruptions import corruption_heat_maps, corruption_tables, wide_corruption_tables
    from robench.render.wide import records_and_tables
    from robench.results.attack import told_apart
    from robench.results.corruption_rows import means_of

    means = told_apart(means_of(rows))
    records: formats.Records = rows
    tables = corruption_tables(means)
    if wide:
        records, tables = records_and_tables(wide_corruption_tables(means))
    return View(records, tables, lambda: corruption_heat_maps(means), attack_view(means, wide, gates=gates).page)


def suite_view(result: "SuiteResult", wide: bool = False, commands: Sequence[str] = ()) -> View:
    gates = [(row, gate) for row in result.results for gate in row.gates]
    view = attack_view(result.results, wide or result.wide, f"Robustness suite: {result.name}", commands, gates)
    return replace(view, tables=[*view.tables, *gate_tables(result.gates)])


def leaderboard_view(entries: Sequence["LeaderboardEntry"], wide: bool = False) -> View:
    from robench.render.leaderboard import in_order_shown, leaderboard_page, leaderboard_tables, ranking_plots
    from robench.render.wide import records_and_tables
    from robench.render.wide_attacks import PUBLISHED_IN_TABLES, wide_leaderboard_tables

    in_one_page = in_order_shown(entries, PUBLISHED_IN_TABLES) if wide else []
    records, tables = records_and_tables(wide_leaderboard_tables(in_one_page))
    shown = records or entries, tables or leaderboard_tables(entries)
    return View(*shown, lambda: ranking_plots(entries), lambda: leaderboard_page(entries, tables))


def study_view(report: "StudyReport", wide: bool = False) -> View:
    from robench.render.report import Pages

    pages = Pages(report, wide)
    return View(pages.records, pages.tables, page=pages.html)


def format_results(results: Any, format: str = "table", *, wide: bool = False) -> str:
    """What the command line would write for the result of `robench.attack`, `corruptions`, `run` or `leaderboard`.

    `format` and `wide` have the meanings of `--format` and `--wide`.
    """
    from robench.results.attack import AttackResult, told_apart
    from robench.results.corruption_rows import CorruptionResult
    from robench.results.gates import SuiteResult
    from robench.results.leaderboard import LeaderboardEntry
    from robench.results.report import StudyReport

    kinds = {type(row) for row in results} if isinstance(results, list | tuple) else None
    form = formats.choose_format(format, None, submits=kinds == {AttackResult})
    if isinstance(results, StudyReport):
        return study_view(results, wide or results.wide).text(form)
    if isinstance(results, SuiteResult):
        return suite_view(results, wide).text(form)
    if kinds == {AttackResult}:
        return attack_view(told_apart(results), wide).text(form)
    if kinds == {CorruptionResult}:
        return corruptions_view(results, wide).text(form)
    if kinds is not None and kinds <= {LeaderboardEntry}:
        return leaderboard_view(results, wide).text(form)
    raise InputError(
        "format_results takes what robench.attack, robench.corruptions, robench.run or robench.leaderboard returned"
    )

"""A study from start to end: trains what is missing, measures, and compares with the paper."""

from collections.abc import Sequence
from pathlib import Path

from robench.errors import InputError
from robench.execution.executor import Devices
from robench.results.report import StudyReport
from robench.studies import sections
from robench.studies.departures import departures
from robench.studies.plan import StudyPlan
from robench.studies.runner import StudyRunner


def run_study(
    path: Path, size: str | None, only: Sequence[str], *, dry_run: bool, device: Devices, ray: str | None
) -> StudyReport:
    paper = StudyPlan(path, None, only)
    title = paper.file.title or paper.name
    sizes: list[str | None] = [size] if size is not None else [*paper.file.sizes] or [None]
    plans = [StudyPlan(path, one, only) for one in sizes]
    if dry_run:
        workloads = [StudyRunner(plan, device, ray, download=False).workload() for plan in plans]
        return StudyReport(name=paper.name, title=title, size=size and plans[0].size_name, costs=workloads)
    if len(plans) > 1:
        raise InputError(f"choose a --size of {paper.name}: {', '.join(paper.file.sizes)}. --dry-run compares them")
    (plan,) = plans
    runner = StudyRunner(plan, device, ray, download=True)
    records = runner.measure_all()
    return StudyReport(
        name=paper.name,
        title=title,
        size=plan.size_name,
        notes=[*plan.file.notes, *plan.size.notes],
        tables=[sections.table(one, records, plan.file.compare) for one in plan.sections if not one.plot],
        figures=[sections.figure(one, records, runner) for one in plan.sections if one.plot],
        departures=departures(plan, paper),
    )

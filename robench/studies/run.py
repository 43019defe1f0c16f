"""A study from start to end: trains what is missing, measures, and compares with the paper."""

from collections.abc import Sequence
from pathlib import Path

from robench.errors import InputError
from robench.evaluation.task import torch_defaults
from robench.execution.executor import Devices
from robench.results.report import StudyReport
from robench.studies import exhibits
from robench.studies.cost import cost
from robench.studies.departures import departures
from robench.studies.file import TableEntry
from robench.studies.plan import StudyPlan
from robench.studies.runner import StudyRunner


def run_study(
    path: Path, size: str | None, only: Sequence[str], *, dry_run: bool, device: Devices, ray: str | None
) -> StudyReport:
    paper = StudyPlan(path, None, only)
    sizes: list[str | None] = [size] if size is not None else [*paper.file.sizes] or [None]
    plans = [StudyPlan(path, one, only) for one in sizes]
    report = StudyReport(name=paper.name, title=paper.file.title or paper.name, size=plans[0].size_name)
    if dry_run:
        benches = [StudyRunner(plan, device, ray, download=False) for plan in plans]
        with torch_defaults(benches[0].device):
            return report.model_copy(update={"size": size and report.size, "costs": list(map(cost, benches))})
    if len(plans) > 1:
        raise InputError(f"choose a --size of {paper.name}: {', '.join(paper.file.sizes)}. --dry-run gives their costs")
    (plan,) = plans
    bench = StudyRunner(plan, device, ray, download=True)
    records = bench.measure_all()
    tables = [one for one in plan.exhibits if isinstance(one.entry, TableEntry)]
    found = {
        "notes": [*plan.file.notes, *plan.size.notes],
        "tables": [exhibits.table(one, records, plan.file.compare) for one in tables],
        "figures": [exhibits.figure(one, records, bench) for one in plan.exhibits if one not in tables],
        "departures": departures(plan, paper),
    }
    return report.model_copy(update=found)

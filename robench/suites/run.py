"""`robench.run`: all that a suite file asks for, and its gates."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from robench import progress
from robench.api.per_image import reserved_for_per_image, write_per_image
from robench.errors import InputError, writing
from robench.evaluation.corruptions import evaluate_corruptions
from robench.evaluation.early_stop import can_stop_early, evaluate_until_settled
from robench.evaluation.robustness import evaluate
from robench.evaluation.task import EvalTask
from robench.execution.executor import Devices, Executor
from robench.files import PathLike, check_writable, write_text
from robench.outputs import RESULTS, reserved
from robench.quantities import listed
from robench.results.attack import AttackResult, headline_rows, with_means
from robench.results.gates import EARLY_STOP_RISK, Gate, GatedResult, GateResult, SuiteResult
from robench.results.record import to_json
from robench.studies.location import require_study, study_path
from robench.studies.run import run_study
from robench.suites.plan import GateCheck, SuitePlan


def run(
    suite: PathLike,
    *,
    size: str | None = None,
    only: str | Sequence[str] | None = None,
    update_baselines: bool = False,
    allow_suspect: bool = False,
    early_stop: bool = False,
    per_image: PathLike | None = None,
    dry_run: bool = False,
    device: Devices = None,
    ray: str | None = None,
    store: bool = True,
) -> Any:
    """Checks the whole suite, runs every evaluation afresh, and judges its gates, giving a `SuiteResult`.

    A gate that fails raises nothing: see `passed` and `explain()`. A study gives a `StudyReport`, and does only what is
    not done yet. Arguments have the names and meanings of the options of `robench run`.
    """
    if study := study_path(suite):
        if update_baselines or allow_suspect or early_stop or not store:
            raise InputError(f"{suite} is a study: it has no gates or baselines, and always keeps its work")
        if per_image:
            raise InputError(f"{suite} is a study: for --per-image, run `robench attack` on one of its models")
        return run_study(study, size, listed(only), dry_run=dry_run, device=device, ray=ray)
    if size or only:
        require_study(suite, "--size" if size else "--only")
    plan = SuitePlan(suite, update_baselines)
    if update_baselines and not plan.baseline_paths:
        raise InputError(f"--update-baselines has nothing to write: no gate of {suite} has a baseline")
    if per_image or plan.per_image:
        plan.require_attacks("--per-image")
    to_update = [check_writable(path) for path in plan.baseline_paths if update_baselines]
    with ExitStack() as guards, Executor(device, ray, store) as executor:
        guards.enter_context(reserved_for_per_image(per_image := per_image or plan.per_image))
        for path in to_update:
            guards.enter_context(reserved("--update-baselines", path, RESULTS))
        tasks = list(plan.tasks(executor.device))
        if dry_run:
            evaluations = sum(len(task.config.threats) for task, _ in tasks)
            gate_checks = sum(len(checks) for _, checks in tasks)
            progress.say(f"{suite} is valid. Evaluations: {evaluations}. Gate checks: {gate_checks}.")
            return SuiteResult(name=plan.name, results=[])
        rows: list[GatedResult] = []
        gate = Gate("", allow_suspect=allow_suspect, risk=EARLY_STOP_RISK / max(sum(len(its) for _, its in tasks), 1))
        # A baseline needs every image.
        stops_early = (early_stop or plan.suite.early_stop) and not update_baselines
        for task, checks in tasks:
            rows += _evaluated(task, executor, checks, gate, stops_early)
        result = SuiteResult(name=plan.name, results=with_means(rows), wide=plan.suite.wide)
        for path in to_update:
            _update(path, result)
        write_per_image(per_image, result.results, result)
    return result


def _evaluated(
    task: EvalTask, executor: Executor, checks: list[GateCheck], usual: Gate, stops_early: bool
) -> Iterator[GatedResult]:
    def gates_of(rows: list[AttackResult]) -> list[GateResult]:
        return [gate for row in _gated(rows, checks, usual) for gate in row.gates]

    if stops_early and checks and can_stop_early(task.config):
        results = evaluate_until_settled(task, executor, gates_of)
    else:
        results = (evaluate_corruptions if task.config.corruptions else evaluate)(task, executor)
    return _gated(results, checks, usual)


def _gated(rows: list[AttackResult], checks: list[GateCheck], usual: Gate) -> Iterator[GatedResult]:
    """Gates judge the worst case over the attacks."""
    headline = {row.threat: row for row in headline_rows(rows)}
    for row in rows:
        own = [check for check in checks if headline[check.threat.key] is row]
        yield GatedResult.of(row, [_gate_result(check, row, usual) for check in own])


def _gate_result(check: GateCheck, row: AttackResult, usual: Gate) -> GateResult:
    entry = check.gate
    gate = Gate(entry.label, entry.accuracy, usual.allow_suspect or entry.allow_suspect, usual.risk)
    if check.baseline:
        return gate.no_regression(row, check.baseline, entry.alpha, entry.tolerance)
    assert entry.floor is not None
    return gate.floor(row, entry.floor, entry.bound)


def _update(path: PathLike, result: SuiteResult) -> None:
    if result.gates and not result.passed:
        progress.say(f"Left {path} as it was, since a floor did not pass.")
        return
    with writing(path, "; the same command finishes the work"):
        write_text(path, to_json(result.results))
    progress.say(f"Wrote the baseline {path}.")

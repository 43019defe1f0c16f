"""Full-strength examples of every image, and per-image measurements of them, for the commands that study examples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from robench import progress
from robench.analysis.spool import Spool
from robench.attacks.base import Attack, AttackLog, Problem
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.threats import Threat
from robench.attacks.transfer.attack import FullStrength
from robench.errors import InputError
from robench.evaluation import judge
from robench.evaluation.config import EvalConfig
from robench.evaluation.records import common_fields
from robench.evaluation.task import EvalTask, Run
from robench.execution.chunk import Chunk, Columns, Cost, PerImageResults, spent
from robench.loading.names import NamedModel, distinctly_named
from robench.progress import Advance, shares_of
from robench.runtime.seeding import derive_seed

Measurement = Callable[[Problem, Tensor], Columns]
"""Takes a chunk's problem and examples. It may run on a worker, so it is a module's function, or a partial of one."""
CLEAN_SAMPLE = 4
"""How many of a chunk's clean images are scored, so that a resumed run can tell whether the model has changed."""
MOST_UNDERUSED = 0.02
"""The share of examples that may use less than half of ε before the attack is no longer at full strength."""
_NEEDS_A_SURROGATE = {Finding.BPDA, Finding.PROBABILITIES, Finding.ODD_SCALE, Finding.ENSEMBLE}
"""robench's own attacks get one. Other attacks take the model as it is."""


@dataclass(frozen=True)
class MeasurementChunk(Chunk):
    threat: Threat
    examples: Attack | Tensor | None
    """The attack that makes them, or those that another model's chunk made, or None for the clean images."""
    measurements: Sequence[Measurement]

    def evaluate(self, models: Sequence[AttackModel], x_clean: Tensor, advance: Advance) -> PerImageResults:
        meter, model, criterion = spent(models), models[0], self.criterion.to(x_clean.device)
        findings = set().union(*(one.diagnostics.findings for one in models))
        problem = Problem(model, self.threat, x_clean, criterion, torch.empty(0), AttackLog(findings))
        x = self.examples.to(x_clean.device) if isinstance(self.examples, Tensor) else x_clean
        with shares_of(len(x), advance) as advance:
            if isinstance(self.examples, Attack) and self.threat.eps:
                x = _examples(self.examples, replace(problem, advance=advance, ensemble=models[1:]))
        columns = judge.distances(self.threat, x, x_clean)
        for measurement in self.measurements:
            columns |= measurement(problem, x)
        sample = torch.arange(min(len(x), CLEAN_SAMPLE), device=x.device)
        clean = judge.score(model, x_clean[sample], criterion.subset(sample), findings)
        return PerImageResults(clean, [columns], [spent(models) - meter], findings)

    def without_attack(self) -> Chunk:
        return replace(self, examples=None, measurements=())


def _examples(attack: Attack, problem: Problem) -> Tensor:
    """One per image, inside the threat model, whether or not the attack succeeded or was needed."""
    threat, findings = problem.threat, problem.log.findings
    if not isinstance(attack, FullStrength):
        problem = replace(problem, clean_scores=problem.model.exact(problem.x_clean))
        if findings & _NEEDS_A_SURROGATE:
            findings -= _NEEDS_A_SURROGATE
            findings.add(Finding.BLINDED)
    x = judge.admit(threat, attack.run(problem), problem.x_clean, findings)
    if not all(model.agrees_with_original(x) for model in (problem.model, *problem.ensemble)):
        findings.add(Finding.CONVERSION_DIFFERS)
    if (threat.distance(x, problem.x_clean) < threat.eps / 2).float().mean() > MOST_UNDERUSED:
        findings.add(Finding.UNDERUSED)
    return x


def scores(problem: Problem, x: Tensor) -> Columns:
    return judge.score(problem.model, x, problem.criterion, problem.log.findings)


def pixels(problem: Problem, x: Tensor) -> Columns:
    return {"example": x}


@dataclass
class Measured:
    threat: Threat
    columns: Columns = field(default_factory=dict)
    findings: set[Finding] = field(default_factory=set)
    cost: Cost = field(default_factory=Cost)


def measure(
    run: Run,
    examples: Attack | Spool | None,
    threat: Threat,
    measurements: Sequence[Measurement],
    *,
    rows: Tensor | None = None,
    spools: Mapping[str, Spool] | None = None,
) -> Measured:
    """Measures an attack's examples, another model's, or the clean images.

    The columns have a row for every image, which is zero outside `rows`. Those named in `spools` go to disk instead.
    """
    task, count = run.task, len(run.runner.images)
    title = f"{task.loaded.name}: {examples.name if isinstance(examples, Attack) else 'scoring'}"
    chunks: Iterable[Chunk]
    total = Measured(threat)
    with progress.task(title, count if rows is None else len(rows)) as advance:
        if isinstance(examples, Spool):
            seed = derive_seed(task.config.seed, "scoring")
            chunks = (
                MeasurementChunk(part, task.criterion.subset(part), seed + int(part[0]), threat, x, measurements)
                for part, x in examples.items()
            )
        else:
            chunks = [MeasurementChunk(*part, threat, examples, measurements) for part in run.split(examples, rows)]
        # Only an attack's work is kept for resuming: the rest takes no longer to do again than to check.
        if isinstance(examples, Attack):
            finished = run.cache.run(run.runner, list(chunks), advance)
        else:
            finished = run.runner.run(chunks, advance)
        for chunk, results in finished:
            total.findings |= results.findings
            total.cost += results.costs[0]
            for name, values in results.attacked[0].items():
                if spools and name in spools:
                    spools[name].add(chunk.rows, values)
                    continue
                if name not in total.columns:
                    total.columns[name] = values.new_zeros(count, *values.shape[1:])
                total.columns[name][chunk.rows] = values
    total.cost += run.runner.take_setup_cost()
    return total


def load_tasks(
    models: Sequence[NamedModel],
    config: EvalConfig,
    device: torch.device,
    options: Any,
    fewest_images: int,
    purpose: str,
) -> list[EvalTask]:
    """All are loaded and checked before any is attacked."""
    loaded = distinctly_named([model.load(device, options) for model in models])
    for one in loaded:
        if len(one.images) < fewest_images:
            raise InputError(f"{purpose} needs at least {fewest_images} images, not {len(one.images)}: see --samples")
    return [EvalTask(one, config) for one in loaded]


def analysis_fields(task: EvalTask, attack: Attack, measured: Measured) -> dict[str, Any]:
    """Those of an AnalysisRecord."""
    steps = attack.steps if isinstance(attack, FullStrength) else None
    return common_fields(task, attack.name, measured.threat, measured.columns, measured.findings) | {"steps": steps}

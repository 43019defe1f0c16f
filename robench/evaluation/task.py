"""One model on one set of images under some attacks: checked first, and run later."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from robench import progress
from robench.attacks.base import Attack
from robench.attacks.criterion import Criterion
from robench.attacks.findings import OF_THE_ATTACK
from robench.attacks.names import StepOptions, parse_attacks
from robench.attacks.threats import Threat, parse_threat
from robench.errors import InputError, OutputError
from robench.evaluation.chunk import Cost
from robench.evaluation.records import Recorder, environment
from robench.evaluation.robustness import Evaluation, Plan, evaluate
from robench.evaluation.saving import saving_examples
from robench.execution.executor import Devices, Executor
from robench.execution.resume import ResumeCache, resumable
from robench.execution.runner import Runner
from robench.files import PathLike
from robench.loading.model_and_data import ModelAndData
from robench.loading.options import positive_count, whole_number
from robench.models.checksum import source_checksum
from robench.models.dct import require_whole_blocks
from robench.quantities import listed
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.store import store_run
from robench.runtime.seeding import derive_seed


@dataclass
class EvalConfig:
    """How to attack, whatever the model. Making one checks it."""

    threats: list[Threat]
    specs: list[str]
    """As `--attack` takes them."""
    tuning: StepOptions = field(default_factory=lambda: StepOptions())
    target: int | str | None = None
    per_class: bool = False
    calibration: bool = False
    batch_size: int | None = None
    seed: int = 0
    attacks: list[Attack] = field(init=False)

    def __post_init__(self) -> None:
        self.attacks = parse_attacks(self.specs, **self.tuning)
        for attack in self.attacks:
            attack.check(self.threats[0], self.target is not None)
        self.seed = whole_number(self.seed, "seed")
        if self.batch_size is not None:
            self.batch_size = positive_count(self.batch_size, "batch-size")
        if not isinstance(self.target, str | None):
            self.target = whole_number(self.target, "target")

    def as_arguments(self) -> dict[str, Any]:
        """Of `robench.attack`."""
        threat = {"eps": [threat.eps for threat in self.threats], "norm": self.threats[0].norm}
        rest = {name: getattr(self, name) for name in ("target", "per_class", "calibration", "batch_size", "seed")}
        return {**threat, "attack": self.specs, **self.tuning, **rest}


class EvalTask:
    def __init__(self, loaded: ModelAndData, settings: EvalConfig, device: torch.device) -> None:
        if settings.threats[0].norm == "dct":
            require_whole_blocks(*loaded.images.shape[1:])
        for attack in settings.attacks:
            if loaded.reject_class is not None and not attack.knows_reject_class:
                raise InputError(
                    f"{attack.name} would stop at the reject class, and so overstate robustness: use sieve"
                )
        self.loaded, self.settings = loaded, settings
        criterion = _goal(loaded, settings.target, settings.seed)
        self.plan = Plan(
            settings.threats, criterion, settings.seed, device, settings.calibration or criterion.targets is not None
        )

    def identity(self, kind: str) -> list[object]:
        """What must be the same for an earlier run's work to count, on this kind of device."""
        versions = environment(self.plan.device) | {"device": kind}
        loaded = self.loaded
        advice = None if loaded.adaptive is None else source_checksum(loaded.adaptive)
        model = [loaded.checksum, loaded.source_checksum, advice]
        return [model, loaded.images.fingerprint, self.settings.as_arguments(), versions]


class ExamplesNotSaved(OutputError):
    """The figures are whole, and are in `results`."""

    def __init__(self, path: PathLike, cause: Exception, results: list[AttackResult]) -> None:
        super().__init__(f"cannot save the examples in {path}: {getattr(cause, 'strerror', None) or cause}")
        self.results = results


@dataclass
class Session:
    """Runs one command's assignments. They share its workers, and resume as a whole."""

    site: Executor
    store: bool
    safe: list[ResumeCache]

    def run(self, assignment: EvalTask, save_to: PathLike | None = None) -> list[AttackResult]:
        loaded, attacks = assignment.loaded, assignment.settings.attacks
        with contextlib.ExitStack() as stack:
            saving = stack.enter_context(saving_examples(save_to, loaded.images)) if save_to else None
            runner = stack.enter_context(
                self.site.runner(loaded, assignment.settings.batch_size, assignment.plan.threats)
            )
            runner.setup += Cost(loaded.check_passes.forward, loaded.check_passes.backward)
            journal = self._journal(assignment, runner, keeps_examples=bool(saving))
            evaluations = [evaluate(loaded.name, one, assignment.plan, runner, journal, saving) for one in attacks]
        rows = _rows(assignment, evaluations, runner)
        stored = self.store and store_run("attack", rows)
        if save_to and saving and saving.failure:
            raise ExamplesNotSaved(save_to, saving.failure, rows) from saving.failure
        if stored:
            self.safe.append(journal)
        return rows

    def _journal(self, assignment: EvalTask, runner: Runner, keeps_examples: bool) -> ResumeCache:
        # Saved examples are on disk twice for a moment, and the journal's copy must not take their room.
        room = keeps_examples * 2 * 4 * len(runner.images) * math.prod(runner.images.shape)
        journal = ResumeCache([assignment.identity(runner.kind), keeps_examples], enabled=self.store, spare_bytes=room)
        if journal.has_work():
            progress.say(f"Resuming {assignment.loaded.name} from the work that an earlier run left.")
        return journal


@contextlib.contextmanager
def session(device: Devices, ray: str | None, store: bool) -> Iterator[Session]:
    # What a user's model prints is no part of the result.
    quiet = contextlib.redirect_stdout(sys.stderr)
    with quiet, resumable() as safe, Executor(device, ray) as site, torch_defaults(site.device):
        yield Session(site, store, safe)


@contextlib.contextmanager
def torch_defaults(device: torch.device) -> Iterator[None]:
    """Sets aside whatever modes the caller has torch in."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)


def _rows(assignment: EvalTask, evaluations: list[Evaluation], runner: Runner) -> list[AttackResult]:
    loaded, plan, attacks = assignment.loaded, assignment.plan, assignment.settings.attacks
    recorder = Recorder(loaded, plan, loaded.origin | assignment.settings.as_arguments())
    worst, rows = Evaluation.empty(len(loaded.images), len(plan.threats)), []
    for attack, evaluation in zip(attacks, evaluations, strict=True):
        worst.merge(evaluation, torch.arange(len(loaded.images)))
        rows += recorder.rows(attack.name, attack.weak, evaluation, attack)
    if len(attacks) > 1:
        if any(
            not one.weak and not its.findings & OF_THE_ATTACK for one, its in zip(attacks, evaluations, strict=True)
        ):
            worst.findings -= OF_THE_ATTACK
        rows += recorder.rows(WORST_CASE, all(attack.weak for attack in attacks), worst)
    return [row.model_copy(update={"environment": row.environment | runner.environment()}) for row in rows]


def parse_threats(norm: str, eps: float | str | Sequence[float | str]) -> list[Threat]:
    """By rising ε."""
    radii = listed(eps.numpy(force=True) if isinstance(eps, torch.Tensor) else eps)
    threats = sorted({parse_threat(str(norm), radius) for radius in radii}, key=lambda threat: threat.eps)
    if not threats:
        raise InputError("--eps needs a radius, such as 8/255")
    return threats


def _goal(loaded: ModelAndData, target: int | str | None, seed: int) -> Criterion:
    labels, reject = loaded.images.labels, loaded.reject_class
    if target is None:
        return Criterion(labels, reject=reject)
    if str(target).strip() == "random":
        # Drawn among the real classes, as if the reject class were not there.
        classes = loaded.class_count - (reject is not None)
        gap = classes if reject is None else reject
        generator = torch.Generator().manual_seed(derive_seed(seed, "targets"))
        drawn = (
            labels - (labels > gap).long() + torch.randint(1, classes, labels.shape, generator=generator)
        ) % classes
        return Criterion(labels, drawn + (drawn >= gap), reject)
    index = loaded.class_index(target, "--target", ["random"])
    if index == reject:
        raise InputError(f"--target {target} is the reject class, and a rejected example counts as defended")
    return Criterion(labels, torch.full_like(labels, index), reject)

"""`robench.attack`: how much of a model's accuracy is left under attack."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Unpack

import torch

from robench import progress
from robench.api.attack_records import Recorder
from robench.api.evaluation import Evaluation, Plan, WorstExamples, evaluate
from robench.api.runner import local_runner
from robench.api.subjects import Model, Source, Subject, load_subject
from robench.attacks.goal import Goal
from robench.attacks.job import Attack
from robench.attacks.names import StepOptions, parse_attacks
from robench.attacks.threats import Threat, parse_threat
from robench.data.saving import adversarial_writer
from robench.errors import InputError, unknown_name
from robench.files import PathLike
from robench.models.dct import require_whole_blocks
from robench.quantities import listed, require_positive
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.store import store_run
from robench.runtime.device import pick_device
from robench.runtime.seeding import derive_seed


class AttackOptions(Source, StepOptions, total=False):
    pass


def attack(
    model: Model | Sequence[Model],
    *,
    eps: float | str | Sequence[float | str],
    norm: str = "linf",
    attack: str | Sequence[str] = "sieve",
    target: int | str | None = None,
    per_class: bool = False,
    calibration: bool = False,
    save_adversarial: PathLike | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    store: bool = True,
    **options: Unpack[AttackOptions],
) -> list[AttackResult]:
    """Attacks each model with each attack at each ε, and returns a record for each.

    With several attacks, each model also gets `worst-case` records, in which an image stands only if it stood them all.
    Arguments have the names and meanings of the options of `robench attack`. `model` may also be an `nn.Module`, and
    `dataset` a pair of arrays.
    """
    source: dict[str, Any] = dict(options)
    tuning = {key: source.pop(key) for key in StepOptions.__annotations__ if key in source}
    models, threats = listed(model) or [None], parse_threats(norm, eps)
    attacks = parse_attacks(listed(attack), **tuning)
    for chosen in attacks:
        chosen.check(threats[0], target is not None)
    require_positive(batch_size=batch_size)
    if save_adversarial and len(models) * len(threats) > 1:
        raise InputError("--save-adversarial holds one example an image: give one model and one --eps")
    where = pick_device(device)
    repeat = {"eps": [threat.eps for threat in threats], "norm": threats[0].norm, "attack": listed(attack), **tuning}
    repeat |= {
        "target": target,
        "per_class": per_class,
        "calibration": calibration,
        "batch_size": batch_size,
        "seed": seed,
    }

    # What a user's model prints is no part of the result.
    with contextlib.redirect_stdout(sys.stderr), torch.inference_mode(False):
        recorders = []
        for subject in (load_subject(one, device=where, **source) for one in models):
            if threats[0].norm == "dct":
                require_whole_blocks(*subject.images.shape[1:])
            plan = Plan(threats, _goal(subject, target, seed), seed, where, calibration or target is not None)
            recorders.append(Recorder(subject, plan, subject.origin | repeat))
        results = []
        for recorder in recorders:
            results += (rows := _attack_one(recorder, attacks, batch_size, save_adversarial))
            if store:
                store_run("attack", rows)
    return results


def parse_threats(norm: str, eps: float | str | Sequence[float | str]) -> list[Threat]:
    """By rising ε."""
    threats = sorted({parse_threat(norm, radius) for radius in listed(eps)}, key=lambda threat: threat.eps)
    if not threats:
        raise InputError("--eps needs a radius, such as 8/255")
    return threats


def _attack_one(
    recorder: Recorder, attacks: list[Attack], batch_size: int | None, save_to: PathLike | None
) -> list[AttackResult]:
    subject, plan = recorder.subject, recorder.plan
    count = len(subject.images)
    worst, rows = Evaluation.empty(count, len(plan.threats)), []
    with contextlib.ExitStack() as stack:
        saving = (
            WorstExamples(stack.enter_context(adversarial_writer(save_to, subject.images)), count) if save_to else None
        )
        runner = stack.enter_context(local_runner(subject, plan.device, batch_size))
        for chosen in attacks:
            evaluation = evaluate(subject, chosen, plan, runner, saving)
            worst.merge(evaluation, torch.arange(count))
            rows += recorder.rows(chosen.name, chosen.weak, evaluation)
    if len(attacks) > 1:
        rows += recorder.rows(WORST_CASE, all(chosen.weak for chosen in attacks), worst)
    if saving and saving.writer.eight_bit:
        progress.say(
            f"Rounded to 8 bits and scored again, the saved images leave {saving.correct.sum():g} of {count} right."
        )
    return rows


def _goal(subject: Subject, target: int | str | None, seed: int) -> Goal:
    labels = subject.images.labels
    if target is None:
        return Goal(labels)
    classes, text = subject.class_count, str(target).strip()
    if text == "random":
        generator = torch.Generator().manual_seed(derive_seed(seed, "targets"))
        return Goal(labels, (labels + torch.randint(1, classes, labels.shape, generator=generator)) % classes)
    names = list(subject.classifier.classes or subject.images.classes or [])
    if not text.isdecimal() and text not in names:
        raise unknown_name("--target", text, ["random", *(names or map(str, range(classes)))])
    index = int(text) if text.isdecimal() else names.index(text)
    if index >= classes:
        raise InputError(f"--target {index} is beyond the model's {classes} classes, which count from 0")
    return Goal(labels, torch.full_like(labels, index))

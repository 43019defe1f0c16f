"""What a study will cost: its passes through each network are counted, and a few of them are timed."""

import math
import time
from dataclasses import dataclass
from functools import cache, partial

import torch

from robench.attacks.full_strength import parse_full_strength
from robench.attacks.names import parse_attacks
from robench.attacks.pgd import Pgd
from robench.data.named import READERS
from robench.data.transform import parse_size
from robench.loading.registered import load_entry
from robench.models.architectures import build_architecture, is_architecture
from robench.models.factories import is_own_code
from robench.results.report import Cost
from robench.runtime.device import half_precision
from robench.runtime.seeding import seeded
from robench.studies.runner import StudyRunner
from robench.studies.work import Measurement, StudyModel, at_most
from robench.training.plan import usual_size
from robench.training.recipe import Recipe


@dataclass(frozen=True)
class Extent:
    images: int
    test_images: int
    """Of the official split."""
    shape: tuple[int, ...]


EXTENTS = {
    "digits": Extent(1797, 359, (3, 8, 8)),
    "cifar10": Extent(60_000, 10_000, (3, 32, 32)),
    "cifar100": Extent(60_000, 10_000, (3, 32, 32)),
    "mnist": Extent(70_000, 10_000, (1, 28, 28)),
    "svhn": Extent(99_289, 26_032, (3, 32, 32)),
    "imagenette": Extent(13_394, 3925, (3, 320, 320)),
    "flowers102": Extent(8189, 6149, (3, 320, 320)),
}
"""So that a dry run needs no download."""

# The unit of work is the gradient of one image with respect to its pixels. These are typical, not bounds.
UPDATE, FORWARD = 1.6, 1.0
"""A forward pass that is judged is in float32, and so costs as much as a gradient in 16 bits."""
SIEVE, REFERENCE, OTHER_ATTACK = 40, 5000, 200
SHARE_OF_STEPS_TAKEN = 0.35
"""An attack on the model itself stops on images that are broken or out of reach."""
CHECKS = 200
SECONDS_TO_LOAD_AND_STORE = 0.2
LARGEST_TIMED_SIDE = 64


def cost(bench: StudyRunner) -> Cost:
    plan, pace = bench.plan, cache(partial(_pace, bench))
    learners = [one for one in plan.learners if not one.registered]
    untrained = [one for one in learners if not bench.card(one)]
    unmeasured = [one for one in plan.measurements if not bench.kept(one)]
    examples = {(one.source, one.options) for one in unmeasured if one.source}
    making = sum(
        _test_images(bench, source, options.samples) * _steps(options.attack, options.steps) * pace(source)
        for source, options in examples
    )
    return Cost(
        size=plan.size_name,
        device=str(bench.device),
        models=len(learners),
        models_left=len(untrained),
        measurements=len(plan.measurements),
        measurements_left=len(unmeasured),
        training_seconds=sum(_training(bench, one) * pace(one) + SECONDS_TO_LOAD_AND_STORE for one in untrained),
        measuring_seconds=making
        + sum(_measuring(bench, one) * pace(one.model) + SECONDS_TO_LOAD_AND_STORE for one in unmeasured),
        to_download=sorted({one.dataset for one in plan.learners} - bench.data.keys()),
    )


def _extent(bench: StudyRunner, learner: StudyModel) -> Extent:
    if learner.dataset in READERS:
        return EXTENTS[learner.dataset]
    parts = bench.data[learner.dataset]
    count, size = sum(map(len, parts.values())), learner.recipe.image_size or getattr(bench.card(learner), "size", None)
    tested = len(parts["test"]) if "test" in parts else count // 10
    return Extent(count, tested, next(iter(parts.values())).transformed(size).shape)


def _test_images(bench: StudyRunner, learner: StudyModel, *limits: int | None) -> int:
    extent = _extent(bench, learner)
    return at_most(extent.test_images if learner.recipe.split == "official" else extent.images // 10, *limits) or 0


def _training(bench: StudyRunner, learner: StudyModel) -> float:
    recipe, images, tested = learner.recipe, _extent(bench, learner).images, _test_images(bench, learner)
    trained = min(images - tested * (1 if recipe.split == "official" else 2), learner.samples or math.inf)
    validated = min(recipe.validation_samples, images // 10, learner.samples or math.inf)
    epoch = trained * _passes_an_image(recipe) + validated * (recipe.validation_steps + FORWARD)
    return recipe.epochs * epoch + 2 * FORWARD * _test_images(bench, learner, learner.samples)


def _passes_an_image(recipe: Recipe) -> float:
    attack = {"pgd": recipe.steps, "trades": recipe.steps + 0.5, "n-fgsm": 1}.get(recipe.method, 0)
    updates = {"trades": 2, "free": recipe.replays}.get(recipe.method, 1)
    return attack + updates * UPDATE * (2 if recipe.awp else 1)


def _steps(attack: str, steps: int | None) -> float:
    return steps or getattr(parse_full_strength([attack])[0], "steps", OTHER_ATTACK)


def _measuring(bench: StudyRunner, one: Measurement) -> float:
    options, images = one.options, _test_images(bench, one.model, one.options.samples)
    if one.source:
        passes = 0.0
    elif one.command != "attack":
        passes = _steps(options.attack, options.steps) * (1.5 if one.command == "detect" else 1)
    elif isinstance(attack := parse_attacks([options.attack])[0], Pgd):
        steps = (options.steps or attack.steps) * (options.restarts or attack.restarts)
        passes = max(1, steps * SHARE_OF_STEPS_TAKEN)
    else:
        passes = SIEVE if attack.name == "sieve" else REFERENCE if not attack.weak else OTHER_ATTACK
    return CHECKS + images * (passes + 2 * FORWARD)


def _pace(bench: StudyRunner, learner: StudyModel) -> float:
    """Seconds for one unit of work."""
    if card := bench.card(learner):
        arch, channels, size = card.architecture, card.channels, card.size
        if learner.registered and not is_architecture(arch):
            model = load_entry(learner.registered or "", learner.dataset, device=bench.device)[1]
            return _timed(model, (channels, *size), bench.device, torch.preserve_format)
    else:
        arch, recipe, shape = learner.arch, learner.recipe, _extent(bench, learner).shape
        channels, size = (
            recipe.channels or shape[0],
            parse_size(recipe.image_size or usual_size(arch, learner.dataset, lambda: shape)),
        )
    timed = min(size[0], LARGEST_TIMED_SIDE), min(size[1], LARGEST_TIMED_SIDE)
    return _pace_of(arch, channels, timed, bench.device) * math.prod(size) / math.prod(timed)


@cache
def _pace_of(arch: str, channels: int, size: tuple[int, int], device: torch.device) -> float:
    with seeded(0):
        model = build_architecture(arch, classes=10, channels=channels, size=size)
    # A user's network may call `view`, which channels last can break.
    return _timed(model, (channels, *size), device, torch.preserve_format if is_own_code(arch) else torch.channels_last)


def _timed(model: torch.nn.Module, shape: tuple[int, ...], device: torch.device, layout: torch.memory_format) -> float:
    """Enlarges the batch for as long as it is quick, since a small one wastes the processor."""
    dtype = half_precision(device) or torch.float32
    model = model.to(device, dtype, memory_format=layout).eval().requires_grad_(False)  # type: ignore[call-overload]
    for count in (8, 32, 128):
        x = torch.full((count, *shape), 0.5, device=device, dtype=dtype).to(memory_format=layout)
        for _ in range(2):  # the first pass chooses kernels
            started = time.perf_counter()
            with torch.enable_grad():
                torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0].sum().item()
            seconds = time.perf_counter() - started
        if seconds > 0.15:
            break
    return seconds / count

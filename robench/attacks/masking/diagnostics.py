"""The checks that precede every attack: a few images, the same whatever the seed, say how the model can be attacked."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from robench.attacks.descent import make_grad_fn
from robench.attacks.findings import HIDES_GRADIENT, MISLEADING, Finding
from robench.attacks.losses import are_probabilities, margin, score_of, spread
from robench.attacks.masking import operators
from robench.attacks.masking.replay import Replay
from robench.attacks.masking.softening import softened
from robench.attacks.masking.surrogates import Surrogate, as_logits
from robench.attacks.masking.trace import Model, Trace, record
from robench.errors import InputError, first_line, own_place
from robench.runtime import workarounds
from robench.runtime.batching import Batcher, is_out_of_memory
from robench.runtime.seeding import seeded

NOISE_DRAWS = 8
USUAL_SPREAD = (0.05, 80.0)
"""Of logits. Cross-entropy's gradient underflows at a lead of about 100."""
TRACED_IMAGES = 2
LEAST_AGREEMENT = 0.6
"""With the model's decisions, for a head to count as an inner classifier."""
MOST_HEADS = 6
SAME_GRADIENT, UNSATURATED_GRADIENT, SHATTERED_GRADIENT = 0.999, 0.8, 0.3
"""Cosines."""
NEARBY, RIPPLE = 1e-5, 3e-3
"""Two points as close as the first have much the same gradient in an ordinary network, even an untrained one.
The second is for a model that takes sines."""

T = TypeVar("T")


@dataclass
class Diagnostics:
    findings: set[Finding] = field(default_factory=set)
    noise: float = 0.0
    """For a random model, the standard deviation of a margin from one draw to the next."""
    batch_effect: float = 0.0
    """How far its logits move when an image is run alone, as a share of their spread."""
    backward_error: str | None = None
    path: operators.Path | None = None
    detaches: bool = False
    """With either of these two, what holds for a few images need not hold for others: see `examine_again`."""
    logits: Surrogate = field(default_factory=Surrogate)
    """The view that puts the model's scores on the scale of logits."""
    surrogates: list[Surrogate] = field(default_factory=list)
    """The views that give a gradient, each another one, the most promising first."""


def agree(scores: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the two differ by at most `tolerance` of the usual spread, float32's own rounding aside."""
    allowed = tolerance * float(spread(expected).mean())
    return scores.shape == expected.shape and torch.allclose(scores, expected, 1e-6, allowed, equal_nan=True)


@torch.no_grad()
def examine(model: Model, x: Tensor, batcher: Batcher) -> Diagnostics:
    diagnostics, scores = Diagnostics(), batcher.map(model, x)
    heads = _heads(model, x[: batcher.size])
    inner = _find_logits(diagnostics, scores, heads)
    logits_of = replace(diagnostics.logits, lifted=False)(model)
    _check_outputs(diagnostics, partial(batcher.map, logits_of), partial(batcher.map, model), x, scores)
    if Finding.RANDOM in diagnostics.findings:
        diagnostics.logits, inner = (
            replace(diagnostics.logits, lifted=False),
            [replace(one, lifted=False) for one in inner],
        )
    last = [Surrogate((index,), lifted=diagnostics.logits.lifted) for index in list(heads)[-1:]]
    _check_gradients(diagnostics, model, x, scores.argmax(1), inner, last)
    return diagnostics


@torch.no_grad()
def examine_again(model: Model, x: Tensor, diagnostics: Diagnostics) -> set[Finding]:
    """What only these images may bring out."""
    with seeded(0), torch.enable_grad():
        trace = _or_none(lambda: record(model, x.clone().requires_grad_()))
    if trace is None:
        return set()
    if operators.path_of(trace) != diagnostics.path:
        return {Finding.BRANCHES}
    labels = trace.scores.tensor.argmax(1)
    return {Finding.DETACHED} if diagnostics.detaches and _is_detached(model, trace, x, labels) else set()


def nearby(x: Tensor, seed: int = 0, distance: float = NEARBY) -> Tensor:
    """Off the 8-bit grid and with no ties, as attacked images are."""
    return x.lerp(torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)).to(x), distance)


def _or_none(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        return None


def _heads(model: Model, x: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """For each head that mostly decides as the model does, its logits and the model's scores in the same pass."""

    def read(trace: Trace) -> dict[int, tuple[Tensor, Tensor]]:
        heads, scores = {}, trace.scores.tensor.float()
        for index, head in enumerate(trace.heads()):
            replay = Replay(trace, x)
            if trace.is_overwritten(head):
                replay.run(trace.leading_to(head.outputs, head))
            if _agreement(logits := as_logits(replay[head.outputs[0]]), scores) >= LEAST_AGREEMENT:
                heads[index] = logits, scores
        return heads

    return _or_none(lambda: read(record(model, x))) or {}


def _agreement(logits: Tensor, scores: Tensor) -> float:
    """Saturated scores tie, so the logits' choice need only be among the highest."""
    return float((score_of(scores, logits.argmax(1)) >= scores.amax(1)).float().mean())


def _find_logits(diagnostics: Diagnostics, scores: Tensor, heads: dict[int, tuple[Tensor, Tensor]]) -> list[Surrogate]:
    """Sets the view that attacks follow, and returns the others that are worth an attack."""
    own = diagnostics.logits = Surrogate(logarithm=are_probabilities(scores))
    if own.logarithm:
        diagnostics.findings.add(Finding.PROBABILITIES)
    if len(heads) > 1:
        diagnostics.findings.add(Finding.ENSEMBLE)
        return [Surrogate(tuple(heads)), *(Surrogate((index,)) for index in list(heads)[:MOST_HEADS])]
    if not heads:
        return []
    ((index, (logits, scores)),) = heads.items()
    if _same_but_for_scale(logits, scores):
        return []
    if _agreement(logits, scores) < 1:
        return [Surrogate((index,))]
    diagnostics.logits = Surrogate((index,), own.logarithm and are_probabilities(logits))
    diagnostics.findings.add(Finding.PROBABILITIES)
    keeps_order = (scores.gather(1, logits.argsort(1)).diff().nan_to_num(0) >= 0).all()
    return [] if keeps_order else [own]


def _same_but_for_scale(logits: Tensor, scores: Tensor) -> bool:
    if torch.equal(logits, scores):
        return True
    one, other = ((values.double() - values.double().mean(1, keepdim=True)).flatten() for values in (logits, scores))
    return float(one @ other / (one.norm() * other.norm())) > 1 - 1e-6


def _check_outputs(diagnostics: Diagnostics, logits_of: Model, model: Model, x: Tensor, scores: Tensor) -> None:
    logits = scores if diagnostics.logits.keeps_scores else logits_of(x)
    if not USUAL_SPREAD[0] < float(spread(logits).median()) < USUAL_SPREAD[1]:
        diagnostics.findings.add(Finding.ODD_SCALE)

    def both(images: Tensor) -> Tensor:
        """Squashed scores can hide what happens before the head, and the head cannot show what happens after."""
        return torch.cat([logits_of(images), model(images)], 1) if diagnostics.logits.heads else logits_of(images)

    whole = torch.cat([logits, scores], 1) if diagnostics.logits.heads else logits
    # Several draws, since a model that picks one of two branches repeats itself half the time.
    first, *repeats = (both(x[:2]) for _ in range(NOISE_DRAWS))
    if not (agree(both(x), whole, 1e-4) and all(agree(repeat, first, 1e-4) for repeat in repeats)):
        diagnostics.findings.add(Finding.RANDOM)
        margins = torch.stack([margin(logits_of(x), logits.argmax(1)) for _ in range(NOISE_DRAWS)])
        diagnostics.noise = float(margins.var(0).nanmean().sqrt())
    elif len(x) > 1 and not agree(both(x[1::2]), whole[1::2], 2e-3):
        diagnostics.findings.add(Finding.BATCH_DEPENDENT)
        alone = Batcher(1).map(logits_of, x)
        diagnostics.batch_effect = float(
            (alone - logits).nan_to_num(0, 0, 0).square().mean().sqrt() / spread(logits).mean()
        )


def gradient_or_none(model: Model, x: Tensor, labels: Tensor) -> Tensor | None:
    """Of the margin. A random model makes the same draws in every call, so that two gradients compare."""

    def gradient(some: Tensor, their_labels: Tensor) -> Tensor:
        return make_grad_fn(model, lambda scores, rows: margin(scores, their_labels))(some, their_labels)[1]

    with seeded(0):
        return _or_none(lambda: Batcher(len(x)).map(gradient, x, labels))


def backward_error(model: Model, x: Tensor) -> str | None:
    """What goes wrong in a backward pass, and where. An operator that has no derivative is no fault."""
    try:
        _backward(model, x)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, NotImplementedError) or re.search("derivative .*not implemented", str(error)):
            return None
        # Anomaly mode names the line of the forward pass that the failing step belongs to.
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            suppress(Exception),
            torch.autograd.set_detect_anomaly(True, check_nan=False),
        ):
            _backward(model, x)
        inside_model = "".join(str(one.message) for one in caught).rpartition(workarounds.__file__)[2]
        places = re.findall(r'File "(.+)", line (\d+)', inside_model)
        line = first_line(error)
        return line if ", at line " in line else line + own_place((file, int(number)) for file, number in places)
    return None


def _backward(model: Model, x: Tensor) -> None:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        try:
            scores = model(x)
        except InputError:  # as NumPy makes it fail on an input that requires a gradient
            return
        if scores.requires_grad:
            torch.autograd.grad(scores.sum(), x, allow_unused=True)


def is_informative(gradient: Tensor | None) -> bool:
    return gradient is not None and float(gradient.nan_to_num(0, 0, 0).flatten(1).any(1).float().mean()) > 0.5


def _cosines(gradient: Tensor, other: Tensor) -> Tensor:
    one, two = (values.nan_to_num(0, 0, 0).double().flatten(1) for values in (gradient, other))
    return torch.cosine_similarity(one, two, eps=1e-200).masked_fill((one == two).all(1), 1)


def _likeness(gradient: Tensor, other: Tensor) -> float:
    return float(_cosines(gradient, other).mean())


def gives_another_gradient(surrogate: Model, model: Model, x: Tensor, labels: Tensor) -> bool:
    gradient, own = (gradient_or_none(one, x, labels) for one in (surrogate, model))
    return gradient is not None and own is not None and _likeness(gradient, own) < SAME_GRADIENT


def _is_shattered(model: Model, x: Tensor, labels: Tensor, distance: float) -> bool:
    one, other = (gradient_or_none(model, nearby(x, seed, distance), labels) for seed in range(2))
    if one is None or other is None:
        return False
    both_move = one.flatten(1).any(1) & other.flatten(1).any(1)
    return int(((_cosines(one, other) < SHATTERED_GRADIENT) & both_move).sum()) >= max(2, len(x) // 8)


def _replayed(trace: Trace) -> Model:
    def run(images: Tensor) -> Tensor:
        replay = Replay(trace, images)
        replay.run(trace.calls)
        return replay[trace.scores]

    return run


def _is_detached(model: Model, trace: Trace, x: Tensor, labels: Tensor) -> bool:
    """The replay has the true gradient: it knows nothing of detach, no_grad or a backward of the model's own."""
    claimed, true = (gradient_or_none(one, x, labels) for one in (model, _replayed(trace)))
    if claimed is None or true is None:
        return claimed is None
    sizes = true.flatten(1).norm(dim=1)  # a tiny gradient, as of a saturated softmax, is mostly rounding
    return bool(((_cosines(claimed, true) < SAME_GRADIENT) & (sizes > 1e-3 * sizes.max())).any())


def _check_gradients(
    diagnostics: Diagnostics,
    model: Model,
    x: Tensor,
    labels: Tensor,
    inner: list[Surrogate],
    last_head: list[Surrogate],
) -> None:
    findings, surrogate = diagnostics.findings, diagnostics.logits
    own = gradient_or_none(surrogate(model), x, labels)
    if own is None:
        findings.add(Finding.NO_GRADIENT)
        diagnostics.backward_error = backward_error(model, x[:TRACED_IMAGES])
    elif not own.isfinite().all():
        findings.add(Finding.BAD_GRADIENT)
    elif not is_informative(own):
        findings.add(Finding.ZERO_GRADIENT)
    _read_trace(diagnostics, model, x, labels, own)

    candidates = [surrogate, *inner]
    if findings & HIDES_GRADIENT:
        smoothed = partial(replace, bpda=True, detached=own is None)
        candidates += [
            *map(smoothed, candidates),
            *last_head,
            *map(smoothed, last_head),
            smoothed(surrogate, skips_preprocessing=True),
        ]
    kept: dict[Surrogate, Tensor] = {}
    for candidate in dict.fromkeys(candidates):
        gradient = own if candidate == surrogate else gradient_or_none(candidate(model), x, labels)
        if gradient is None or not is_informative(gradient):
            continue
        if all(_likeness(gradient, earlier) < SAME_GRADIENT for earlier in kept.values()):
            kept[candidate] = gradient
    diagnostics.surrogates = sorted(
        kept, key=lambda one: (one.skips_preprocessing, not one.bpda, one.heads != surrogate.heads)
    )
    if any(one.bpda for one in kept):
        findings.add(Finding.BPDA)
    if own is not None and not kept:
        diagnostics.surrogates.append(surrogate)  # a random start may yet find a slope


def _read_trace(diagnostics: Diagnostics, model: Model, x: Tensor, labels: Tensor, own: Tensor | None) -> None:
    findings, surrogate = diagnostics.findings, diagnostics.logits
    few, their_labels = nearby(x[:TRACED_IMAGES], distance=RIPPLE), labels[:TRACED_IMAGES]
    others = nearby(x[-TRACED_IMAGES:].flip(0, 3).contiguous())
    with seeded(0), torch.enable_grad():
        trace = _or_none(lambda: record(model, few.clone().requires_grad_(own is not None)))
    steps = _or_none(lambda: operators.non_differentiable_steps(trace)) if trace else None
    if trace is None or steps is None:
        findings.add(Finding.UNTRACED)
        return
    findings |= steps
    diagnostics.path, diagnostics.detaches = operators.path_of(trace), operators.has_detached_values(trace)
    # What went through NumPy or Python is a constant of the trace, which then fails on other images.
    with seeded(0):
        expected = model(others)
    with seeded(0):
        found = _or_none(lambda: _replayed(trace)(others))
    if found is None or not agree(found, expected, 1e-3):
        findings.add(Finding.UNTRACED)
    if findings & HIDES_GRADIENT or own is None:
        return
    if _is_detached(model, trace, few, their_labels):
        findings.add(Finding.DETACHED)
    elif operators.is_mostly_saturated(trace):
        # A gate, as in SiLU, may be flat and hide nothing.
        soft = softened(surrogate(model), 0.5, operators.SATURATED_BEYOND)
        seeing = gradient_or_none(soft, x[:TRACED_IMAGES], their_labels)
        if seeing is not None and _likeness(own[:TRACED_IMAGES], seeing) < UNSATURATED_GRADIENT:
            findings.add(Finding.SATURATED)
    distance = RIPPLE if any(call.from_input and call.name in ("sin", "cos") for call in trace.calls) else NEARBY
    if not findings & (MISLEADING | {Finding.RANDOM}) and _is_shattered(surrogate(model), x, labels, distance):
        findings.add(Finding.SHATTERED)

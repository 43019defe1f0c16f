"""Checks of a model's gradient: whether it is masked, and which surrogates give a better one."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robench.attacks.criterion import margin
from robench.attacks.descent import make_grad_fn
from robench.attacks.findings import HIDES_GRADIENT, MISLEADING, Finding
from robench.attacks.masking import operators
from robench.attacks.masking.diagnostics import Diagnostics, agree, or_none
from robench.attacks.masking.replay import Replay
from robench.attacks.masking.softening import softened
from robench.attacks.masking.surrogates import Surrogate
from robench.attacks.masking.trace import ScoreFn, Trace, record
from robench.errors import InputError, first_line, own_place
from robench.runtime import workarounds
from robench.runtime.batching import Batcher, is_out_of_memory
from robench.runtime.seeding import seeded

TRACED_IMAGES = 2
SAME_GRADIENT, UNSATURATED_GRADIENT, SHATTERED_GRADIENT = 0.999, 0.8, 0.3
"""Cosine similarities."""
NEARBY = 1e-5
"""Two points this close have much the same gradient in an ordinary network, even an untrained one."""
NEARBY_FOR_SINES = 3e-3


def check_gradients(
    diagnostics: Diagnostics, model: ScoreFn, x: Tensor, labels: Tensor, inner: list[Surrogate], heads: list[int]
) -> None:
    """Sets `diagnostics.surrogates`. It always tries `inner`, and the last of `heads` if the gradient is masked."""
    findings, surrogate = diagnostics.findings, diagnostics.logits
    own = gradient_or_none(surrogate(model), x, labels)
    if own is None:
        findings.add(Finding.NO_GRADIENT)
        diagnostics.backward_error = backward_error(model, x[:TRACED_IMAGES])
    elif not own.isfinite().all():
        findings.add(Finding.BAD_GRADIENT)
    elif not _is_informative(own):
        findings.add(Finding.ZERO_GRADIENT)
    _check_trace(diagnostics, model, x, labels, own)

    candidates = [surrogate, *inner]
    if findings & HIDES_GRADIENT:
        with_bpda = partial(replace, bpda=True, detached=own is None)
        last_head = [Surrogate((index,), keeps_prediction=surrogate.keeps_prediction) for index in heads[-1:]]
        candidates += [*map(with_bpda, candidates), *last_head, *map(with_bpda, last_head)]
        candidates.append(with_bpda(surrogate, skips_preprocessing=True))
    kept: dict[Surrogate, Tensor] = {}
    for candidate in dict.fromkeys(candidates):
        gradient = own if candidate == surrogate else gradient_or_none(candidate(model), x, labels)
        if gradient is None or not _is_informative(gradient):
            continue
        if all(_mean_cosine(gradient, earlier) < SAME_GRADIENT for earlier in kept.values()):
            kept[candidate] = gradient
    diagnostics.surrogates = sorted(
        kept, key=lambda one: (one.skips_preprocessing, not one.bpda, one.heads != surrogate.heads)
    )
    if any(one.bpda for one in kept):
        findings.add(Finding.BPDA)
    if own is not None and not kept:
        diagnostics.surrogates.append(surrogate)  # a random start may yet find a gradient


def _check_trace(diagnostics: Diagnostics, model: ScoreFn, x: Tensor, labels: Tensor, own: Tensor | None) -> None:
    findings, surrogate = diagnostics.findings, diagnostics.logits
    few, their_labels = _nearby(x[:TRACED_IMAGES], distance=NEARBY_FOR_SINES), labels[:TRACED_IMAGES]
    others = _nearby(x[-TRACED_IMAGES:].flip(0, 3).contiguous())
    with seeded(0), torch.enable_grad():
        trace = or_none(lambda: record(model, few.clone().requires_grad_(own is not None)))
    steps = or_none(lambda: operators.non_differentiable_steps(trace)) if trace else None
    if trace is None or steps is None:
        findings.add(Finding.UNTRACED)
        return
    findings |= steps
    diagnostics.path, diagnostics.detaches = operators.path_of(trace), operators.has_detached_values(trace)
    # What went through NumPy or Python is a constant of the trace, which then fails on other images.
    with seeded(0):
        expected = model(others)
    with seeded(0):
        found = or_none(lambda: _replayed(trace, others))
    if found is None or not agree(found, expected, 1e-3):
        findings.add(Finding.UNTRACED)
    if findings & HIDES_GRADIENT or own is None:
        return
    if _is_detached(model, trace, few, their_labels):
        findings.add(Finding.DETACHED)
    elif operators.is_mostly_saturated(trace):
        # A gate, as in SiLU, may be flat and hide nothing.
        soft = softened(surrogate(model), 0.5, operators.SATURATED_BEYOND)
        unsaturated = gradient_or_none(soft, x[:TRACED_IMAGES], their_labels)
        if unsaturated is not None and _mean_cosine(own[:TRACED_IMAGES], unsaturated) < UNSATURATED_GRADIENT:
            findings.add(Finding.SATURATED)
    has_sines = any(call.from_input and call.name in ("sin", "cos") for call in trace.calls)
    distance = NEARBY_FOR_SINES if has_sines else NEARBY
    if not findings & (MISLEADING | {Finding.RANDOM}) and _is_shattered(surrogate(model), x, labels, distance):
        findings.add(Finding.SHATTERED)


@torch.no_grad()
def examine_again(model: ScoreFn, x: Tensor, diagnostics: Diagnostics) -> set[Finding]:
    """Branches and detached values that show only on these images."""
    with seeded(0), torch.enable_grad():
        trace = or_none(lambda: record(model, x.clone().requires_grad_()))
    if trace is None:
        return set()
    if operators.path_of(trace) != diagnostics.path:
        return {Finding.BRANCHES}
    labels = trace.scores.tensor.argmax(1)
    return {Finding.DETACHED} if diagnostics.detaches and _is_detached(model, trace, x, labels) else set()


def gradient_or_none(model: ScoreFn, x: Tensor, labels: Tensor) -> Tensor | None:
    """The margin's gradient. A random model gets the same seed in every call, so that two gradients compare."""
    grad_fn = make_grad_fn(model, margin)
    with seeded(0):
        return or_none(lambda: Batcher(len(x)).map(lambda *batch: grad_fn(*batch)[1], x, labels))


def backward_error(model: ScoreFn, x: Tensor) -> str | None:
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


def _backward(model: ScoreFn, x: Tensor) -> None:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        try:
            scores = model(x)
        except InputError:  # as NumPy makes it fail on an input that requires a gradient
            return
        if scores.requires_grad:
            torch.autograd.grad(scores.sum(), x, allow_unused=True)


def _is_informative(gradient: Tensor) -> bool:
    return float(gradient.nan_to_num(0, 0, 0).flatten(1).any(1).float().mean()) > 0.5


def _cosines(gradient: Tensor, other: Tensor) -> Tensor:
    """On the CPU, since MPS has no float64."""
    one, two = (values.nan_to_num(0, 0, 0).cpu().double().flatten(1) for values in (gradient, other))
    return torch.cosine_similarity(one, two, eps=1e-200).masked_fill((one == two).all(1), 1)


def _mean_cosine(gradient: Tensor, other: Tensor) -> float:
    return float(_cosines(gradient, other).mean())


def gives_another_gradient(surrogate: ScoreFn, model: ScoreFn, x: Tensor, labels: Tensor) -> bool:
    gradient, own = (gradient_or_none(one, x, labels) for one in (surrogate, model))
    return gradient is not None and own is not None and _mean_cosine(gradient, own) < SAME_GRADIENT


def _is_shattered(model: ScoreFn, x: Tensor, labels: Tensor, distance: float) -> bool:
    one, other = (gradient_or_none(model, _nearby(x, seed, distance), labels) for seed in range(2))
    if one is None or other is None:
        return False
    both_move = one.flatten(1).any(1) & other.flatten(1).any(1)
    return int(((_cosines(one, other) < SHATTERED_GRADIENT) & both_move.cpu()).sum()) >= max(2, len(x) // 8)


def _replayed(trace: Trace, x: Tensor) -> Tensor:
    replay = Replay(trace, x)
    replay.run(trace.calls)
    return replay[trace.scores]


def _is_detached(model: ScoreFn, trace: Trace, x: Tensor, labels: Tensor) -> bool:
    """The replay has the true gradient: it knows nothing of detach, no_grad or a backward of the model's own."""
    claimed, true = (gradient_or_none(one, x, labels) for one in (model, partial(_replayed, trace)))
    if claimed is None or true is None:
        return claimed is None
    sizes = true.flatten(1).norm(dim=1)  # a tiny gradient, as of a saturated softmax, is mostly rounding
    return bool(((_cosines(claimed, true) < SAME_GRADIENT) & (sizes > 1e-3 * sizes.max()).cpu()).any())


def _nearby(x: Tensor, seed: int = 0, distance: float = NEARBY) -> Tensor:
    """Off the 8-bit grid and with no ties, as attacked images are."""
    return x.lerp(torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)).to(x), distance)

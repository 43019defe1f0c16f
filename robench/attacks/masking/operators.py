"""Reading a trace for whatever hides part of the gradient between the input and the scores."""

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.masking.replay import THRESHOLDS, Replay, is_quantised, rounds
from robench.attacks.masking.trace import Call, Ref, Trace

SATURATED_BEYOND = {"tanh": (0.0, 0.964), "sigmoid": (0.5, 0.482)}
"""A unit's middle value, and how far from it the slope has fallen to 7% of its peak."""
SATURATED_SHARE = 0.6

Path = frozenset[tuple[str, bool | None]]


@torch.no_grad()
def non_differentiable_steps(trace: Trace) -> set[Finding]:
    """Only what the input reaches, and what reaches the scores, can count."""
    calls = trace.leading_to([trace.scores])
    findings = set()
    for call in (call for call in calls if call.from_input):
        if call.is_backward:
            findings.add(Finding.INNER_GRADIENT)
        elif is_quantised(call):
            findings.add(Finding.QUANTISED)
        elif not any(ref.from_input and ref.tensor.is_floating_point() for ref in call.inputs):
            continue  # it only carries on from an earlier step
        elif rounds(call):
            findings.add(Finding.ROUNDING)
        elif call.name in THRESHOLDS:
            if Finding.THRESHOLD not in findings and _jumps(trace, calls, call):
                findings.add(Finding.THRESHOLD)
        elif _selects(calls, call):
            findings.add(Finding.ARGMAX)
    return findings


def _jumps(trace: Trace, calls: list[Call], threshold: Call) -> bool:
    """Whether the scores depend on the outcome with every value exactly on the threshold. A ReLU mask's do not."""
    moving = next(ref for ref in threshold.inputs if ref.from_input)
    if moving.tensor.shape != threshold.outputs[0].tensor.shape or 0 in moving.tensor.stride():
        return True  # one value meets several thresholds, as in a thermometer code, and cannot be on them all
    edge = next((one for one in threshold.args[:2] if one is not moving), 0)
    end = calls.index(threshold) + 1
    made = [index for index, call in enumerate(calls[: end - 1]) if moving.key in (ref.key for ref in call.outputs)]
    start = made[-1] + 1 if made else 0

    def scores(outcome: int) -> Tensor:
        replay = Replay(trace, trace.x.tensor.detach().clone())
        replay.run(calls[:start])
        replay[moving].copy_(torch.as_tensor(replay[edge] if isinstance(edge, Ref) else edge))
        replay.run(calls[start:end])
        replay[threshold.outputs[0]].fill_(outcome)
        replay.run(calls[end:])
        return replay[trace.scores]

    with torch.random.fork_rng([]):
        below = scores(0)
    return not torch.allclose(below, scores(1), 1e-4, 0, equal_nan=True)


def _selects(calls: list[Call], call: Call) -> bool:
    """Whether it yields indices that do more than pick their own values out again, as a maximum does."""
    if call.name in ("eq", "ne"):  # with a maximum, it is argmax by hand
        return len({ref.key for ref in call.inputs if ref.from_input}) == 2
    indices = {ref.storage for ref in call.outputs if ref.from_input and ref.tensor.dtype is torch.int64}
    if not indices or not call.inputs[0].tensor.is_floating_point() or call.op.is_view:
        return False
    readers = (one for one in calls if not one.op.is_view and any(ref.storage in indices for ref in one.inputs))
    storage = call.inputs[0].storage
    return any(one.name not in ("gather", "index") or one.inputs[0].storage != storage for one in readers)


def path_of(trace: Trace) -> Path | None:
    """The operators that ran and the branches taken, if Python reads any value that depends on the input."""
    calls = [call for call in trace.calls if any(ref.from_input for ref in call.inputs)]
    if all(call.outputs for call in calls):
        return None
    return frozenset(
        (before.name if call.answer is not None else call.name, call.answer)
        for before, call in zip(calls[:1] + calls, calls, strict=False)
    )


def has_detached_values(trace: Trace) -> bool:
    """Such values may hide no gradient on the traced images, and yet hide one on others."""
    inputs = (ref for call in trace.leading_to([trace.scores]) for ref in call.inputs if ref.from_input)
    return any(ref.tensor.is_floating_point() and not ref.tensor.requires_grad for ref in inputs)


def is_mostly_saturated(trace: Trace) -> bool:
    """Whether most of the tanh and sigmoid units that lead to the scores are flat."""
    flat = total = 0
    for call in trace.leading_to([trace.scores]):
        if call.from_input and call.name in SATURATED_BEYOND and not call.outputs[0].tensor.is_quantized:
            middle, edge = SATURATED_BEYOND[call.name]
            flat += int(((call.outputs[0].tensor - middle).abs() > edge).sum())
            total += call.outputs[0].tensor.numel()
    return flat > SATURATED_SHARE * total

"""A record of one forward pass, operator by operator.

Taken below autograd, it sees inside TorchScript, `no_grad`, custom functions and a model's own backward passes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker

ScoreFn = Callable[[Tensor], Tensor]
Wrapper = Callable[[ScoreFn], ScoreFn]

LINEAR = frozenset({"addmm", "mm", "convolution", "linear", "linear_dynamic"})
_AFFINE = frozenset({"add", "sub", "mul", "div"})


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first use imports the compiler, which takes a second."""
        return False


def name_of(op: Any) -> str:
    """The same for every overload, in place or not."""
    return op.overloadpacket.__name__.strip("_")


class Ref:
    """A tensor as a call saw it. `detach()` and `.data` give another object with the same key."""

    __slots__ = ("from_input", "key", "storage", "tensor")

    def __init__(self, tensor: Tensor, from_input: set[int]) -> None:
        self.tensor = tensor
        if tensor.layout is torch.strided:
            self.storage = tensor.untyped_storage().data_ptr()
            self.key: object = self.storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        else:
            self.key = self.storage = id(tensor)
        self.from_input = self.storage in from_input


@dataclass(eq=False)
class Call:
    op: Any
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    """In both, each tensor is replaced by a Ref."""
    inputs: list[Ref]
    outputs: list[Ref]
    is_backward: bool
    """It belongs to a gradient that the model takes inside its forward pass."""
    answer: bool | None
    """Its result, if that was a Python bool, on which the model may branch."""

    @property
    def from_input(self) -> bool:
        return any(ref.from_input for ref in self.outputs)

    @property
    def in_place(self) -> bool:
        return self.op._schema.is_mutable


@dataclass
class Trace:
    """It holds every tensor, so that no address is used twice."""

    x: Ref
    scores: Ref
    calls: list[Call]

    def leading_to(self, wanted: Iterable[Ref], last: Call | None = None) -> list[Call]:
        """The calls, up to `last`, that `wanted` depend on."""
        needed, found = {ref.storage for ref in wanted}, []
        for call in reversed(self.calls[: self.calls.index(last) + 1] if last else self.calls):
            if any(ref.storage in needed for ref in call.outputs):
                needed.update(ref.storage for ref in call.inputs)
                found.append(call)
        return found[::-1]

    def heads(self) -> list[Call]:
        """The calls that may give a classifier's logits: its last linear layer, or the pooling that replaces one."""
        count, classes = self.scores.tensor.shape
        heads: list[Call] = []
        after_a_head: set[int] = set()
        for call in self.calls:
            if not call.from_input or call.op.is_view:
                continue
            out, moving = call.outputs[0], [ref for ref in call.inputs if ref.from_input]
            width = out.tensor.numel() // count if out.tensor.shape[:1] == (count,) else 0
            is_later = any(ref.storage in after_a_head for ref in moving)
            if not out.tensor.is_floating_point():
                pass
            elif heads and _only_shifts_or_scales(call, heads[-1].outputs[0], classes):
                heads[-1], is_later = call, True
            elif (width == classes and not is_later) or (call.name in LINEAR and classes in (width, 2 * (width == 1))):
                heads.append(call)
                is_later = True
            if is_later:
                after_a_head.update(ref.storage for ref in call.outputs)
        return heads

    def is_overwritten(self, call: Call) -> bool:
        storage, later = call.outputs[0].storage, self.calls[self.calls.index(call) + 1 :]
        return any(one.in_place and ref.storage == storage for one in later for ref in one.outputs)


def _only_shifts_or_scales(call: Call, logits: Ref, classes: int) -> bool:
    """As a bias or a temperature does."""
    first, *rest = call.inputs
    constant = all(not ref.from_input and ref.tensor.numel() <= classes for ref in rest)
    return call.name in _AFFINE and first.key == logits.key and constant and "rounding_mode" not in call.kwargs


def record(model: ScoreFn, x: Tensor) -> Trace:
    with _Recorder(x) as recorder:
        scores = model(x)
    return Trace(Ref(x, recorder.from_input), Ref(scores, recorder.from_input), recorder.calls)


def each(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """An operator's argument, with `function` applied to every `kind` in it."""
    if isinstance(value, kind):
        return function(value)
    return [each(kind, function, item) for item in value] if isinstance(value, list | tuple) else value


def tensors_in(result: Any) -> list[Tensor]:
    return [one for one in (result if isinstance(result, list | tuple) else [result]) if isinstance(one, Tensor)]


class _Recorder(OperatorMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._passes = ModuleTracker()
        self.from_input = {Ref(x, set()).storage}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == "detach":
            return func(*args)
        inputs: list[Ref] = []

        def note(tensor: Tensor) -> Ref:
            inputs.append(Ref(tensor, self.from_input))
            return inputs[-1]

        # A tensor made from NumPy or Python may be changed in place later, and no call could make it again.
        op, given = (torch.ops.aten.clone.default, [args[0].clone()]) if name == "lift_fresh" else (func, args)
        noted = each(Tensor, note, given), {key: each(Tensor, note, value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        # Pixels are never NaN, so a test for that is as constant as a shape.
        is_constant = name.endswith("_like") or name.startswith("new_") or name == "isnan"
        if any(ref.from_input for ref in inputs) and not is_constant:
            # Max-pooling's indices only say where its values came from.
            values = outputs[:1] if "max_pool" in name else outputs
            self.from_input.update(Ref(one, set()).storage for one in values if one.numel())
        refs = [Ref(one, self.from_input) for one in outputs]
        answer = result if isinstance(result, bool) else None
        self.calls.append(Call(op, name, *noted, inputs, refs, self._passes.is_bw, answer))
        return result

"""Running a trace again under autograd. That undoes every `detach`, and leaves room for BPDA wherever it is needed.

BPDA (Athalye et al., 2018) keeps an operator's values and replaces its gradient by that of something smoother.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.masking.trace import LINEAR, Call, Ref, Trace, each, tensors_in

ROUNDING = frozenset({"round", "floor", "ceil", "trunc", "frac", "floor_divide", "remainder", "fmod", "bucketize"})
THRESHOLDS = frozenset({"gt", "ge", "lt", "le", "sign", "sgn", "heaviside", "signbit"})
WIDTHS = (1 / 16, 1 / 4, 1, 4)
"""Widths of the finite differences at a step, as shares of its input's size. Their mean is steepest at the step."""

_MOVING = frozenset({"cat", "stack", "clone", "unsafe_view", "flip", "roll", "repeat"})


def rounds(call: Call) -> bool:
    if call.name in ("to_copy", "copy"):
        return call.inputs[-1].tensor.is_floating_point() and not call.outputs[0].tensor.is_floating_point()
    return call.name in ROUNDING or "fake_quant" in call.name or call.kwargs.get("rounding_mode") is not None


def is_quantised(call: Call) -> bool:
    return call.op.namespace == "quantized" or any(ref.tensor.is_quantized for ref in (*call.inputs, *call.outputs))


class Replay:
    """With `skips_preprocessing`, all that precedes the first layer gets the gradient of the identity."""

    def __init__(self, trace: Trace, x: Tensor, *, bpda: bool = False, skips_preprocessing: bool = False) -> None:
        self.x, self.bpda, self.skips_preprocessing = x, bpda, skips_preprocessing
        self._values = {trace.x.key: x.detach() if skips_preprocessing else x}
        self._floats: dict[object, Tensor] = {}
        """Integers, masks and quantised tensors cannot carry a gradient, so a float copy carries it for them."""

    def __getitem__(self, ref: Ref) -> Tensor:
        return self._values.get(ref.key, ref.tensor)

    def run(self, calls: Iterable[Call]) -> None:
        # Where it took no gradient, the model was free to overwrite what one needs.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            for call in calls:
                self._run(call)

    def _run(self, call: Call) -> None:
        args = each(Ref, self.__getitem__, call.args)
        kwargs = {key: each(Ref, self.__getitem__, value) for key, value in call.kwargs.items()}
        if call.in_place and call.inputs[0].key not in self._values:  # the model's own state
            args[0] = each(Tensor, torch.clone, args[0])
        if self.skips_preprocessing and call.name in LINEAR:
            place = int(call.name == "addmm")
            args[place] = _straight_through(args[place], self.x)
        wanted = self.bpda and call.from_input and torch.is_grad_enabled()
        smooth = self._smooth(call, args, kwargs) if wanted else None
        if call.from_input and (_is_step(call) or is_quantised(call) or call.is_backward):
            result = _without_gradient(call, args, kwargs)
            if call.in_place:
                result = args[0].copy_(result)
        else:
            result = call.op(*args, **kwargs)
        outputs = tensors_in(result)
        self._values.update((ref.key, value) for ref, value in zip(call.outputs, outputs, strict=False))
        if smooth is None or not smooth.requires_grad:
            return
        if outputs[0].is_floating_point():
            outputs[0].add_(smooth - smooth.detach())
        else:
            self._floats[call.outputs[0].key] = _as_float(outputs[0]) + (smooth - smooth.detach())

    def _float(self, ref: Ref) -> Tensor:
        return self._floats[ref.key] if ref.key in self._floats else _as_float(self[ref])

    def _smooth(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """A term whose gradient replaces the part that the call does not pass on."""
        if call.is_backward:
            return None
        if is_quantised(call):
            return _unquantised(call, each(Ref, self._float, call.args))
        shape, gives_floats = call.outputs[0].tensor.shape, call.outputs[0].tensor.is_floating_point()
        if not gives_floats and (call.op.is_view or call.name in _MOVING):
            moved = call.op(*each(Ref, lambda ref: self._float(ref).contiguous(), call.args), **kwargs)
            return moved if isinstance(moved, Tensor) else None
        terms = []
        for place, given in enumerate(call.args):
            ref = given[0] if call.name == "index" and place == 1 and len(given) == 1 else given  # a look-up table
            if not isinstance(ref, Ref) or not ref.from_input or not _broadcasts(ref.tensor.shape, shape):
                continue
            is_blocked = _is_step(call) or not (gives_floats and ref.tensor.is_floating_point())
            if is_blocked and (carrier := self._float(ref)).requires_grad:
                terms.append(carrier * _slope(call, args, kwargs, place, self[ref].detach()))
        return sum(terms[1:], terms[0]) if terms else None


def _is_step(call: Call) -> bool:
    return call.name in THRESHOLDS or rounds(call)


def _as_float(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.is_floating_point() else tensor.float()


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) == len(to) and all(side in (1, other) for side, other in zip(shape, to, strict=True))


def _without_gradient(call: Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Leaves `args` as they are."""
    first, *rest = each(Tensor, Tensor.detach, args)
    return call.op(first.clone() if call.in_place else first, *rest, **kwargs)


def _slope(call: Call, args: list[Any], kwargs: dict[str, Any], place: int, value: Tensor) -> Tensor:
    """An elementwise call's derivative in one argument, by finite differences, so no operator needs its own rule."""

    def at(moved: Tensor) -> Tensor:
        changed = [*args[:place], each(Tensor, lambda _: moved, args[place]), *args[place + 1 :]]
        return tensors_in(_without_gradient(call, changed, kwargs))[0].float()

    if not value.is_floating_point():
        low, high = (0, 1) if value.dtype is torch.bool else (int(value.min()), int(value.max()))
        return ((at(torch.full_like(value, high)) - at(torch.full_like(value, low))) / (high - low)).nan_to_num(0, 0, 0)
    size = value.square().mean(tuple(range(1, value.ndim)), keepdim=True).sqrt() if value.ndim > 1 else value.abs()
    slopes = []
    for width in WIDTHS:
        high_point, low_point = value + width * size, value - width * size
        if call.name in ("to_copy", "copy") and call.outputs[0].tensor.dtype is not torch.bool:
            # A cast wraps round beyond its type's range.
            limits = torch.iinfo(call.outputs[0].tensor.dtype)
            high_point, low_point = high_point.clamp_max(limits.max), low_point.clamp_min(limits.min)
        slopes.append(((at(high_point) - at(low_point)) / (high_point - low_point)).nan_to_num(0, 0, 0))
    return torch.stack(slopes).mean(0)


def _unquantised(call: Call, args: list[Any]) -> Tensor | None:
    """What the call would give in floats, for the layers that quantisation is usually applied to."""
    kind, *variant = call.name.split("_")
    if call.op.namespace != "quantized":
        if kind in ("quantize", "dequantize"):
            return args[0]
        op = torch.max_pool2d if call.name == "quantized_max_pool2d" else call.op
        return None if kind == "quantized" and op is call.op else op(args[0].contiguous().clone(), *args[1:])
    if kind in ("linear", "conv2d"):
        packed = args[1]
        weight, bias = packed.unpack()
        if kind == "linear":
            result = functional.linear(args[0], _as_float(weight), bias)
        else:
            geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
            result = functional.conv2d(args[0], _as_float(weight), bias, *geometry)
    elif kind in ("add", "mul", "cat"):
        result = getattr(torch, kind)(*args[:2])
    else:
        return args[0] if args[0].shape == call.outputs[0].tensor.shape else None
    return result.relu() if "relu" in variant else result


def _straight_through(image: Tensor, x: Tensor) -> Tensor:
    """`image`, with the gradient of `x`."""
    zero = x - x.detach()
    if image.requires_grad or image.is_quantized or len(image) != len(x):
        return image
    if image.numel() == x.numel():
        return image + zero.reshape(image.shape).to(image.dtype)
    if image.ndim == 4 and image.shape[1] == x.shape[1]:
        return image + functional.interpolate(zero, image.shape[2:], mode="bilinear").to(image.dtype)
    return image

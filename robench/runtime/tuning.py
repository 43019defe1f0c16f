"""Faster copies of a frozen model. They may differ from it, so callers compare before they rely on one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn.attention import SDPBackend, sdpa_kernel

from robench.runtime.working_copy import duplicate

MAX_PIXELS_FOR_PLAIN_ATTENTION = 384**2
"""Its memory grows with the square of the pixels, and the fused kernel's does not."""
MAX_CELLS = 4
"""The size of a feature map up to which most of a kernel would meet only padding."""

_WEIGHTED = (nn.Conv2d, nn.Linear)


def streamlined(model: nn.Module, device: torch.device) -> nn.Module:
    """A channels-last copy, with batch norm folded into the layer before it wherever the code can be traced."""
    twin = _folded(duplicate(model)).to(memory_format=torch.channels_last)
    for layer in twin.modules() if device.type == "cpu" else ():
        if type(layer) is nn.Conv2d and layer.groups == 1 and layer.in_channels > 4 and max(layer.kernel_size) > 1:
            layer.__class__ = InnerLayer
    return twin


def _folded(module: nn.Module) -> nn.Module:
    if not any(isinstance(inner, nn.BatchNorm2d) for child in module.children() for inner in child.modules()):
        return module
    try:
        traced: Any = fuse(module, inplace=True)
    except Exception:
        # Tracing fails on control flow that reads the input. The parts may still trace.
        for name, child in module.named_children():
            setattr(module, name, _folded(child))
        return module
    for node in traced.graph.nodes:
        if (node.op, node.target) == ("call_method", "view"):  # which refuses to flatten channels-last maps
            node.target = "reshape"
    traced.recompile()
    return traced


class HalfPrecision(nn.Module):
    """A copy that runs in 16 bits but for its last layer, since 16-bit logits would round small gains away."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = duplicate(model), dtype
        layers = {name: layer for name, layer in self.model.named_modules() if isinstance(layer, _WEIGHTED)}
        *body, last = layers
        for name in [body[0], last] if body and _is_pooled_stem(layers[body[0]], self.model) else [last]:
            self.model.set_submodule(name, _InFloat32(layers.pop(name)))
        for layer in layers.values():
            layer.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        is_plain = x.is_cuda or (x.is_cpu and x[0, 0].numel() <= MAX_PIXELS_FOR_PLAIN_ATTENTION)
        with torch.autocast(x.device.type, self.dtype), _plain_attention() if is_plain else nullcontext():
            return self.model(x)


def _is_pooled_stem(first: nn.Module, model: nn.Module) -> bool:
    """Such a layer stays in float32 too. Rounded, its neighbouring values tie, and the pool passes on the wrong one."""
    is_strided = isinstance(first, nn.Conv2d) and first.stride[0] > 1
    return is_strided and any(isinstance(module, nn.MaxPool2d) for module in model.modules())


@contextmanager
def _plain_attention() -> Iterator[None]:
    """In 16 bits on a CPU, two matrix products give a gradient three times as fast as the fused kernel does."""
    switches = torch.backends.cuda  # which, despite the name, hold for a CPU too
    before = switches.fp16_bf16_reduction_math_sdp_allowed()
    switches.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        switches.allow_fp16_bf16_reduction_math_sdp(before)


class _InFloat32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float())


class InnerLayer(nn.Conv2d):
    """On a tiny map, as deep in an ImageNet network that is given 32 pixels, one matrix product is faster."""

    _dense: tuple[object, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[2] * x.shape[3] > MAX_CELLS:
            return super().forward(x)
        responses = self._responses(*x.shape[2:])
        cells = (x.permute(0, 2, 3, 1).flatten(1) @ responses.flatten(1)).unflatten(1, responses.shape[1:])
        return (cells if self.bias is None else cells.add_(self.bias)).permute(0, 3, 1, 2)

    def _responses(self, height: int, width: int) -> Tensor:
        """The output for each value of the input alone, channels last."""
        key = height, width, self.weight.dtype
        if not self._dense or self._dense[0] != key:
            cells, taps = (torch.eye(size[0] * size[1]).view(-1, 1, *size) for size in (key[:2], self.kernel_size))
            meets = self._conv_forward(cells, taps, None).to(self.weight)
            outputs = torch.einsum("ithw,oct->ichwo", meets, self.weight.detach().flatten(2))
            self._dense = key, outputs.flatten(0, 1).contiguous()
        return self._dense[1]

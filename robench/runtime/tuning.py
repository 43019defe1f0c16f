"""Faster stand-ins for a frozen model. They may differ from it, so callers compare before they rely on one."""

import ctypes
import platform
from functools import cache

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from robench.runtime.working_copy import duplicate

_WEIGHTED = (nn.Conv2d, nn.Linear)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def streamlined(model: nn.Module) -> nn.Module:
    """A channels-last copy, with batch norm folded into the layer before it wherever the code can be traced."""
    return _folded(duplicate(model)).to(memory_format=torch.channels_last)


def _folded(module: nn.Module) -> nn.Module:
    if not any(isinstance(inner, nn.BatchNorm2d) for child in module.children() for inner in child.modules()):
        return module
    try:
        return fuse(module, inplace=True)
    except Exception:
        # Tracing fails on control flow that reads the input. The parts may still trace.
        for name, child in module.named_children():
            setattr(module, name, _folded(child))
        return module


class HalfPrecision(nn.Module):
    """A copy that runs in 16 bits but for its last layer, since 16-bit logits would round small gains away."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = duplicate(model), dtype
        layers = {name: layer for name, layer in self.model.named_modules() if isinstance(layer, _WEIGHTED)}
        last, head = layers.popitem()
        self.model.set_submodule(last, _InFloat32(head))
        for layer in layers.values():
            layer.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.dtype):
            return self.model(x)


class _InFloat32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float())


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stops glibc from handing each activation back to the kernel, which can double the time of a pass."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """Hands it back after all, or the holes that each chunk leaves would add up."""
    if libc := _glibc():
        libc.malloc_trim(0)

"""Which processor runs the model, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from robench.errors import InputError, unknown_name


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default the best one present."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name in (None, "auto"):
        name = next(kind for kind, count in present.items() if count)
    kind, _, index = str(name).lower().partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise unknown_name("device", str(name), ["auto", *present])
    if int(index or 0) >= present[kind]:
        raise InputError(f"device {name} is not present on this machine: try --device cpu")
    if kind == "cpu":
        return torch.device("cpu")
    return torch.device(kind, int(index or (torch.cuda.current_device() if kind == "cuda" else 0)))


def half_precision(device: torch.device) -> torch.dtype | None:
    """bfloat16 where the processor has it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else None


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turns off TF32 and any autocast of the caller's."""
    switches: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def torch_defaults(device: torch.device) -> Iterator[None]:
    """Sets aside whatever modes the caller has torch in."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)

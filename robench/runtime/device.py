"""Which processor runs the model, and in what precision."""

import warnings
from functools import cache

import torch

from robench import progress
from robench.errors import InputError, first_line, unknown_name
from robench.runtime.cpu_fallback import add_cpu_fallback


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default the best one that works."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name in (None, "auto"):
        if present["cuda"] and _falls_back():
            present["cuda"] = 0
        name = next(kind for kind, count in present.items() if count)
    kind, _, index = str(name).lower().partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise unknown_name("device", str(name), ["auto", *present])
    if int(index or 0) >= present[kind]:
        raise InputError(f"device {name} is not present on this machine: try --device cpu")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "mps":
        add_cpu_fallback()
    if kind == "cuda" and (fault := _cuda_fault()):
        raise InputError(f"device {name} cannot be used ({fault}): try --device cpu")
    return torch.device(kind, int(index or (torch.cuda.current_device() if kind == "cuda" else 0)))


@cache
def _falls_back() -> bool:
    if fault := _cuda_fault():
        progress.say(f"Using the CPU, since the GPU cannot be used ({fault}).")
    return bool(fault)


@cache
def _cuda_fault() -> str | None:
    """Such as a driver or a card that is too old for this torch. It starts CUDA, so that `seeded` seeds it too."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
            has_kernels = torch.cuda.get_device_capability() >= min(map(_capability, torch.cuda.get_arch_list()))
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return None if has_kernels else f"this build of torch has no kernels for the {torch.cuda.get_device_name()}"


def _capability(architecture: str) -> tuple[int, int]:
    """(8, 6) from sm_86 or compute_86. Other vendors' names set no limit."""
    number = architecture.partition("_")[2].rstrip("af")
    return divmod(int(number), 10) if number.isdecimal() else (0, 0)


def half_precision(device: torch.device) -> torch.dtype | None:
    """bfloat16 where the processor has it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else None

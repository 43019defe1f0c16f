"""torch's global settings that change what is computed. robench pins them while it works, and puts them back."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import backends
from torch.backends import cuda, cudnn, mkldnn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turns off TF32 and any autocast, whether they are the caller's or were set by a model's own code."""
    parents: list[Any] = [backends, cudnn]
    switches: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        # First, or a switch that only inherits its value would keep it for good.
        for parent in parents:
            _pin(stack, parent, "fp32_precision", "none")
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # The older switches must agree with the newer ones, or a model that reads them, as cudnn.flags does, fails.
        stack.callback(setattr, cudnn, "allow_tf32", _read(lambda: cudnn.allow_tf32, True))
        stack.callback(torch.set_float32_matmul_precision, _read(torch.get_float32_matmul_precision, "highest"))
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def reproducible(device: torch.device) -> Iterator[None]:
    """`true_float32`, with kernels that give the same result every time, and none of the caller's modes."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(true_float32(device))
        if device.type == "cuda":
            stack.enter_context(_deterministic_kernels())
        yield


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    # The public function imports the compiler, which takes seconds.
    set_mode = torch._C._set_deterministic_algorithms
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with ExitStack() as stack:
        stack.callback(set_mode, before[0], warn_only=before[1])
        set_mode(True, warn_only=True)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*deterministic")
        _pin(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
        _pin(stack, cudnn, "benchmark", False)
        _pin(stack, cudnn, "deterministic", True)
        _pin(stack, cuda.matmul, "allow_bf16_reduced_precision_reduction", True)
        # The fused kernels add up a gradient in whatever order their threads finish.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def _pin(stack: ExitStack, owner: Any, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _read(switch: Callable[[], Any], default: object) -> Any:
    """An older switch refuses to be read if only the newer ones were set. It then has its default."""
    try:
        return switch()
    except RuntimeError:
        return default

"""Tensors that a model holds or makes on the CPU, where `.to()` cannot reach them."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, overrides
from torch.utils._pytree import tree_leaves, tree_map_only

from robench.errors import InputError, first_line

MIXED_DEVICES = re.compile(
    r"same device|two devices|weight type \((torch\.FloatTensor|CPU)|is on (cpu|CPU)|allocated on MPS device"
)
IN_PLACE = re.compile(r"[^_]_$|^__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__$")


def mixes_devices(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(MIXED_DEVICES.search(str(error)))


def cannot_move(error: BaseException, device: torch.device) -> InputError:
    return InputError(
        f"the model has a tensor on the CPU that robench cannot move to {device} ({first_line(error)}): "
        "register it with register_buffer, or create it with device=x.device, or use --device cpu"
    )


@contextmanager
def moving_cpu_tensors() -> Iterator[None]:
    """A call that fails on a CPU tensor is repeated with a copy on the device, unless it would write to the copy."""
    # Beneath any other mode, so that the checksum records the model's own calls, as it does on the CPU.
    with ExitStack() as stack:
        others = [
            stack.enter_context(overrides._pop_mode_temporarily()) for _ in range(torch._C._len_torch_function_stack())
        ]
        for mode in (_Moving(), *reversed(others)):
            stack.enter_context(mode)
        yield


class _Moving(overrides.TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            devices = [one.device for one in _tensors((args, kwargs)) if not one.is_cpu]
            written = args[:1] if IN_PLACE.search(getattr(func, "__name__", "")) else kwargs.get("out")
            if not (mixes_devices(error) and devices) or any(one.is_cpu for one in _tensors(written)):
                raise
        args, kwargs = tree_map_only(Tensor, lambda one: one.to(devices[0]), (args, kwargs))
        return func(*args, **kwargs)


def _tensors(values: object) -> list[Tensor]:
    return [one for one in tree_leaves(values) if isinstance(one, Tensor)]

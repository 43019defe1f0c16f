"""A digest of how a model is written: its tensors, its settings and the user's own code.

Results of format 1 know their model by it alone, so what goes into it must never change. That includes the class and
attribute names of `Classifier` and of the built-in architectures: `tests/stored` fails if one of those is renamed.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.own_code import is_installed
from robench.runtime.workarounds import Workarounds

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, torch.dtype)


def source_checksum(model: object, prefix: str = "()") -> str:
    """The same on any device and in either mode. `prefix` is hashed first."""
    digest = hashlib.sha256(prefix.encode())
    for piece in _pieces(model, {}):
        digest.update(piece.encode() if isinstance(piece, str) else piece)
    return digest.hexdigest()


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield f"{value!r},"
        return
    yield getattr(value, "__qualname__", "") if isinstance(value, type) else type(value).__name__
    if isinstance(value, Tensor):
        yield from _tensor_pieces(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, tuple) or id(value) not in seen:
        seen[id(value)] = value  # held, so that no later object gets its id
        for part in _parts(value):
            yield from _pieces(part, seen)


def _tensor_pieces(tensor: Tensor) -> Iterator[Any]:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()).cpu()
    yield f"{tensor.dtype}{tuple(tensor.shape)}"
    yield tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


def _parts(value: Any) -> list[Any]:
    if isinstance(value, torch.jit.ScriptModule):
        # A frozen module keeps its weights among the constants of its code.
        code, constants = value.code_with_constants if hasattr(value, "code") else ("", None)
        return [
            code,
            constants and constants.const_mapping,
            *value.parameters(False),
            *value.buffers(False),
            *value.children(),
        ]
    if isinstance(value, nn.Module):
        # Hooks are filed under a counter that differs from one run to the next.
        settings = {
            key: list(item.values()) if "_hooks" in key and isinstance(item, dict) else item
            for key, item in vars(value).items()
        }
        settings.pop("training", None)
        if isinstance(settings.get("workarounds"), Workarounds):
            del settings["workarounds"]
        return [type(value), settings]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, type):
        return [item for kind in value.__mro__ for item in vars(kind).values() if _is_own_function(item)]
    if any(map(_is_own_function, vars(type(value)).values())):
        return [type(value), getattr(value, "__dict__", None)]
    return [getattr(value, "__name__", None)] if callable(value) else []


def _is_own_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename)


def _function_parts(function: FunctionType) -> list[Any]:
    if not _is_own_function(function):
        return [function.__qualname__]
    code = function.__code__
    used = [function.__globals__[name] for name in code.co_names if name in function.__globals__]
    return [code, function.__defaults__, used, *(function.__closure__ or ())]

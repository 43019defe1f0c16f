"""The two digests that identify a model: of how it is written, and of what it computes.

Results of format 1 know their model by `source_checksum` alone, so what goes into it must never change. That includes
the class and attribute names of `Classifier` and the built-in architectures: `tests/stored` fails if one is renamed.
"""

import argparse
import hashlib
import random
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robench.errors import ModelError
from robench.own_code import is_installed
from robench.runtime.references import modules_in, outermost, reachable
from robench.runtime.seeding import seeded
from robench.runtime.workarounds import Workarounds

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, torch.dtype)
READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "data_ptr"}
    | {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "__dlpack__"}
)
"""After one of these, Python may compute with the values, and no torch call records it."""
RANDOM_FUNCTIONS = re.compile("rand|normal_?$|bernoulli|multinomial|uniform")


def source_checksum(model: object, prefix: str = "()") -> str:
    """A digest of `prefix` and of the model's tensors, settings and own code, whatever its device and mode."""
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


def computation_checksum(model: nn.Module, network: nn.Module, x: Tensor, *more: object) -> str:
    """A digest of the model's weights and of what it computes, however its code or its card spells that.

    `model` is a working copy that has run before, and `network` the user's own. `x` is a batch of images.
    The torch functions that a forward pass calls, with their arguments, say all that it computes, on any device.
    Where they do not, the network's code and settings count too, and the first digits of its scores.
    """
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    digest_of = cache(_tensor_digest)
    first, second = (_Recording(model, noise, seed, digest_of) for seed in range(2))
    modules = modules_in(model)
    tensors = [tensor for module in modules for tensor in (*module.parameters(False), *module.buffers(False))]
    calls = first.calls if first.calls == second.calls else None
    parts: list[object] = [more, sorted(map(digest_of, tensors)), calls]
    everything = list(reachable(network))
    is_compiled = any(isinstance(one, torch.jit.ScriptModule | torch.jit.ScriptFunction) for one in everything)
    if calls and not (is_compiled or first.is_incomplete):
        return _digest([*parts, first.constants])
    records = [vars(one) for one in everything if isinstance(one, argparse.Namespace | SimpleNamespace)]
    functions = [one for one in everything if isinstance(one, FunctionType)]
    # Quantised weights show only in a state dict.
    states = [one.state_dict() for one in outermost(modules_in(network))]
    parts.append(source_checksum([network, records, functions, states]))
    if torch.equal(first.scores, second.scores):
        parts.append([f"{score:.2e}" for score in first.scores.topk(2).values.flatten().tolist()])
    return _digest(parts)


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _tensor_digest(tensor: Tensor) -> str:
    return source_checksum(tensor.data if type(tensor) is nn.Parameter else tensor)


class _Recording(TorchFunctionMode):
    def __init__(self, model: nn.Module, x: Tensor, seed: int, digest_of: Callable[[Tensor], str]) -> None:
        super().__init__()
        self.calls: list[object] = []
        self.is_incomplete = False
        self._numbers: dict[int, tuple[Tensor, int]] = {}
        self._constants: list[Tensor] = []
        self._varying = {self._number(x := x.clone())}
        """The tensors that depend on the images or on random numbers."""
        with seeded(seed):
            before = _random_state()
            try:
                with self:
                    self.scores = model(x)
            except ModelError:  # as torch.cond does under a TorchFunctionMode
                self.scores, self.is_incomplete = model(x), True
            self.is_incomplete |= _random_state() != before
        self.constants = [digest_of(tensor) for tensor in self._constants]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        given = (self._numbers.get(id(one)) for one in tree_leaves((args, kwargs)))
        varies = bool(RANDOM_FUNCTIONS.search(name)) or any(one and one[1] in self._varying for one in given)
        self.is_incomplete |= varies and name in READS_VALUES
        made = [one for one in tree_leaves(result) if isinstance(one, Tensor)]
        if made or name == "__setitem__":
            attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else ""
            self.calls.append((name + attribute, self._described(args), self._described(kwargs)))
        numbers = [self._number(tensor) for tensor in (args[:1] if name == "__setitem__" else made)]
        self._varying.update(numbers if varies else ())
        return result

    def _number(self, tensor: Tensor) -> int:
        """The tensor is held, so that no later one gets its id."""
        return self._numbers.setdefault(id(tensor), (tensor, len(self._numbers)))[1]

    def _described(self, value: Any) -> object:
        if isinstance(value, Tensor):
            if is_functorch_wrapped_tensor(value):  # made inside vmap, which is not recorded
                self.is_incomplete = True
            elif id(value) not in self._numbers:
                self._constants.append(value)
            return f"tensor {self._number(value)}"
        if isinstance(value, dict):
            return {key: self._described(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._described, value)]
        if isinstance(value, slice):
            return ["slice", self._described((value.start, value.stop, value.step))]
        if isinstance(value, torch.device):
            return "device"
        self.is_incomplete |= isinstance(value, torch.ScriptObject)
        return repr(value) if isinstance(value, bool | int | float | str) else source_checksum(value)


def _random_state() -> object:
    """Of the generators whose samples reach torch as constants."""
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position

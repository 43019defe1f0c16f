"""A model's identity: a digest of its weights and of what it computes, however its code or its card spells that."""

import argparse
import hashlib
import random
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robench.models.checksum import source_checksum
from robench.runtime.references import modules_in, reachable
from robench.runtime.seeding import seeded

READS_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "data_ptr"}
    | {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "__dlpack__"}
)
"""After one of these, Python may do anything with the values, unseen."""


def computation_checksum(model: nn.Module, network: nn.Module, x: Tensor, *more: object) -> str:
    """`model` is a working copy that has run before, and `network` the user's own. `x` is a batch of images.

    The torch functions that a forward pass calls, with their arguments, say all that it computes, on any device.
    Where they do not, the network's code and settings count too, and the first digits of its scores.
    """
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    digests = _Digests()
    first, second = (_Recording(model, noise, seed, digests) for seed in range(2))
    modules = modules_in(model)
    tensors = (tensor for module in modules for tensor in (*module.parameters(False), *module.buffers(False)))
    parts: list[object] = [more, sorted(map(digests.of, tensors))]
    is_compiled = any(isinstance(one, torch.jit.ScriptModule | torch.jit.ScriptFunction) for one in reachable(network))
    if not (is_compiled or first.left_torch) and first.calls == second.calls:
        return _digest([*parts, first.calls, first.constants])
    records = [vars(one) for one in reachable(network) if isinstance(one, argparse.Namespace | SimpleNamespace)]
    functions = [one for one in reachable(network) if isinstance(one, FunctionType)]
    parts.append(source_checksum([network, records, functions]))
    if not is_compiled and torch.equal(first.scores, second.scores):
        parts.append([f"{score:.1e}" for score in first.scores.topk(2).values.flatten().tolist()])
    return _digest(parts)


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _Digests:
    """Each tensor is read only once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, str]] = {}

    def of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._known:
            self._known[id(tensor)] = tensor, source_checksum(tensor.data if type(tensor) is nn.Parameter else tensor)
        return self._known[id(tensor)][1]


class _Recording(TorchFunctionMode):
    def __init__(self, model: nn.Module, x: Tensor, seed: int, digests: _Digests) -> None:
        super().__init__()
        self.calls: list[object] = []
        self.left_torch = False
        self._numbers: dict[int, tuple[Tensor, int]] = {}
        self._constants: list[Tensor] = []
        self._number(x := x.clone())
        with seeded(seed):
            before = _random_state()
            with self:
                self.scores = model(x)
            self.left_torch |= _random_state() != before
        self.constants = [digests.of(tensor) for tensor in self._constants]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        self.left_torch |= name in READS_VALUES
        made = [one for one in tree_leaves(result) if isinstance(one, Tensor)]
        if made or name == "__setitem__":
            attribute = getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else ""
            self.calls.append((name + attribute, self._described(args), self._described(kwargs)))
        for tensor in made:
            self._number(tensor)
        return result

    def _number(self, tensor: Tensor) -> int:
        """The tensor is held, so that no later one gets its id."""
        return self._numbers.setdefault(id(tensor), (tensor, len(self._numbers)))[1]

    def _described(self, value: Any) -> object:
        if isinstance(value, Tensor):
            if is_functorch_wrapped_tensor(value):  # vmap made it, unseen
                self.left_torch = True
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
        return repr(value) if isinstance(value, bool | int | float | str) else source_checksum(value)


def _random_state() -> object:
    """Of the generators whose draws reach torch as constants."""
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position

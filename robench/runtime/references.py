"""Everything that a model refers to, registered or not, and putting it all back as it was."""

import argparse
import dataclasses
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.own_code import is_installed, is_own_module

_PLAIN = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_CODE = (FunctionType, MethodType, CellType, partial, type, ModuleType, weakref.ref)
_RECORDS = (SimpleNamespace, argparse.Namespace)
_HOOK_TABLES = (OrderedDict, dict, set)
"""Every module has a dozen, nearly always empty."""
Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


def reachable(*roots: object, through_code: bool = True) -> Iterator[Any]:
    """Each object once. Code leads to its closure and, if it is the user's own, to the globals that it names.

    A library's object may wrap a model, but from a logger one could reach a whole notebook. So only one is entered
    on the way from a module to the next.
    """
    seen: dict[int, object] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, in_library = stack.pop()
        if type(value) in weakref.ProxyTypes:
            value = value.__repr__.__self__  # type: ignore[attr-defined]
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value  # held, so that no later object gets its id
        yield value
        if type(value) in _HOOK_TABLES and not value:
            continue
        if isinstance(value, nn.Module):
            in_library = False
        elif _belongs_to_library(value):
            if in_library or not through_code:
                continue
            in_library = True
        parts = [*_held(value), *(_used(value) if through_code else ())]
        stack += ((part, in_library) for part in reversed(parts) if not isinstance(part, _PLAIN))


def modules_in(*roots: object) -> list[nn.Module]:
    return [value for value in reachable(*roots) if isinstance(value, nn.Module)]


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Those that no other one's `eval()` and `to()` reach."""
    registered = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in registered]


def own_globals(function: FunctionType) -> dict[str, Any]:
    if is_installed(function.__code__.co_filename):
        return {}
    return {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}


def _names(code: CodeType) -> list[str]:
    nested = (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]


def _belongs_to_library(value: object) -> bool:
    is_transparent = isinstance(value, _CONTAINERS + _CODE + _RECORDS) or dataclasses.is_dataclass(value)
    return not is_transparent and not is_own_module(type(value).__module__)


def _held(value: Any) -> Iterable[object]:
    if isinstance(value, (Tensor, np.ndarray, *_CODE)):
        return ()
    if isinstance(value, torch.jit.ScriptModule):
        return (*value.children(), *value.parameters(False), *value.buffers(False))
    if isinstance(value, _CONTAINERS):
        return (*value, *value.values()) if isinstance(value, dict) else value
    attributes = getattr(value, "__dict__", None)
    return (attributes,) if isinstance(attributes, dict) else ()


def _used(value: Any) -> Iterable[object]:
    if isinstance(value, FunctionType):
        used = own_globals(value).values()
        imported = [vars(one) for one in used if isinstance(one, ModuleType) and is_own_module(one.__name__)]
        attributes = [its[name] for its in imported for name in _names(value.__code__) if name in its]
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *used, *attributes)
    if isinstance(value, CellType):
        return () if is_empty(value) else (value.cell_contents,)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        own = (vars(kind) for kind in value.__mro__ if is_own_module(kind.__module__))
        return [getattr(item, "__func__", item) for attributes in own for item in attributes.values()]
    return (type(value),) if is_own_module(type(value).__module__) else ()


def is_empty(cell: CellType) -> bool:
    return cell == CellType()


@contextmanager
def preserved(modules: Iterable[nn.Module], *, generators: bool = True) -> Iterator[None]:
    """Without `generators`, their own random number generators move on, so a random model stays random."""
    with ExitStack() as stack:
        for value in reachable(*modules, through_code=False):
            if restore := _restorer(value) or (generators and _generator_restorer(value)):
                stack.callback(restore)
        yield


def _restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.jit.ScriptModule):
        return partial(setattr, value, "training", value.training) if hasattr(value, "training") else None
    if isinstance(value, nn.Module):  # a lazy layer changes its class
        return partial(setattr, value, "__class__", type(value))
    if isinstance(value, dict | list | set | deque):
        return partial(_refill, value, _items(value))
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    if value.layout is not torch.strided or value.is_meta or value.is_inference():
        return None
    return partial(_rewrite, value, value.detach().clone(), value.grad if value.is_leaf else None)


def _items(container: Container) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Container, items: list[Any]) -> None:
    if [*map(id, _items(container))] == [*map(id, items)]:
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _rewrite(tensor: Tensor, values: Tensor, gradient: Tensor | None) -> None:
    # Not in place, since a backward pass may still need the tensor.
    if (tensor.dtype, tensor.device) != (values.dtype, values.device) or not torch.equal(tensor, values):
        tensor.data = values
    if tensor.is_leaf:
        tensor.grad = gradient


def _generator_restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None

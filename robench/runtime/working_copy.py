"""Running someone's model without changing it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from robench.errors import InputError
from robench.runtime.references import is_empty, modules_in, outermost, own_globals, preserved, reachable
from robench.runtime.workarounds import workarounds_in


@contextmanager
def working_copy[M: nn.Module](model: M, device: torch.device) -> Iterator[M]:
    """Yields `model` in evaluation mode on `device`. What cannot be copied is borrowed, and put back afterwards."""
    workarounds, twin = workarounds_in(model), model
    if all(one.copied for one in workarounds):
        with suppress(Exception):
            twin = duplicate(model)
    modules = modules_in(twin)
    theirs = {id(module) for module in modules_in(model)}
    borrowed = [module for module in modules if id(module) in theirs]
    float32 = all(one.float32 for one in workarounds)
    frozen = not any(one.takes_gradients for one in workarounds)
    with preserved(borrowed):
        # The model itself comes last, so that its own train() has the last word.
        for module in reversed(outermost(modules)):
            if id(module) not in theirs:
                module.to(device, torch.float32 if float32 else None)
                for parameter in module.parameters() if frozen else ():
                    parameter.requires_grad_(False)
            elif twin is model and any(parameter.device != device for parameter in module.parameters()):
                raise InputError(f"the model cannot be copied, so move it to {device} yourself")
            with suppress(NotImplementedError):  # the mode of an exported graph is fixed
                module.eval()
        yield twin


def duplicate[M: nn.Module](model: M) -> M:
    """A deep copy that follows closures, so that a patched `forward` or a hook refers to the copy.

    What its functions refer to outside the model, such as a list to log to, stays shared.
    """
    # With gradients on, the copies of TorchScript's parameters would be computed tensors.
    with torch.no_grad(), _functions_looked_up():
        twin = _Copier(model).copy()
    if {*map(id, twin.modules())} & {*map(id, model.modules())}:
        raise TypeError("its __deepcopy__ returns the same layers")
    return twin


@contextmanager
def _functions_looked_up() -> Iterator[None]:
    """From Python 3.14, deepcopy hands back a function before it looks for a replacement in its memo."""
    settings = vars(copy)
    atomic = settings.get("_atomic_types", set())
    settings["_deepcopy_dispatch"].setdefault(FunctionType, lambda function, _: function)
    settings["_atomic_types"] = atomic - {FunctionType}
    try:
        yield
    finally:
        settings["_atomic_types"] = atomic


class _Copier:
    def __init__(self, model: nn.Module) -> None:
        self.model, everything = model, list(reachable(model))
        held = reachable(*(value for value in everything if isinstance(value, nn.Module)), through_code=False)
        self.parts = {id(value) for value in held if not isinstance(value, tuple | frozenset | FunctionType | type)}
        # deepcopy refuses computed tensors, such as those of weight norm.
        computed = (value for value in everything if isinstance(value, Tensor) and not value.is_leaf)
        self.memo: dict[int, Any] = {id(value): value.detach().clone() for value in computed}
        self.functions = [value for value in everything if isinstance(value, FunctionType) and self._uses_model(value)]

    def copy(self) -> Any:
        # Empty functions first, since the model refers to them and they to it.
        cells = {id(cell): cell for one in self.functions for cell in one.__closure__ or () if self._uses_model(cell)}
        new_cells = {key: CellType() for key in cells}
        for function in self.functions:
            closure = tuple(new_cells.get(id(cell), cell) for cell in function.__closure__ or ())
            names = function.__globals__
            names = dict(names) if any(map(self._uses_model, own_globals(function).values())) else names
            self.memo[id(function)] = FunctionType(function.__code__, names, function.__name__, None, closure)
        twin = copy.deepcopy(self.model, self.memo)
        for key, cell in cells.items():
            if not is_empty(cell):
                new_cells[key].cell_contents = self._copied(cell.cell_contents)
        for function in self.functions:
            self._fill(self.memo[id(function)], function)
        return twin

    def _fill(self, twin: FunctionType, function: FunctionType) -> None:
        twin.__qualname__ = function.__qualname__
        twin.__defaults__ = tuple(map(self._copied, function.__defaults__ or ())) or None
        twin.__kwdefaults__ = {key: self._copied(value) for key, value in (function.__kwdefaults__ or {}).items()}
        vars(twin).update(vars(function))
        twin.__globals__.update({key: self._copied(value) for key, value in own_globals(function).items()})

    def _copied(self, value: Any) -> Any:
        if isinstance(value, ModuleType) or not self._uses_model(value):
            return value
        return copy.deepcopy(value, self.memo)

    def _uses_model(self, value: object) -> bool:
        return any(id(part) in self.parts for part in reachable(value))

"""A deep copy of a model that follows closures, so that a patched `forward` or a hook refers to the copy."""

import copy
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robench.runtime.references import is_empty, own_globals, reachable

M = TypeVar("M", bound=nn.Module)


def duplicate(model: M) -> M:
    """What its functions refer to outside the model, such as a list to log to, stays shared."""
    with torch.no_grad():  # or the copies of TorchScript's parameters are computed tensors
        twin = _Copier(model).copy()
    if {*map(id, twin.modules())} & {*map(id, model.modules())}:
        raise TypeError("its __deepcopy__ returns the same layers")
    return twin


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

"""Which models a command is about, and what its results call them. `--weights a,b,c` makes one of each checkpoint."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from robench.attacks.queries.budget import Budget
from robench.data.published import HUB
from robench.errors import InputError, QueriesOnly
from robench.files import PathLike
from robench.loading.model_and_data import ModelAndData, load_model_and_data
from robench.loading.models import Model
from robench.models.classifier import Access
from robench.quantities import listed
from robench.results.attack import Checkpoints, with_weights_name
from robench.results.corruptions import CORRUPTIONS

Weights = PathLike | Sequence[PathLike] | None


@dataclass(frozen=True)
class NamedModel:
    model: Model
    weights: str | None = None
    name: str | None = None
    """The user's own."""
    checkpoints: tuple[str, ...] = ()
    """All the weights that it is averaged with, its own included."""

    def options(self, shared: dict[str, Any]) -> Any:
        return shared | {"weights": self.weights}

    def load(self, device: torch.device, shared: dict[str, Any], spelt: str | None = None) -> ModelAndData:
        """`spelt` is the model as the user wrote it, if `model` has since been made absolute."""
        try:
            loaded = load_model_and_data(self.model, device=device, **self.options(shared))
        except QueriesOnly:
            if shared.get("norm") != CORRUPTIONS:
                raise
            # Corruptions need only labels, and keep to no budget.
            unlimited = Budget(Access.LABELS, sys.maxsize)
            loaded = load_model_and_data(self.model, device=device, budget=unlimited, **self.options(shared))
        if loaded.name.startswith(f"{HUB}:"):  # only the whole spec says which entry was loaded
            spelt = None
        network = spelt or loaded.name.removesuffix(with_weights_name("", self.weights))
        name, checkpoints = self.name or with_weights_name(network, self.weights), None
        if self.checkpoints:
            files = dict(zip(self.checkpoints, _distinct_ends(self.checkpoints), strict=True))
            name = f"{self.name or network} ({files[str(self.weights)]})"
            group = self.name or f"{network} ({', '.join(files.values())})"
            checkpoints = Checkpoints(name=group, weights=list(files))
        origin = loaded.origin | ({"name": name} if self.name else {})
        return replace(loaded, name=name, origin=origin, checkpoints=checkpoints)


def named_models(
    models: Sequence[Model], weights: Weights = None, name: str | Sequence[str] | None = None
) -> list[NamedModel]:
    files = weights_files(weights)
    if len(files) > 1 and len(models) > 1:
        raise InputError(
            "several --weights are checkpoints of one --model: run each model by itself, or list them in a suite"
        )
    each = [NamedModel(model, file) for model in models for file in files or [None]]  # type: ignore[list-item]
    names = _names(name, len(models), len(each))
    if len(names) == len(each):
        return [replace(one, name=its) for one, its in zip(each, names, strict=True)]
    if len(files) > 1:
        return [replace(one, name=next(iter(names), None), checkpoints=tuple(files)) for one in each]
    return each


def weights_files(weights: Weights, folder: Path | None = None) -> list[str]:
    """Absolute paths. A comma separates two files, unless there is a file of the whole name."""
    files: list[str] = []
    for given in [weights] if isinstance(weights, str | os.PathLike) else weights or ():
        whole = os.fspath(given)
        is_one = os.path.exists(Path(folder or "") / os.path.expanduser(whole))  # noqa: PTH110, PTH111 (it may be too long)
        for part in [whole] if is_one else listed(whole):
            if (file := str(((folder or Path()) / Path(part).expanduser()).absolute())) in files:
                raise InputError(f"--weights lists {part} twice")
            files.append(file)
    return files


def _names(given: str | Sequence[str] | None, models: int, checkpoints: int) -> list[str]:
    """One for each model or for each checkpoint. A single model's name may contain commas."""
    if given is None:
        return []
    names = [str(name).strip() for name in (given if isinstance(given, list | tuple) else [given])]
    if len(names) == 1 and (models > 1 or len(listed(names)) == checkpoints > 1):
        names = listed(names)
    if not all(names) or not names:
        raise InputError("--name is empty")
    if len(names) not in (models, checkpoints):
        raise InputError(f"--name needs one name for each model: it has {len(names)}, for {models}")
    if len(set(names)) < len(names):
        raise InputError("--name gives two models the same name")
    return names


def _distinct_ends(paths: Sequence[str]) -> list[str]:
    """File names, with as many folders as tell them apart: `seed0/best.pth`."""
    depth = 1
    while len(set(ends := [Path(*Path(path).parts[-depth:]).as_posix() for path in paths])) < len(paths):
        depth += 1
    return ends


def distinctly_named(models: list[ModelAndData]) -> list[ModelAndData]:
    """Two models in memory may well both be called Sequential."""
    names = [model.name for model in models]
    for at, model in enumerate(models):
        if names.count(model.name) > 1:
            model.name += f" ({names[: at + 1].count(model.name)})"
    return models

"""Finding a model's layers, and reading what passes through them, whoever wrote the model."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robench.attacks.masking.trace import OperatorMode
from robench.errors import InputError, unknown_name
from robench.models.architectures import Network
from robench.models.classifier import Classifier, ExternalNetwork, outputs_of
from robench.models.exported import Exported

PENULTIMATE, LAST_CONVOLUTION, OUTPUT = "penultimate", "last-convolution", "output"
"""These are found among the operations that run, so they need no module of their own."""

Activations = dict[str, Tensor]

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.convolution, _aten._convolution)
_INPUT_PLACE = {_aten.addmm: 1, _aten.mm: 0, _aten.mv: 0} | dict.fromkeys(_CONVOLUTIONS, 0)


class Layers:
    """`model` is a working copy that holds a Classifier, and `sample` a few images on its device."""

    def __init__(self, name: str, model: nn.Module, sample: Tensor, class_count: int) -> None:
        self.name, self.model = name, model
        network = [module for module in model.modules() if isinstance(module, Classifier)][-1].network
        if isinstance(network, ExternalNetwork):
            raise InputError(f"{name} is an ONNX model, whose layers robench cannot read: use its PyTorch original")
        self._is_built_in = isinstance(network, Network)
        # TorchScript takes no hooks.
        hookable = {path: one for path, one in network.named_modules() if not isinstance(one, torch.jit.ScriptModule)}
        stages = network.stages() if isinstance(network, Network) else dict(_stages(network, ""))
        self._modules = hookable | {path: one for path, one in stages.items() if one in hookable.values()}
        self._modules.pop("", None)
        self._multiple = (network.batch if isinstance(network, Exported) else None) or 1
        sample = self.padded(sample)
        with torch.no_grad():
            self._head = _find_head(model, sample, class_count)
            self.shapes = {name: out.shape for name, out in self._read(sample, None, model).items()}
            """Of every layer that ran and gave a tensor per image, in the order in which they finished."""
        self.stages = [name for name in self.shapes if name in stages]
        maps = {name: as_maps(torch.empty(one, device="meta"), sample.shape[2:]) for name, one in self.shapes.items()}
        self.spatial = [name for name, one in maps.items() if one is not None and one.shape[2:].numel() > 1]

    def outline(self) -> list[str]:
        """From the first layer to the scores: the named stages, or those of a custom model that have weights."""
        if self._is_built_in:
            return self.stages
        found = [name for name in self.stages if next(self._modules[name].parameters(), None) is not None]
        found = found or [name for name in (LAST_CONVOLUTION, PENULTIMATE) if name in self.shapes]
        return found if found and self.shapes[found[-1]] == self.shapes[OUTPUT] else [*found, OUTPUT]

    def require(self, layer: str, *, spatial: bool = False) -> str:
        if spatial and layer in self.shapes and layer not in self.spatial:
            raise InputError(f"the layer {layer!r} of {self.name} has no feature maps: leave out --layer for the last")
        if layer in self.shapes:
            return layer
        if layer == PENULTIMATE:
            raise InputError(f"{self.name} has no linear layer that gives its scores: choose features with --layer")
        if layer in self._modules:
            raise InputError(f"the layer {layer!r} of {self.name} does not run, or gives no tensor for each image")
        raise unknown_name(f"layer of {self.name}", layer, self.spatial if spatial else self.shapes)

    def read(self, x: Tensor, layers: Sequence[str], run: Callable[[Tensor], Tensor] | None = None) -> Activations:
        """The outputs of `layers`, and the scores under OUTPUT, from one pass of the model or of `run` around it."""
        seen = self._read(self.padded(x), layers, run or self.model)
        return {name: tensor if len(tensor) == len(x) else tensor[: len(x)] for name, tensor in seen.items()}

    def padded(self, rows: Tensor) -> Tensor:
        """A program exported for one batch size would add rows of its own, which could not be told from tokens."""
        spare = -len(rows) % self._multiple
        return torch.cat([rows, rows[:1].expand(spare, *rows.shape[1:])]) if spare else rows

    def _read(self, x: Tensor, layers: Sequence[str] | None, run: Callable[[Tensor], Tensor]) -> Activations:
        seen: Activations = {}

        def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
            try:
                tensor = next(iter(outputs_of(output).values()))
            except InputError:
                return None
            if tensor.shape[:1] != x.shape[:1]:
                return None
            seen.pop(name, None)
            seen[name] = tensor
            # What follows may work in place.
            return tensor.clone() if tensor is output else None

        with ExitStack() as stack:
            for name, module in self._modules.items():
                if layers is None or name in layers:
                    stack.enter_context(module.register_forward_hook(partial(keep, name)))
            if layers is not None and not {PENULTIMATE, LAST_CONVOLUTION} & set(layers):
                scores = run(x.clone())
                return seen | {OUTPUT: scores}
            products = _Products(kept=self._head or 0)
            scores = products.watch(run, x)
        if products.last_maps is not None:
            seen[LAST_CONVOLUTION] = products.last_maps
        if self._head:
            features = products.inputs[0]
            # A head that is applied to every token has them all in one matrix.
            seen[PENULTIMATE] = features if len(features) == len(x) else features.unflatten(0, (len(x), -1))
        return seen | {OUTPUT: scores}


def _stages(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A module's children, with any that is only a list, or most of the model, replaced by its own."""

    def leaves(one: nn.Module) -> int:
        return sum(next(inner.children(), None) is None for inner in one.modules())

    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or leaves(child) > max(1, leaves(module) / 2):
            yield from _stages(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _find_head(model: nn.Module, sample: Tensor, class_count: int) -> int | None:
    """Which product, counting back from the last as 1, gives each image's scores. An auxiliary head may follow it."""
    products = _Products()
    products.watch(model, sample)
    for place, width in reversed([*enumerate(products.widths)]):
        spoiled = _Products(spoiled=place).watch(model, sample).isnan().any(1)
        if spoiled.any():
            is_head = width in ((1, 2) if class_count == 2 else (class_count,)) and not spoiled[1:].any()
            return len(products.widths) - place if is_head else None
    return None


class _Products(OperatorMode):
    """Sees matrix products and convolutions below modules: in functional heads, TorchScript and exported programs.

    It keeps the inputs of the last `kept`. The product at `spoiled` gives NaN for the first image.
    """

    def __init__(self, kept: int = 0, spoiled: int | None = None) -> None:
        super().__init__()
        self.inputs: deque[Tensor] = deque(maxlen=kept)
        self.widths: list[int] = []
        self.last_maps: Tensor | None = None
        self._spoiled = spoiled

    def watch(self, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self._images = len(x)
        with torch.jit.optimized_execution(False), self:
            return run(x.clone())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, place = func(*args, **(kwargs or {})), _INPUT_PLACE.get(func.overloadpacket)
        if place is None:
            return output
        if len(self.widths) == self._spoiled:
            output[: max(1, len(output) // self._images)] = torch.nan
        self.inputs.append(args[place])
        self.widths.append(output.shape[1] if output.ndim > 1 else 1)
        if func.overloadpacket in _CONVOLUTIONS and output.shape[2:].numel() > 1 and len(output) == self._images:
            self.last_maps = output
        return output


def as_maps(activation: Tensor, size: Sequence[int]) -> Tensor | None:
    """N×C×H×W, if the activation is laid out over an image of this height and width: as maps, or as square tokens."""
    if activation.ndim == 4:
        channels_last = _is_shaped_like(activation.shape[1:3], size) and not _is_shaped_like(activation.shape[2:], size)
        return activation.permute(0, 3, 1, 2) if channels_last else activation
    if activation.ndim == 3 and size[0] == size[1]:
        side = int(activation.shape[1] ** 0.5)
        # Class and register tokens come first.
        return activation[:, -side * side :].mT.unflatten(2, (side, side))
    return None


def _is_shaped_like(grid: Sequence[int], size: Sequence[int]) -> bool:
    """Has the image's proportions, up to rounding."""
    return abs(grid[0] * size[1] - grid[1] * size[0]) < max(size)


def as_vectors(activation: Tensor, size: Sequence[int]) -> Tensor:
    """N×D: maps and tokens are averaged over the image."""
    if activation.ndim == 3:
        return activation.mean(1)
    maps = as_maps(activation, size)
    return activation.reshape(len(activation), -1) if maps is None else maps.mean((2, 3))

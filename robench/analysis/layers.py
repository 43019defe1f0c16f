"""Finding a model's layers, and reading what passes through them, whoever wrote the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from robench.errors import InputError, unknown_name
from robench.models.architectures import Network
from robench.models.classifier import Classifier, outputs_of

PENULTIMATE, LAST_CONVOLUTION, OUTPUT = "penultimate", "last-convolution", "output"
"""These are found among the operations that run, so they need no module of their own."""

Activations = dict[str, Tensor]

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.convolution, _aten._convolution)
_INPUT_PLACE = {_aten.addmm: 1, _aten.mm: 0, _aten.mv: 0} | dict.fromkeys(_CONVOLUTIONS, 0)


class Layers:
    """`model` is a working copy that holds a Classifier, and `sample` a few images on its device."""

    def __init__(self, name: str, model: nn.Module, sample: Tensor, class_count: int) -> None:
        self.name, self.model, self.class_count = name, model, class_count
        network = [module for module in model.modules() if isinstance(module, Classifier)][-1].network
        self._is_built_in = isinstance(network, Network)
        # TorchScript takes no hooks.
        hookable = {path: one for path, one in network.named_modules() if not isinstance(one, torch.jit.ScriptModule)}
        stages = network.stages() if isinstance(network, Network) else dict(_stages(network, ""))
        self._modules = hookable | {path: one for path, one in stages.items() if one in hookable.values()}
        self._modules.pop("", None)
        with torch.no_grad():
            self.shapes = {name: out.shape for name, out in self._read(sample, None, model).items()}
            """Of every layer that ran and gave something for each image, in the order in which they finished."""
        self.stages = [name for name in self.shapes if name in stages]

    def outline(self) -> list[str]:
        """From the first layer to the scores: the named stages, or those of a foreign model that have weights."""
        if self._is_built_in:
            return self.stages
        found = [name for name in self.stages if next(self._modules[name].parameters(), None) is not None]
        found = found or [name for name in (LAST_CONVOLUTION, PENULTIMATE) if name in self.shapes]
        return found if found and self.shapes[found[-1]] == self.shapes[OUTPUT] else [*found, OUTPUT]

    def require(self, layer: str) -> str:
        if layer in self.shapes:
            return layer
        if layer == PENULTIMATE:
            raise InputError(f"{self.name} has no linear layer that gives its scores: choose features with --layer")
        if layer in self._modules:
            raise InputError(f"the layer {layer!r} of {self.name} does not run, or gives no tensor for each image")
        raise unknown_name(f"layer of {self.name}", layer, self.shapes)

    def read(self, x: Tensor, layers: Sequence[str], run: Callable[[Tensor], Tensor] | None = None) -> Activations:
        """The outputs of `layers`, and the scores under OUTPUT, from one pass of the model or of `run` around it."""
        return self._read(x, layers, run or self.model)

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
            if layers is None or {PENULTIMATE, LAST_CONVOLUTION} & set(layers):
                stack.enter_context(_watching_operations(seen, len(x), self.class_count))
            scores = run(x.clone())
        return seen | {OUTPUT: scores}


def _stages(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A module's children, with any that is a mere list, or most of the model, replaced by its own."""

    def leaves(one: nn.Module) -> int:
        return sum(next(inner.children(), None) is None for inner in one.modules())

    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or leaves(child) > max(1, leaves(module) / 2):
            yield from _stages(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


class _Operations(TorchDispatchMode):
    """Sees below modules, and so into functional heads, TorchScript and exported programs."""

    def __init__(self, seen: Activations, images: int, class_count: int) -> None:
        super().__init__()
        self.seen, self.images = seen, images
        self.widths = (1, 2) if class_count == 2 else (class_count,)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first call imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, place = func(*args, **(kwargs or {})), _INPUT_PLACE.get(func.overloadpacket)
        if place is None or len(output) % self.images:
            return output
        if func.overloadpacket in _CONVOLUTIONS and output.shape[2:].numel() > 1 and len(output) == self.images:
            self.seen[LAST_CONVOLUTION] = output
        if (output.shape[1] if output.ndim > 1 else 1) in self.widths:
            features = args[place]
            # A head that is applied to every token has them all in one matrix.
            self.seen[PENULTIMATE] = (
                features if len(features) == self.images else features.unflatten(0, (self.images, -1))
            )
        return output


@contextmanager
def _watching_operations(seen: Activations, images: int, class_count: int) -> Iterator[None]:
    with torch.jit.optimized_execution(False), _Operations(seen, images, class_count):
        yield


def as_maps(activation: Tensor, size: Sequence[int]) -> Tensor | None:
    """N×C×H×W, if the activation is laid out over an image of this height and width: as maps, or as square tokens."""
    if activation.ndim == 4:
        _, first, second, third = activation.shape
        channels_last = size[0] == size[1] and first == second != third
        return activation.permute(0, 3, 1, 2) if channels_last else activation
    if activation.ndim == 3 and size[0] == size[1]:
        side = int(activation.shape[1] ** 0.5)
        # Class and register tokens come first.
        return activation[:, -side * side :].mT.unflatten(2, (side, side))
    return None


def as_vectors(activation: Tensor, size: Sequence[int]) -> Tensor:
    """N×D: maps and tokens are averaged over the image."""
    if activation.ndim == 3:
        return activation.mean(1)
    maps = as_maps(activation, size)
    return activation.reshape(len(activation), -1) if maps is None else maps.mean((2, 3))

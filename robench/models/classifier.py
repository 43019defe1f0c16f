"""The one shape of model that the rest of robench sees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.errors import InputError, ModelError, QueriesOnly, first_line, unknown_name
from robench.runtime.batching import is_out_of_memory
from robench.runtime.cpu_tensors import cannot_move, mixes_devices
from robench.runtime.workarounds import Workarounds

# Keeps the logit of a saturated probability finite.
TINY = 1e-30


class Access(IntEnum):
    """What a model offers an attack. Each level includes those below it."""

    LABELS = 1
    SCORES = 2
    GRADIENTS = 3


_ACCESS_NAMES = {level.name.lower(): level for level in Access}


class Classifier(nn.Module):
    """Maps pixels in [0, 1] to one score per class, for two classes or more. Preprocessing happens inside."""

    mean: Tensor | None
    std: Tensor | None
    channel_order = "rgb"
    """Of the network's input, and so of `mean` and `std`."""
    layout = "nchw"
    access = Access.GRADIENTS
    """Below gradients, the output is detached. With labels, it is one-hot and the network may return class indices."""

    def __init__(
        self,
        network: nn.Module,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        size: tuple[int, int] | None = None,
        classes: Sequence[str] | None = None,
        channel_order: str = "rgb",
        layout: str = "nchw",
        access: Access | str = Access.GRADIENTS,
    ) -> None:
        super().__init__()
        self.network = network
        self.size = size
        self.classes = classes
        self.workarounds = Workarounds()
        self.output: str | None = None
        """Which of several outputs holds the scores, by its name in `outputs_of`. By default the first."""
        self.single_probability = False
        """Whether a single output is the probability of class 1, not its logit."""
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, None if values is None else torch.tensor(values).float().view(-1, 1, 1), False)
        # Attributes go into the checksum, which must stay as it is in stored results of models that have the defaults.
        if (channel_order, layout) != (self.channel_order, self.layout):
            self.channel_order, self.layout = channel_order, layout
        level = _ACCESS_NAMES.get(str(access), access)
        if not isinstance(level, Access):
            raise unknown_name("access", str(access), _ACCESS_NAMES)
        if level != self.access:
            self.access = level

    def prepare(self, pixels: Tensor) -> Tensor:
        """What the network itself is given."""
        if self.size and pixels.shape[-2:] != self.size:
            pixels = resize(pixels, self.size)
        if self.channel_order == "bgr":
            pixels = pixels.flip(1)
        if self.mean is not None:
            pixels = pixels - self.mean
        if self.std is not None:
            pixels = pixels / self.std
        return pixels.permute(0, 2, 3, 1).contiguous() if self.layout == "nhwc" else pixels

    def outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        """All that the network returns for what `prepare` made."""
        if self.access == Access.GRADIENTS:
            return self._call_network(inputs)
        with torch.no_grad():
            return {name: output.detach() for name, output in self._call_network(inputs.detach()).items()}

    def _call_network(self, inputs: Tensor) -> dict[str, Tensor]:
        if self.training:
            return self._read(self.network(inputs))
        try:
            return self.workarounds.call(self.network, inputs, self._read)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            if inputs.is_cpu or not mixes_devices(error):
                raise ModelError(first_line(error)) from error
            if self.workarounds.moves_tensors:
                raise cannot_move(error, inputs.device) from error
        # Found here, not when loading, since only a worker may have the GPU.
        self.workarounds = replace(self.workarounds, moves_tensors=True)
        return self._call_network(inputs)

    def _read(self, output: Any) -> dict[str, Tensor]:
        if self.access == Access.LABELS and isinstance(output, Tensor) and not output.is_floating_point():
            indices, count = output.long().flatten(), len(self.classes or ())
            if not count:
                raise InputError("the model returns class indices, so its Classifier needs `classes`, the name of each")
            if ((indices < 0) | (indices >= count)).any():
                raise InputError(f"the model returned a class index outside 0 to {count - 1}: check its `classes`")
            output = functional.one_hot(indices, count).float()
        return outputs_of(output)

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.outputs(self.prepare(pixels))
        scores = outputs[self.output or next(iter(outputs))]
        return self.scores_from(scores if scores.ndim == 2 else scores.reshape(len(pixels), -1))

    def scores_from(self, output: Tensor) -> Tensor:
        """`output` is the network's, with a row for each image."""
        scores = self._with_two_classes(output) if output.shape[1] == 1 else output
        if self.access > Access.LABELS:
            return scores
        one_hot = functional.one_hot(scores.argmax(1), scores.shape[1]).float()
        # NaN counts as a wrong answer, and argmax would turn it into a class.
        return one_hot.masked_fill(scores.isnan().any(1, keepdim=True), torch.nan)

    def _with_two_classes(self, scores: Tensor) -> Tensor:
        if self.single_probability:
            scores = (scores + TINY).log() - (1 - scores + TINY).log()
        return torch.cat([torch.zeros_like(scores), scores], 1)

    def preprocessing_with(self, **changes: Any) -> "Classifier":
        """A classifier around the same network, with these entries of `preprocessing`, or `access`, replaced."""
        settings: dict[str, Any] = self.preprocessing | {"access": self.access} | changes
        twin = Classifier(self.network, size=self.size, classes=self.classes, **settings)
        twin.output, twin.single_probability = self.output, self.single_probability
        twin.workarounds, twin.training = self.workarounds, self.training
        return twin

    @property
    def preprocessing(self) -> dict[str, Any]:
        """By the names of the options that set it."""
        mean, std = self.normalisation
        return {"mean": mean, "std": std, "channel_order": self.channel_order, "layout": self.layout}

    @property
    def normalisation(self) -> tuple[list[float] | None, list[float] | None]:
        mean, std = (None if values is None else values.flatten().tolist() for values in (self.mean, self.std))
        return mean, std


class Function(nn.Module):
    """A plain callable, as a module. No attack can put it in training mode."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x: Tensor) -> Any:
        return self.function(x)

    def train(self, mode: bool = True) -> "Function":
        return super().train(False)


class ExternalNetwork(nn.Module):
    """Runs outside PyTorch, so it says itself what it offers."""

    access: Access


def access_of(model: nn.Module) -> Access:
    """The least that any classifier in `model` offers, so that wrapping one does not hide its limit."""
    limited = (one for one in model.modules() if isinstance(one, Classifier | ExternalNetwork))
    return min((one.access for one in limited), default=Access.GRADIENTS)


def resize(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    return functional.interpolate(pixels, size, mode="bilinear", antialias=size[0] < pixels.shape[-2])


def outputs_of(output: Any) -> dict[str, Tensor]:
    """The tensors in what a network returned that could be its scores. One named `logits` is the only candidate."""
    if found := _tensors_in(output, ""):
        return found
    kind = f"a tensor of {output.dtype}" if isinstance(output, Tensor) else type(output).__name__
    if isinstance(output, Tensor | np.ndarray | list | tuple | Mapping):
        raise QueriesOnly(f"the model returned {kind}, not logits in a PyTorch tensor")
    raise InputError(f"the model returned {kind}, in which robench finds no logits")


def _tensors_in(output: Any, name: str) -> dict[str, Tensor]:
    if isinstance(output, Tensor):
        return {name: output} if output.is_floating_point() else {}
    if hasattr(output, "logits"):
        output = {"logits": output.logits}
    elif isinstance(output, tuple | list):
        output = dict(enumerate(output))
    if not isinstance(output, Mapping):
        return {}
    keys = ["logits"] if "logits" in output else output
    return {path: value for key in keys for path, value in _tensors_in(output[key], f"{name}[{key!r}]").items()}

"""The form that every built-in architecture takes."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """What a network is built for."""

    classes: int
    channels: int
    size: tuple[int, int]

    def shrunk(self, factor: int) -> tuple[int, int]:
        """The size of a feature map after strides that multiply to `factor`."""
        return -(-self.size[0] // factor), -(-self.size[1] // factor)


class Network(nn.Module):
    """A sequence of layers that ends in a linear head.

    Layers keep the names of each architecture's best-known implementation, so that its checkpoints load.
    """

    def __init__(self, stages: dict[str, str], **layers: nn.Module) -> None:
        super().__init__()
        self._stage_paths = stages
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.penultimate(x))

    def penultimate(self, x: Tensor) -> Tensor:
        """The N×D features that the head classifies."""
        for layer in self._layers()[:-1]:
            x = layer(x)
        return x

    @property
    def head(self) -> nn.Module:
        return self._layers()[-1]

    def stages(self) -> dict[str, nn.Module]:
        """`init`, `conv1`, `conv2` and so on, which give feature maps, then `fc`: the modules to hook, in order."""
        return {name: self.get_submodule(path) for name, path in self._stage_paths.items()} | {"fc": self.head}

    def _layers(self) -> list[nn.Module]:
        # Not children(), which would list a layer that is used twice only once.
        *body, last = (layer for layer in self._modules.values() if layer is not None)
        return [*body, *last] if isinstance(last, nn.Sequential) else [*body, last]


def stage_names(first: str, *later: str) -> dict[str, str]:
    return {"init": first} | {f"conv{number}": path for number, path in enumerate(later, 1)}


def global_pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def with_channels(channels: int, conv: nn.Conv2d) -> nn.Conv2d:
    """`conv`, or one like it with another number of input channels."""
    if conv.in_channels == channels:
        return conv
    size, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    return nn.Conv2d(channels, conv.out_channels, size, stride, padding, bias=conv.bias is not None)


def batch_norms(network: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]


def kaiming_init(network: nn.Module) -> None:
    """He initialisation of every convolution."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")

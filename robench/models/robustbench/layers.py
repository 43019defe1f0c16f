"""The residual blocks and other layers that the published networks are made of."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.models.architectures.resnets import Block, convolution

Layer = Callable[[int], nn.Module]
"""From a number of channels to a layer that keeps it."""


def stages(block: Block, widths: Sequence[int], depths: Sequence[int], first_stride: int = 1) -> dict[str, nn.Module]:
    """`widths` starts with that of the input. Each stage after the first halves the resolution."""
    made: dict[str, nn.Module] = {}
    for number, depth in enumerate(depths, 1):
        before, width = widths[number - 1], widths[number]
        first = block(before, width, first_stride if number == 1 else 2)
        made[f"layer{number}"] = nn.Sequential(first, *(block(width, width, 1) for _ in range(depth - 1)))
    return made


def tensorflow_convolution(before: int, width: int, size: int = 3, stride: int = 1) -> nn.Module:
    """With TensorFlow's "same" padding, which at stride 2 pads only the bottom and the right."""
    if size == 1 or stride == 1:
        return convolution(before, width, size, stride)
    return _UnevenlyPadded(before, width, size, stride, bias=False)


class _UnevenlyPadded(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.pad(x, (0, 1, 0, 1)))


def projection(before: int, width: int, stride: int, norm: Layer | None = None) -> nn.Sequential | None:
    """The 1×1 shortcut of a block that changes the width."""
    if before == width:
        return None
    return nn.Sequential(convolution(before, width, 1, stride), *([norm(width)] if norm else []))


class PreActBlock(nn.Module):
    """He et al. (2016). `shortcut` takes the activated input unless `raw_shortcut`, and None is the identity."""

    def __init__(
        self,
        before: int,
        width: int,
        stride: int,
        shortcut: nn.Module | None,
        *,
        activation: nn.Module,
        raw_shortcut: bool = False,
        conv: Callable[..., nn.Module] = convolution,
        norm: Layer = nn.BatchNorm2d,
        se: Layer = nn.Identity,
        sparse: Layer = nn.Identity,
    ) -> None:
        super().__init__()
        self.bn1, self.sparse1, self.conv1 = norm(before), sparse(before), conv(before, width, 3, stride)
        self.bn2, self.sparse2, self.conv2 = norm(width), sparse(width), conv(width, width)
        self.se, self.sparse3, self.activation = se(width), sparse(width), activation
        self.shortcut, self.raw_shortcut = shortcut, raw_shortcut

    def forward(self, x: Tensor) -> Tensor:
        active = self.activation(self.sparse1(self.bn1(x)))
        residual = self.se(self.conv2(self.activation(self.sparse2(self.bn2(self.conv1(active))))))
        if self.shortcut is not None:
            x = self.shortcut(x if self.raw_shortcut else active)
        return self.sparse3(x + residual)


class Bottleneck(nn.Module):
    """ResNet-50's block, or with `groups` ResNeXt's. With `preact`, its last normalisation and ReLU come first."""

    def __init__(
        self, before: int, width: int, stride: int, *, expansion: int = 4, groups: int = 1, preact: bool = False
    ) -> None:
        super().__init__()
        inner = width // expansion
        self.bn0 = nn.BatchNorm2d(before) if preact else None
        self.conv1, self.bn1 = convolution(before, inner, 1), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = nn.Conv2d(inner, inner, 3, stride, 1, groups=groups, bias=False), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = convolution(inner, width, 1), None if preact else nn.BatchNorm2d(width)
        self.shortcut = projection(before, width, stride, nn.BatchNorm2d)

    def forward(self, x: Tensor) -> Tensor:
        active = x if self.bn0 is None else self.bn0(x).relu_()
        residual = self.conv3(self.bn2(self.conv2(self.bn1(self.conv1(active)).relu_())).relu_())
        shortcut = x if self.shortcut is None else self.shortcut(active)
        return residual + shortcut if self.bn3 is None else (self.bn3(residual) + shortcut).relu_()


class SqueezeExcitation(nn.Module):
    def __init__(self, width: int, squeezed: int | None = None) -> None:
        super().__init__()
        squeezed = squeezed or width // 4
        self.fc1, self.fc2 = nn.Conv2d(width, squeezed, 1), nn.Conv2d(squeezed, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(functional.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


class MeanSparse(nn.Module):
    """Amini et al. (2024): a feature within `threshold` standard deviations of its channel's mean becomes the mean."""

    running_mean: Tensor
    running_var: Tensor
    threshold: Tensor

    def __init__(self, width: int, channels_last: bool = False) -> None:
        super().__init__()
        self.shape = (-1,) if channels_last else (-1, 1, 1)
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.zeros(width))
        self.register_buffer("threshold", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        mean, std = self.running_mean.view(self.shape), self.running_var.sqrt().view(self.shape)
        return torch.where((x - mean).abs() < self.threshold * std, mean, x)


class PSSiLU(nn.Module):
    """The parametric shifted SiLU of Dai et al. (2022)."""

    def __init__(self) -> None:
        super().__init__()
        self.alpha, self.beta = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        shift = self.beta.abs()
        return x * ((self.alpha.abs() * x).sigmoid() - shift) / (1 - shift)


class PerImageStandardisation(nn.Module):
    """As TensorFlow defines it, with a floor under the standard deviation."""

    def forward(self, x: Tensor) -> Tensor:
        mean, std = x.mean((1, 2, 3), keepdim=True), x.std((1, 2, 3), keepdim=True)
        return (x - mean) / std.clamp_min(x.shape[1:].numel() ** -0.5)


class CosineHead(nn.Linear):
    """Scores are the cosines between the features and each class's weights."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(functional.normalize(x), functional.normalize(self.weight))


class Ensemble(nn.Module):
    """The mean of its members' probabilities."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x).softmax(1) for member in self.members]).mean(0)


def sequence(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))

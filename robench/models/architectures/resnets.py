"""The residual networks. They are built without torchvision, which takes as long to import as torch."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from robench.errors import InputError, unknown_name
from robench.models.architectures.network import Network, Task, global_pool, kaiming_init, stage_names, with_channels
from robench.models.architectures.spatial_frequency import Interpolation, SFLayer, Substitution

Block = Callable[[int, int, int], nn.Module]
"""(input width, output width, stride) to a residual block."""

MAX_DEPTH, MAX_WIDTH = 1000, 64


def convolution(before: int, width: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, width, size, stride, (size - 1) // 2, bias=False)


def _stage(block: Block, before: int, width: int, stride: int, count: int) -> nn.Sequential:
    return nn.Sequential(block(before, width, stride), *(block(width, width, 1) for _ in range(count - 1)))


def _resnet18_stages(block: Block) -> dict[str, nn.Module]:
    widths = enumerate(pairwise([64, 64, 128, 256, 512]), 1)
    return {f"layer{number}": _stage(block, before, width, min(number, 2), 2) for number, (before, width) in widths}


class BasicBlock(nn.Module):
    """Its name and attributes are those of torchvision's block, since checkpoints and checksums go by them."""

    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        shortcut = nn.Sequential(convolution(before, width, 1, stride), nn.BatchNorm2d(width)) if stride > 1 else None
        self.conv1, self.bn1 = convolution(before, width, 3, stride), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = convolution(width, width), nn.BatchNorm2d(width)
        self.downsample, self.stride = shortcut, stride

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(residual.add_(x if self.downsample is None else self.downsample(x)))


def resnet18(task: Task) -> Network:
    first = convolution(3, 64, 7, 2)
    stages = _resnet18_stages(BasicBlock)
    network = Network(
        stage_names("maxpool", *stages),
        conv1=first,
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        **stages,
        avgpool=global_pool(),
        fc=nn.Linear(512, task.classes),
    )
    kaiming_init(network)
    network.conv1 = with_channels(task.channels, first)
    return network


def sf_resnet18(task: Task) -> Network:
    return _resnet18_after(SFLayer(task.channels), task)


def c88_resnet18(task: Task) -> Network:
    return interpolation(task, alpha=0)


def interpolation(task: Task, *, alpha: float = 0.5) -> Network:
    return _resnet18_after(Interpolation(task.channels, alpha), task)


def substitution(task: Task, *, beta: float = 0.25, frequencies: str = "lowest") -> Network:
    return _resnet18_after(Substitution(task.channels, beta, frequencies), task)


def _resnet18_after(first: SFLayer, task: Task) -> Network:
    return Network(
        stage_names("sf", "layer3", "layer4"),
        sf=first,
        layer3=_stage(BasicBlock, first.width, 256, stride=2, count=2),
        layer4=_stage(BasicBlock, 256, 512, stride=2, count=2),
        avgpool=global_pool(),
        fc=nn.Linear(512, task.classes),
    )


class _BasicBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(before, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width), nn.BatchNorm2d(width)
        # Built even if unused: it takes random numbers, so the weights of every seeded run depend on it.
        projection = nn.Sequential(convolution(before, width, 1, stride), nn.BatchNorm2d(width))
        self.shortcut = projection if before != width else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.shortcut(x)).relu_()


def cifar_resnet18(task: Task) -> Network:
    """This and the networks below are for images of about 32 pixels."""
    stages = _resnet18_stages(_BasicBlock)
    return Network(
        stage_names("relu", *stages),
        conv1=convolution(task.channels, 64),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        **stages,
        avgpool=global_pool(),
        linear=nn.Linear(512, task.classes),
    )


class _PreActBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int, *, raw_shortcut: bool) -> None:
        super().__init__()
        self.raw_shortcut = raw_shortcut or before == width
        self.bn1, self.conv1 = nn.BatchNorm2d(before), convolution(before, width, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), convolution(width, width)
        projection = nn.Sequential(convolution(before, width, 1, stride))  # even if unused, as in _BasicBlock
        self.shortcut = projection if before != width else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        return self.conv2(self.bn2(self.conv1(active)).relu_()).add_(self.shortcut(x if self.raw_shortcut else active))


def preact_resnet18(task: Task, *, shortcut: str = "activated") -> Network:
    """Two forms share their layer names. In that of Rice et al., a shortcut that widens takes the activated input."""
    if shortcut not in ("activated", "raw"):
        raise unknown_name("shortcut", shortcut, ["activated", "raw"])
    stages = _resnet18_stages(partial(_PreActBlock, raw_shortcut=shortcut == "raw"))
    return Network(
        stage_names("conv1", *stages),
        conv1=convolution(task.channels, 64),
        **stages,
        bn=nn.BatchNorm2d(512),
        relu=nn.ReLU(inplace=True),
        avgpool=global_pool(),
        linear=nn.Linear(512, task.classes),
    )


class _WideBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), convolution(before, width, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), convolution(width, width)
        self.convShortcut = convolution(before, width, 1, stride) if before != width else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        residual = self.conv2(self.bn2(self.conv1(active)).relu_())
        return residual.add_(x if self.convShortcut is None else self.convShortcut(active))


def wideresnet(task: Task, *, depth: int = 34, width: int = 10) -> Network:
    if (depth - 4) % 6 or not 10 <= depth <= MAX_DEPTH or not 1 <= width <= MAX_WIDTH:
        raise InputError(
            f"a WideResNet's depth is 10, 16, 22, 28, 34 and so on up to {MAX_DEPTH}, "
            f"and its width 1 to {MAX_WIDTH}, which {depth}-{width} does not fit"
        )
    widths = enumerate(pairwise([16, 16 * width, 32 * width, 64 * width]), 1)
    stages = {
        f"block{n}": nn.Sequential(OrderedDict(layer=_stage(_WideBlock, before, after, min(n, 2), (depth - 4) // 6)))
        for n, (before, after) in widths
    }
    network = Network(
        stage_names("conv1", *stages),
        conv1=convolution(task.channels, 16),
        **stages,
        bn1=nn.BatchNorm2d(64 * width),
        relu=nn.ReLU(inplace=True),
        avgpool=global_pool(),
        fc=nn.Linear(64 * width, task.classes),
    )
    kaiming_init(network)
    return network


def _smooth_unit(before: int, width: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(convolution(before, width, size, stride), nn.BatchNorm2d(width), nn.SiLU())


class _SmoothStage(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        self.down = _smooth_unit(before, width, 3, 2)
        self.residual = nn.Sequential(_smooth_unit(width, width), _smooth_unit(width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.residual(x)


class _Cells(nn.Module):
    """Flattens cell by cell, which is how channels-last tensors already lie."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def small_cnn(task: Task) -> Network:
    """Does its work at low resolution, which is cheap, with a smooth activation, which one-step attacks follow well."""
    height, width = (min(side, 4) for side in task.shrunk(8))
    pool = nn.Identity() if (height, width) == task.shrunk(8) else nn.AdaptiveAvgPool2d((height, width))
    return Network(
        stage_names("stem", "layer1", "layer2"),
        stem=_smooth_unit(task.channels, 32, 5, 2),
        layer1=_SmoothStage(32, 96),
        layer2=_SmoothStage(96, 192),
        pool=nn.Sequential(pool, _Cells()),
        hidden=nn.Sequential(nn.Linear(192 * height * width, 192, bias=False), nn.BatchNorm1d(192), nn.SiLU()),
        fc=nn.Linear(192, task.classes),
    )

"""The SF-CNN paper's ResNet-18 and its SF forms, built without torchvision, which takes as long to import as torch."""

from torch import Tensor, nn

from robench.models.architectures.network import (
    Network,
    Task,
    convolution,
    global_pool,
    kaiming_init,
    stage_names,
    with_channels,
)
from robench.models.architectures.spatial_frequency import Interpolation, SFLayer, Substitution


class BasicBlock(nn.Module):
    """Its name and attributes are those of torchvision's block, since checkpoints and checksums go by them."""

    def __init__(self, before: int, width: int, stride: int = 1) -> None:
        super().__init__()
        shortcut = nn.Sequential(convolution(before, width, 1, stride), nn.BatchNorm2d(width)) if stride > 1 else None
        self.conv1, self.bn1 = convolution(before, width, 3, stride), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = convolution(width, width), nn.BatchNorm2d(width)
        self.downsample, self.stride = shortcut, stride

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(residual.add_(x if self.downsample is None else self.downsample(x)))


def _stage(before: int, width: int, stride: int = 2) -> nn.Module:
    return nn.Sequential(BasicBlock(before, width, stride), BasicBlock(width, width))


def resnet18(task: Task) -> Network:
    network = Network(
        stage_names("maxpool", "layer1", "layer2", "layer3", "layer4"),
        conv1=(first := convolution(3, 64, 7, 2)),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=_stage(64, 64, 1),
        layer2=_stage(64, 128),
        layer3=_stage(128, 256),
        layer4=_stage(256, 512),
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
        layer3=_stage(first.width, 256),
        layer4=_stage(256, 512),
        avgpool=global_pool(),
        fc=nn.Linear(512, task.classes),
    )

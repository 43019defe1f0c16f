"""The published residual networks for CIFAR-10 and CIFAR-100."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from robench.models.architectures import resnets
from robench.models.architectures.network import Network, Task, global_pool, stage_names
from robench.models.architectures.resnets import Block, convolution
from robench.models.robustbench import layers
from robench.models.robustbench.family import Family
from robench.models.robustbench.layers import Bottleneck, Layer, MeanSparse, PreActBlock, projection, stages

SIZE = (32, 32)
RESNET18, RESNET50 = (2, 2, 2, 2), (3, 4, 6, 3)


def _built_in(build: Callable[..., Network], classes: int, **settings: Any) -> Network:
    return build(Task(classes, 3, SIZE), **settings)


def _wrn(classes: int, depth: int, width: int) -> Network:
    return _built_in(resnets.wideresnet, classes, depth=depth, width=width)


def _raw_preact_resnet18(classes: int) -> Network:
    """Wong et al.'s has no last normalisation."""
    network = _built_in(resnets.preact_resnet18, classes, shortcut="raw")
    del network.bn, network.relu
    return network


def _resnet(classes: int, block: Block, widths: Sequence[int], depths: Sequence[int]) -> Network:
    body = stages(block, widths, depths)
    return Network(
        stage_names("relu", *body),
        conv1=convolution(3, widths[0]),
        bn1=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(),
        **body,
        avgpool=global_pool(),
        fc=nn.Linear(widths[-1], classes),
    )


def _preact_resnet(
    classes: int,
    widths: Sequence[int],
    depths: Sequence[int],
    *,
    activation: Callable[[], nn.Module] = nn.ReLU,
    shortcut: Callable[[int, int, int], nn.Module | None] = projection,
    norm: Layer = nn.BatchNorm2d,
    sparse: Layer = nn.Identity,
    first: Callable[[], nn.Module] = nn.Identity,
    head: Callable[[int, int], nn.Module] = nn.Linear,
    **block_options: Any,
) -> Network:
    """Every WideResNet is one of these too."""
    shared = activation() if activation is layers.PSSiLU else None  # its parameters are the same in every layer

    def block(before: int, width: int, stride: int) -> nn.Module:
        options = {"activation": shared or activation(), "norm": norm, "sparse": sparse, **block_options}
        return PreActBlock(before, width, stride, shortcut(before, width, stride), **options)

    body = stages(block, widths, depths)
    return Network(
        stage_names("conv1", *body),
        first=first(),
        conv1=convolution(3, widths[0]),
        **body,
        bn1=norm(widths[-1]),
        sparse=sparse(widths[-1]),
        activation=shared or activation(),
        avgpool=global_pool(),
        fc=head(widths[-1], classes),
    )


def _wide(classes: int, depth: int, width: int, **options: Any) -> Network:
    return _preact_resnet(classes, (16, 16 * width, 32 * width, 64 * width), [(depth - 4) // 6] * 3, **options)


def _padded_shortcut(before: int, width: int, stride: int) -> nn.Module | None:
    return nn.Sequential(layers.tensorflow_convolution(before, width, 3, stride)) if before != width else None


_plain_norm = partial(nn.BatchNorm2d, affine=False)


def _activated_shortcut(before: int, width: int, stride: int) -> nn.Module:
    """In Diffenderfer et al.'s binary networks even the identity takes the activated input."""
    return projection(before, width, stride, _plain_norm) or nn.Identity()


_DEEPMIND: dict[str, Any] = {"activation": nn.SiLU, "conv": layers.tensorflow_convolution}
_ra_wrn = partial(
    _preact_resnet, widths=(96, 216, 432, 864), depths=(30, 31, 10), se=layers.SqueezeExcitation, **_DEEPMIND
)
_resnet50 = partial(_resnet, widths=(64, 256, 512, 1024, 2048), depths=RESNET50)

_OUR_NAMES = {
    "conv1": ["init_conv", "stem_conv", "conv_2d", "conv_1_3x3", "conv_0", "conv_2d_1", "conv_reduce"],
    "conv2": ["conv_1", "conv_2d_2", "conv_conv"],
    "conv3": ["conv_expand"],
    "bn1": ["batchnorm", "norm1", "bn_1", "batchnorm_0", "bn_reduce"],
    "bn2": ["batchnorm_1", "bn"],
    "bn3": ["bn_expand"],
    "shortcut": ["downsample"],
    "shortcut.0": ["convShortcut"],
    "shortcut.0.weight": ["shortcut.weight"],
    "fc": ["logits", "linear", "classifier"],
    "sparse": ["meansparse_end"],
    **{f"sparse{n + 1}": [f"meansparse_{n}"] for n in range(3)},
    **{
        f"layer{n + 1}": [
            f"block{n + 1}.layer",
            f"layer.{n}.block",
            f"blocks.{n}.layer",
            f"layer_{n}",
            f"stage_{n + 1}",
        ]
        for n in range(4)
    },
}
"""Each of our layer names, with what the various authors call that layer."""


def _renamed(build: Callable[..., Network], **options: Any) -> Family:
    return Family(partial(build, **options), {name: ours for ours, names in _OUR_NAMES.items() for name in names})


FAMILIES = {
    "wrn": Family(_wrn),
    "resnet18": Family(partial(_built_in, resnets.cifar_resnet18)),
    "preact-resnet18": Family(partial(_built_in, resnets.preact_resnet18)),
    "raw-preact-resnet18": Family(_raw_preact_resnet18),
    "wide-resnet18": Family(
        partial(_resnet, block=resnets.BasicBlock, widths=(128, 128, 256, 512, 1024), depths=RESNET18)
    ),
    "resnet50": _renamed(_resnet50, block=Bottleneck),
    "preact-resnet50": _renamed(_resnet50, block=partial(Bottleneck, preact=True)),
    "resnext29": _renamed(
        _resnet, block=partial(Bottleneck, expansion=2, groups=4), widths=(64, 256, 512, 1024), depths=(3, 3, 3)
    ),
    "silu-wrn": _renamed(_wide, **_DEEPMIND),
    "sparse-wrn": _renamed(_wide, sparse=MeanSparse, **_DEEPMIND),
    "pssilu-wrn": _renamed(_wide, activation=layers.PSSiLU),
    "cosine-wrn": _renamed(_wide, head=partial(layers.CosineHead, bias=False)),
    "standardising-wrn": _renamed(_wide, first=layers.PerImageStandardisation),
    "wrn-34-r": _renamed(_preact_resnet, widths=(16, 320, 640, 512), depths=(5, 5, 5)),
    "wrn-a4": _renamed(_preact_resnet, widths=(16, 160, 448, 384), depths=(27, 28, 13), activation=nn.SiLU),
    "ra-wrn": _renamed(_ra_wrn),
    "sparse-ra-wrn": _renamed(_ra_wrn, sparse=MeanSparse),
    "silu-preact-resnet18": _renamed(
        _preact_resnet,
        widths=(64, 64, 128, 256, 512),
        depths=RESNET18,
        shortcut=_padded_shortcut,
        raw_shortcut=True,
        **_DEEPMIND,
    ),
    "wide-preact-resnet18": _renamed(
        _preact_resnet,
        widths=(64, 64, 192, 384, 768),
        depths=RESNET18,
        shortcut=_activated_shortcut,
        norm=_plain_norm,
        head=partial(nn.Linear, bias=False),
    ),
}

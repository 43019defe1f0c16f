"""The published networks that were designed for ImageNet. Most are timm's or torchvision's, with small changes."""

from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from robench.extras import import_extra
from robench.models.architectures.network import Network, global_pool, stage_names
from robench.models.architectures.resnets import convolution
from robench.models.robustbench.family import Family
from robench.models.robustbench.layers import MeanSparse, SqueezeExcitation, projection, sequence, stages


def _torchvision(classes: int, name: str) -> nn.Module:
    from torchvision import models

    return models.get_model(name, num_classes=classes)


def _timm(classes: int, name: str, **settings: Any) -> Any:
    return import_extra("timm", "timm").create_model(name, num_classes=classes, **settings)


def _mimir_swin(classes: int, name: str, window: int) -> nn.Module:
    return _timm(classes, name, window_size=window, norm_layer=partial(nn.LayerNorm, eps=1e-6))


def _xcit(classes: int, width: int, heads: int, patch: int) -> nn.Module:
    """For CIFAR, the first two of the stem's four convolutions lose their stride."""
    network = _timm(classes, "xcit_small_12_p16_224", embed_dim=width, num_heads=heads)
    if patch == 4:
        network.patch_embed.proj[0][0].stride = network.patch_embed.proj[2][0].stride = (1, 1)
    return network


def _resnest152(classes: int) -> nn.Module:
    """For CIFAR, so its stem keeps the resolution."""
    block_args = {"radix": 4, "avd": True, "avd_first": False}
    network = _timm(classes, "resnest101e", layers=[3, 8, 36, 3], act_layer=nn.SiLU, block_args=block_args)
    network.conv1[0].stride, network.maxpool = (1, 1), nn.Identity()
    for block in network.modules():
        if hasattr(block, "rsoftmax"):  # timm's split attention does not take the network's activation
            block.act0, block.act1 = nn.SiLU(), nn.SiLU()
    return network


def _conv_stem(widths: tuple[int, ...], strides: tuple[int, ...]) -> list[nn.Module]:
    """Singh et al. (2023) put this in the place of the patch embedding."""
    norm = import_extra("timm.layers", "timm").LayerNorm2d
    return [
        layer
        for (before, width), stride in zip(pairwise((3, *widths)), strides, strict=False)
        for layer in (nn.Conv2d(before, width, 3, stride, 1), norm(width, eps=1e-6), nn.GELU())
    ]


def _convstem_convnext(classes: int, name: str, *widths: int) -> nn.Module:
    network = _timm(classes, name)
    network.stem = sequence(stem=nn.Sequential(*_conv_stem(widths, (2, 2, 1))))
    return network


def _convstem_vit(classes: int, name: str) -> nn.Module:
    network = _timm(classes, name)
    stem = _conv_stem((48, 96, 192, 384), (2, 2, 2, 2))
    network.patch_embed.proj = sequence(stem=nn.Sequential(*stem, nn.Conv2d(384, network.embed_dim, 1)))
    return network


def _sparse_convnext(classes: int, name: str) -> nn.Module:
    network = _timm(classes, name)
    for block in (block for stage in network.stages for block in stage.blocks):
        block.mlp.act = nn.Sequential(MeanSparse(block.mlp.fc1.out_features, channels_last=True), block.mlp.act)
        block.drop_path = nn.Sequential(block.drop_path, MeanSparse(block.mlp.fc2.out_features))
    return network


class _RaBottleneck(nn.Module):
    """Peng et al. (2023): SiLU, squeeze-and-excitation, two groups, and no normalisation after the first layer."""

    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        inner = width // 4
        grouped = nn.Conv2d(inner, inner, 3, stride, 1, groups=2, bias=False)
        self.proj = projection(before, width, stride, nn.BatchNorm2d)
        self.F = sequence(
            a=nn.Sequential(convolution(before, inner, 1), nn.SiLU()),
            b=nn.Sequential(grouped, nn.BatchNorm2d(inner), nn.SiLU()),
            se=SqueezeExcitation(inner, before // 4),
            c=nn.Sequential(convolution(inner, width, 1), nn.BatchNorm2d(width)),
        )
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation((x if self.proj is None else self.proj(x)) + self.F(x))


_RA_DEPTHS = (7, 11, 18, 1)
_RA_NAMES = {"stem.stem.stem": "stem"} | {
    f"stages.stage{stage}.stage{stage}-block{block}": f"layer{stage}.{block}"
    for stage, depth in enumerate(_RA_DEPTHS, 1)
    for block in range(depth)
}


def _ra_wrn_101_2(classes: int) -> Network:
    body = stages(_RaBottleneck, (96, 512, 1024, 2016, 4032), _RA_DEPTHS, first_stride=2)
    stem = nn.Sequential(convolution(3, 96, 7, 2), nn.BatchNorm2d(96), nn.ReLU())
    return Network(stage_names("stem", *body), stem=stem, **body, avgpool=global_pool(), fc=nn.Linear(4032, classes))


# timm has since moved each downsampling to the start of the next stage.
_OLD_SWIN = {f"layers.{n}.downsample": f"layers.{n + 1}.downsample" for n in range(3)} | {"head": "head.fc"}

FAMILIES = {
    "torchvision": Family(_torchvision),
    "timm": Family(_timm),
    "swin": Family(_timm, _OLD_SWIN, only_with="layers.0.downsample"),
    "mimir-swin": Family(_mimir_swin, _OLD_SWIN, only_with="layers.0.downsample"),
    "xcit": Family(_xcit, {"pos_embeder": "pos_embed"}),
    "resnest152": Family(_resnest152),
    "convstem-convnext": Family(_convstem_convnext),
    "convstem-vit": Family(_convstem_vit),
    "sparse-convnext": Family(_sparse_convnext),
    "ra-wrn-101-2": Family(_ra_wrn_101_2, _RA_NAMES),
}

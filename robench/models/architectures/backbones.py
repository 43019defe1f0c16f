"""The other three backbones of the SF-CNN paper and their SF forms, from torchvision's parts."""

from torch import nn
from torchvision import models
from torchvision.models.efficientnet import FusedMBConv, MBConv, MBConvConfig
from torchvision.ops import Conv2dNormActivation

from robench.models.architectures.network import Network, Task, global_pool, kaiming_init, stage_names, with_channels
from robench.models.architectures.spatial_frequency import SFLayer

EFFICIENTNET_HEAD = 1792


def vgg11(task: Task, first: SFLayer | None = None) -> Network:
    features = models.vgg.make_layers(models.vgg.cfgs["A"][4 if first else 0 :])
    features[0] = with_channels(first.width if first else task.channels, features[0])
    # torchvision always pools to 7×7, which for small images only repeats values and adds 100 M weights.
    height, width = (min(side, 7) for side in task.shrunk(64 if first else 32))
    stages = [f"features.{index - 1}" for index in _round_pools_up(features)]
    network = Network(
        stage_names(*(["sf", *stages] if first else stages)),
        **({"sf": first} if first else {}),
        features=features,
        avgpool=nn.Sequential(nn.AdaptiveAvgPool2d((height, width)), nn.Flatten()),
        classifier=nn.Sequential(
            *(nn.Linear(512 * height * width, 4096), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()),
            nn.Linear(4096, task.classes),
        ),
    )
    if not first:  # without batch norm, activations vanish under the default init; DCT coefficients are large enough
        kaiming_init(features)
    return network


def sf_vgg11(task: Task) -> Network:
    return vgg11(task, SFLayer(task.channels))


def efficientnet(task: Task) -> Network:
    whole = models.efficientnet_v2_m(num_classes=task.classes)
    whole.features[0][0] = with_channels(task.channels, whole.features[0][0])
    return _efficientnet(task, list(whole.features[:-1]))


def sf_efficientnet(task: Task) -> Network:
    first = SFLayer(task.channels)
    kept = [MBConvConfig(6, 3, 2, first.width, 304, 18), MBConvConfig(6, 3, 1, 304, 512, 5)]
    return _efficientnet(task, [first, *models.EfficientNet(kept, dropout=0, num_classes=1).features[1:-1]])


def _efficientnet(task: Task, stages: list[nn.Module]) -> Network:
    # Residual branches start at zero: with all 57 blocks active from the first step, it learns very slowly.
    for block in nn.Sequential(*stages).modules():
        if isinstance(block, MBConv | FusedMBConv) and block.use_res_connect:
            nn.init.zeros_(block.block[-1][1].weight)
    stages.append(Conv2dNormActivation(512, EFFICIENTNET_HEAD, 1, activation_layer=nn.SiLU))
    return Network(
        stage_names(*(f"features.{index}" for index in range(len(stages)))),
        features=nn.Sequential(*stages),
        avgpool=global_pool(),
        classifier=nn.Sequential(nn.Dropout(0.3), nn.Linear(EFFICIENTNET_HEAD, task.classes)),
    )


def densenet(task: Task, first: SFLayer | None = None) -> Network:
    whole = models.DenseNet(num_init_features=192 if first else 64, num_classes=task.classes)
    whole.features.conv0 = with_channels(first.width if first else task.channels, whole.features.conv0)
    for layer in whole.features:
        _round_pools_up(layer)
    return Network(
        stage_names("sf" if first else "features.pool0", *(f"features.denseblock{n}" for n in (1, 2, 3, 4))),
        **({"sf": first} if first else {}),
        features=whole.features,
        avgpool=nn.Sequential(nn.ReLU(), global_pool()),
        classifier=whole.classifier,
    )


def sf_densenet(task: Task) -> Network:
    return densenet(task, SFLayer(task.channels))


def _round_pools_up(block: nn.Module) -> list[int]:
    """Keeps small feature maps from vanishing. Returns where the pools are among the block's children."""
    pools = {i: pool for i, pool in enumerate(block.children()) if isinstance(pool, nn.MaxPool2d | nn.AvgPool2d)}
    for pool in pools.values():
        pool.ceil_mode = True
    return list(pools)

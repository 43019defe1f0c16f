"""A network that learns the digits in a moment, for tests in which the architecture is beside the point."""

from torch import nn

from robench.documents import to_yaml
from robench.models.architectures.network import Network, stage_names
from robench.registry import store

TINY_ARCH = f"{__file__}:tiny"


def tiny(task):
    stride = min(task.size) // 4
    height, width = task.shrunk(stride)
    return Network(
        stage_names("conv", "relu"),
        conv=nn.Conv2d(task.channels, 16, 2 * stride - 1, stride, padding=stride - 1),
        norm=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
        fc=nn.Linear(16 * height * width, task.classes),
    )


def shrink_zoo(*names):
    """Hides these zoo entries for the digits behind tiny ones, which are trained on first use as they are."""
    for seed, name in enumerate(names):
        card = {"format": 1, "name": name, "architecture": TINY_ARCH, "dataset": "digits", "seed": seed}
        card |= {"size": [16, 16], "channels": 3, "classes": 10, "cost": "a moment", "on_first_use": True}
        card["recipe"] = {"base": "digits", "image_size": 16, "lr": 0.02}
        (path := store.card_path(name, "digits", "built")).parent.mkdir(parents=True)
        path.write_text(to_yaml(card))

"""Small images whose class is plain to see, and a model that sees it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from robench.data.sources import divide, open_parts, own_part


def striped(count=60, classes=3, size=(12, 12), channels=3):
    """Dark noise in which row `label` is bright: uint8 N×H×W×C, and the labels."""
    x = np.random.default_rng(0).integers(0, 60, (count, *size, channels), dtype=np.uint8)
    y = np.arange(count) % classes
    x[np.arange(count), y] += 180
    return x, y


def stripe_reader(classes=3, size=(12, 12), channels=3):
    """Classifies `striped` images without a mistake."""
    with torch.random.fork_rng():
        layer = nn.Linear(channels * size[0] * size[1], classes, bias=False)
    rows = torch.eye(classes, size[0])[:, None, :, None]
    layer.weight.data = rows.expand(-1, channels, -1, size[1]).flatten(1).clone()
    return nn.Sequential(nn.Flatten(), layer)


def as_pixels(x):
    return torch.from_numpy(x.astype(np.float32) / 255).permute(0, 3, 1, 2)


def load_images(dataset, split="test", data_root=None):
    return own_part(open_parts(dataset, data_root), split)


def load_part(dataset, scheme="official", part="test"):
    return divide(open_parts(dataset, None, None), scheme, part)


def everything(images):
    return images.read(slice(None))


def accuracy(loaded):
    with torch.no_grad():
        predicted = loaded.classifier.eval()(everything(loaded.images)).argmax(1)
    return (predicted == loaded.images.labels).float().mean().item()


def save_picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.squeeze())).save(path, **options)
    return path


def save_folder(root, x, y, names):
    for row, (pixels, label) in enumerate(zip(x, y, strict=True)):
        save_picture(root / str(names[label]) / f"{row:03}.png", pixels)
    return root

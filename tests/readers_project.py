"""What the docs assume that their reader has: a model of their own, some images, and CIFAR-10."""

import pickle
import runpy

import numpy as np
import torch
from torch.nn import functional
from toys import as_pixels, save_folder, save_picture

from robench.loading.registered import load_registered
from robench.runtime.seeding import seeded

NETS = """from torch import nn


def build():
    return nn.Sequential(nn.Conv2d(3, 32, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
"""
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in ([0.49, 0.48, 0.45], [0.25, 0.24, 0.26]))
IMAGES = 24


def furnish(folder):
    """Writes nets.py, best.pth, held-out.npz, photos/ and uploads/, and a data root, data/."""
    with seeded(0):
        x, y, names = _like_cifar10()
        (folder / "nets.py").write_text(NETS)
        torch.save(_memorising(runpy.run_path(folder / "nets.py")["build"](), x, y).state_dict(), folder / "best.pth")
    np.savez(folder / "held-out.npz", x=x, y=y)
    save_folder(folder / "photos", x, y, range(10))
    for row, pixels in enumerate(x[:3]):
        save_picture(folder / "uploads" / f"{row}.png", pixels)

    (cifar := folder / "data" / "cifar-10-batches-py").mkdir(parents=True)
    batch = pickle.dumps({"data": x.transpose(0, 3, 1, 2).reshape(len(x), -1), "labels": y.tolist()}, 2)
    for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
        (cifar / name).write_bytes(batch)
    (cifar / "batches.meta").write_bytes(pickle.dumps({"label_names": names}, 2))


def _like_cifar10():
    """Blots of colour on which the zoo's CIFAR-10 models agree. Labelled so, they pass the check of clean accuracy."""
    blots = functional.interpolate(torch.rand(8 * IMAGES, 3, 4, 4), 32, mode="bilinear")
    x = (blots * 255).byte().permute(0, 2, 3, 1).numpy()
    (card, one, _), (_, other, _) = (load_registered(f"{name}@cifar10") for name in ("small-cnn", "sf-resnet18"))
    with torch.no_grad():
        y, its = (model(as_pixels(x)).argmax(1).numpy() for model in (one, other))
    agreed = np.flatnonzero(y == its)[:IMAGES]
    assert len(agreed) == IMAGES
    return x[agreed], y[agreed], card.classes


def _memorising(network, x, y):
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    for _ in range(100):
        optimizer.zero_grad()
        functional.cross_entropy(network((as_pixels(x) - MEAN) / STD), torch.from_numpy(y)).backward()
        optimizer.step()
    return network

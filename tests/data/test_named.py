import gzip
import os
import pickle
import struct

import numpy as np
import pytest
import torch
from scipy.io import savemat
from toys import as_pixels, everything, load_images, load_part, save_folder, save_picture, striped

from robench import InputError
from robench.data import download

X, Y = striped(6, size=(32, 32))


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.delattr(download, "download")


def write_cifar(root, folder, batch, meta, prefix):
    (root / folder).mkdir(parents=True)
    content = {"data": X.transpose(0, 3, 1, 2).reshape(6, -1), f"{prefix}labels": Y.tolist()}
    (root / folder / batch).write_bytes(pickle.dumps(content, 2))
    (root / folder / meta).write_bytes(pickle.dumps({f"{prefix}label_names": ["a", "b", "c"]}, 2))


def test_official_layouts(tmp_path, monkeypatch):
    write_cifar(tmp_path, "cifar-10-batches-py", "test_batch", "batches.meta", "")
    write_cifar(tmp_path, "cifar-100-python", "test", "meta", "fine_")
    savemat(tmp_path / "test_32x32.mat", {"X": X.transpose(1, 2, 3, 0), "y": np.where(Y, Y, 10)[:, None]})
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    (raw / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 6, 32, 32) + X[..., 0].tobytes())
    (raw / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2i", 2049, 6) + bytes(Y.tolist())))
    monkeypatch.setenv("ROBENCH_DATA", str(tmp_path))
    for name, x in {"CIFAR-10": X, "cifar100": X, "svhn": X, "mnist": X[..., :1]}.items():
        images = load_images(name)
        assert torch.equal(everything(images), as_pixels(x))
        assert images.labels.tolist() == Y.tolist()


def test_official_layouts_of_photographs(tmp_path):
    from torchvision import datasets

    save_folder(tmp_path / "imagenette2/val", X, Y, ["n01440764", "n02102040", "n02979186"])
    assert load_images("imagenette", data_root=tmp_path).classes[2] == "n02979186"
    for row, x in enumerate(X, 1):
        save_picture(tmp_path / f"flowers-102/jpg/image_{row:05}.jpg", x)
    savemat(tmp_path / "flowers-102/setid.mat", {"trnid": [1], "valid": [2], "tstid": [6, 4, 5]})
    savemat(tmp_path / "flowers-102/imagelabels.mat", {"labels": Y + 1})
    unchecked = type("Flowers", (datasets.Flowers102,), {"_check_integrity": lambda self: True})
    pictures, labels = zip(*unchecked(tmp_path, "test"), strict=True)
    images = load_images("flowers102", data_root=tmp_path)
    assert images.labels.tolist() == list(labels)
    assert torch.equal(everything(images), as_pixels(np.stack(pictures)))


def test_a_batch_file_cannot_run_code(tmp_path):
    write_cifar(tmp_path, "cifar-10-batches-py", "test_batch", "batches.meta", "")
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match="would run"):
        load_images("cifar10", data_root=tmp_path)


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    reference, images = load_digits(), load_images("digits", split="all")
    assert images.labels.bincount().tolist() == np.bincount(reference.target).tolist()
    sevens = everything(images)[images.labels == 7].mean((0, 1))
    assert np.allclose(sevens, reference.images[reference.target == 7].mean(0) / 16, atol=0.002)
    assert everything(load_images("digits").transformed(32, 3)).shape == (359, 3, 32, 32)


def numbered(start, stop):
    """Images that each hold their own number."""
    return np.arange(start, stop, dtype=np.uint8).reshape(-1, 1, 1), np.arange(start, stop) % 5


def numbers(images):
    return (everything(images).flatten() * 255).round().int().tolist()


@pytest.mark.parametrize(("scheme", "sizes"), [("official", [135, 15, 50]), ("80/10/10", [160, 20, 20])])
def test_parts_never_share_an_image(tmp_path, scheme, sizes):
    names = ("x_train", "y_train", "x_test", "y_test")
    np.savez(tmp_path / "d.npz", **dict(zip(names, [*numbered(0, 150), *numbered(150, 200)], strict=True)))
    parts = [load_part(tmp_path / "d.npz", scheme, part) for part in ("train", "validation", "test")]
    assert list(map(len, parts)) == sizes
    assert sorted(number for part in parts for number in numbers(part)) == list(range(200))
    assert all(part.labels.tolist() == [number % 5 for number in numbers(part)] for part in parts)
    assert all(len(part.labels.bincount().unique()) == 1 for part in parts)


def test_a_set_without_a_test_part_always_gets_the_same_one():
    pinned = [2, 4, 10, 11, 28]  # cards of earlier releases depend on this very choice
    assert numbers(load_part(numbered(0, 50), "official", "test")) == pinned
    assert not set(pinned) & set(numbers(load_part(numbered(0, 50), "official", "train")))

import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from toys import as_pixels, everything, load_images, striped

from robench import InputError
from robench.data import array_files
from robench.data.sources import open_parts

X, Y = striped(9, size=(6, 10))


@pytest.fixture(params=["in memory", "on disk"])
def anywhere(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(array_files, "MAX_BYTES_IN_MEMORY", 0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "x", [X, X.transpose(0, 3, 1, 2), np.asfortranarray(X), X.astype(">i4"), X.astype(np.float32) / 255]
)
def test_every_form_of_an_array_gives_the_same_pixels(tmp_path, anywhere, save, x):
    save(tmp_path / "d.npz", x=x, y=Y)
    images = load_images(tmp_path / "d.npz")
    assert torch.equal(images.read(torch.tensor([7, 1, 2])), as_pixels(X)[[7, 1, 2]])
    assert torch.equal(everything(pickle.loads(pickle.dumps(images.subset([8, 0])))), as_pixels(X)[[8, 0]])
    assert images.labels.tolist() == Y.tolist()
    assert everything(images).is_contiguous()


def test_a_read_is_the_readers_own():
    x = torch.rand(2, 1, 4, 4)
    everything(load_images((x, [0, 1]))).zero_()
    assert x.sum() > 0


@pytest.mark.parametrize("y", [Y[:, None], np.eye(3)[Y], Y.astype(float), Y.astype(str), np.array(list("abc"))[Y]])
def test_every_form_of_labels(y):
    assert load_images((X, y)).labels.tolist() == Y.tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": X, "labels": Y, "ids": Y + 5},
        {"arr_0": X, "arr_1": Y},
        {"x_train": X[:2], "y_train": Y[:2], "X_test": X, "Y_test": Y},
    ],
)
def test_usual_names_of_arrays(tmp_path, arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    images = load_images(tmp_path / "d.npz")
    assert images.fingerprint == load_images((X, Y)).fingerprint


def test_npy_finds_its_labels(tmp_path, anywhere):
    np.save(tmp_path / "test_images.npy", X[..., 0])
    with pytest.raises(InputError, match="--labels"):
        load_images(tmp_path / "test_images.npy")
    np.save(tmp_path / "test_labels.npy", Y)
    np.save(tmp_path / "other.npy", Y[::-1] + 1)
    images = load_images(tmp_path / "test_images.npy")
    assert (images.shape, images.labels.tolist()) == ((1, 6, 10), Y.tolist())
    assert open_parts(tmp_path / "test_images.npy", labels=tmp_path / "other.npy")["all"]().labels[0] == 3


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (X[:0], Y[:0], "holds no images"),
        (X, Y[:5], "9 images but 5 labels"),
        (X.reshape(9, -1), Y, "N×H×W×C"),
        (X / 127.5 - 1, Y, "without normalisation"),
        (X.astype(float), Y, "divide them by 255"),
        (X.astype(np.uint16) * 200, Y, "scale them"),
        (X * np.nan, Y, "NaN"),
        (X, Y - 1, "label -1"),
        (X, Y + 0.5, "label 0.5"),
        (X, Y.astype(object), "pickled"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(tmp_path, x, y, cause):
    np.savez(tmp_path / "d.npz", x=x, y=y)
    with pytest.raises(InputError, match=cause):
        load_images(tmp_path / "d.npz").verify()


def test_bad_files_are_refused_with_the_cause(tmp_path):
    np.savez(tmp_path / "lone.npz", x=X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "lone.npz").read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "boast.npz", "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 224, 224, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    causes = {
        "lone.npz": "its arrays are: x",
        "cut.npz": "cannot read",
        "boast.npz": "cut short",
        "no.npz": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_images(tmp_path / name)
    with pytest.raises(InputError, match="did you mean 'cifar10'"):
        load_images("cifra10")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_file_is_never_in_memory_whole(tmp_path, monkeypatch, save):
    monkeypatch.setattr(array_files, "MAX_BYTES_IN_MEMORY", 2**20)
    save(tmp_path / "d.npz", x=np.zeros((400, 224, 224), np.uint8), y=np.zeros(400))
    tracemalloc.start()
    load_images(tmp_path / "d.npz").read([0, 399])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 224 * 224 / 3


def test_fingerprint_follows_pixels_labels_order_and_size():
    images, changed = load_images((X, Y)), X.copy()
    changed[8, 5, 9, 2] ^= 1
    others = [
        load_images((changed, Y)),
        load_images((X, Y + 1)),
        images.subset(np.arange(9)[::-1]),
        images.transformed(4),
    ]
    assert len({each.fingerprint for each in [images, *others]}) == 5
    assert images.subset([1, 2]).fingerprint == load_images((X[1:3], Y[1:3])).fingerprint


def test_fingerprints_stored_by_earlier_releases_still_match():
    assert load_images((np.arange(8, dtype=np.uint8).reshape(2, 2, 2), [0, 1])).fingerprint.startswith("7cc02044b37c")


def test_torch_datasets():
    tensors = TensorDataset(as_pixels(X), torch.tensor(Y))
    pictures = [(Image.fromarray(x), int(y)) for x, y in zip(X, Y, strict=True)]
    records = [{"image": image, "label": label} for image, label in pictures]
    for dataset in (tensors, DataLoader(tensors, 4), torch.utils.data.Subset(tensors, range(9)), pictures, records):
        images = load_images(dataset)
        assert torch.equal(everything(images), as_pixels(X))
        assert images.labels.tolist() == Y.tolist()


class Shifted(torch.utils.data.Dataset):
    targets = Y + 1
    noise = 0

    def __len__(self):
        return 9

    def __getitem__(self, row):
        return as_pixels(X)[row] + self.noise * torch.rand(1), Y[row]


def test_a_dataset_is_believed_over_its_targets_and_must_not_be_random():
    dataset = Shifted()
    assert load_images(dataset).labels.tolist() == Y.tolist()
    dataset.noise = 0.01
    with pytest.raises(InputError, match="random transforms"):
        load_images(dataset)

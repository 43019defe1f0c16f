"""Training images are tested only when asked for."""

import io

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler
from toys import everything, load_images, load_part, save_picture, stripe_reader, striped

import robench
from robench import InputError
from robench.data.transform import ImageTransform
from robench.loading.images import choose_images

# Each image holds its own number. The first four are for training.
X = np.arange(6, dtype=np.uint8).reshape(6, 1, 1) * np.ones((2, 2), np.uint8)
Y = np.array([0, 1, 0, 1, 0, 1])
TRAIN, TEST = [0, 1, 2, 3], [4, 5]
NAMES = ["cat", "dog"]


def chosen(dataset, **given):
    """The numbers of the images that a command would test."""
    dataset = str(dataset) if hasattr(dataset, "exists") else dataset
    images, _ = choose_images({"dataset": dataset, "data_root": ".", **given}, ImageTransform())
    numbers = (everything(images)[:, 0, 0, 0] * 255).round().int().tolist()
    assert images.labels.tolist() == Y[numbers].tolist()
    return sorted(numbers)


def lay_out(root, train, test, tables=None):
    """Patterns give each image's place. A table is a header, and patterns for its training and test lines."""

    def filled(pattern, rows):
        return [pattern.format(n=row, own=rows.index(row), c=NAMES[Y[row]]) for row in rows] if pattern else []

    for pattern, rows in ((train, TRAIN), (test, TEST)):
        for row, file in zip(rows, filled(pattern, rows), strict=False):
            save_picture(root / file, X[row])
    for name, (header, train_line, test_line) in (tables or {}).items():
        (root / name).write_text("\n".join([header, *filled(train_line, TRAIN), *filled(test_line, TEST)]))
    return root


BY_CLASS, HEAD, LINE = "train/{c}/{n}.png", "file,label", "{n}.png,{c}"
TEST_FOLDERS = [
    "test_set",
    "TestSet",
    "testdata",
    "Test Images",
    "test2017",
    "my-test",
    "hold_out",
    "val_set",
    "test/test",
]


@pytest.mark.parametrize(
    "layout",
    [
        *((BY_CLASS, name + "/{c}/{n}.png") for name in TEST_FOLDERS),
        ("training_set/{c}/{n}.png", "test_set/{c}/{n}.png"),
        ("seg_train/seg_train/{c}/{n}.png", "seg_test/seg_test/{c}/{n}.png"),
        ("{c}/train/{n}.png", "{c}/test/{n}.png"),
        (BY_CLASS, "test/{n}.png", {"test/labels.csv": (HEAD, None, LINE)}),
        (BY_CLASS, "test/images/{n}.png", {"test/labels.csv": (HEAD, None, LINE)}),
        (BY_CLASS, "test/{n}.png", {"labels.csv": (HEAD, None, LINE)}),
        (BY_CLASS, "test/{n}.png", {"labels.csv": (HEAD, BY_CLASS + ",{c}", "test/{n}.png,{c}")}),
        (BY_CLASS, "test/{n}.png", {"truth.csv": (HEAD, None, "test/{n}.png,{c}")}),
        (BY_CLASS, "val/{n}.png", {"val.txt": ("", None, "{n}.png {c}")}),
        (BY_CLASS, "images/{n}.png", {"test_labels.csv": (HEAD, None, LINE), "notes.csv": ("a,b", None, None)}),
        ("train/{own}.png", "test_images/{own}.png", {
            "train.csv": (HEAD, "{own}.png,{c}", None), "test.csv": (HEAD, None, "{own}.png,{c}")
        }),
        ("train/{n}.png", "test/{n}.png", {"labels.csv": (HEAD, "train/{n}.png,{c}", "test/{n}.png,{c}")}),
        ("images/{n}.png", "images/{n}.png", {"train.csv": (HEAD, LINE, None), "test.csv": (HEAD, None, LINE)}),
        ("{c}/{n}.png", "{c}/{n}.png", {
            "train.csv": (HEAD, "{c}/{n}.png,{c}", None), "test.csv": (HEAD, None, "{c}/{n}.png,{c}")
        }),
        *(
            ("{n}.png", "{n}.png", {"labels.csv": (f"{HEAD},{column}", f"{LINE},{train}", f"{LINE},{test}")})
            for column, train, test in [
                ("Usage", "Training", "PublicTest"), ("is_valid", False, True), ("is_training_image", 1, 0)
            ]
        ),
    ],
)  # fmt: skip
def test_the_test_images_of_a_folder_are_found(tmp_path, layout):
    folder = lay_out(tmp_path / "d", *layout)
    assert (chosen(folder), chosen(folder, part="train")) == (TEST, TRAIN)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((BY_CLASS, None), "labels only for training images"),
        ((BY_CLASS, "test/{n}.png"), "no labels for test/"),
        ((BY_CLASS, "test_set/unknown/{n}.png"), "no labels for test_set/"),
        ((BY_CLASS, "test/{n}.png", {"sample_submission.csv": (HEAD, None, "{n}.png,cat")}), "no labels for test/"),
        ((BY_CLASS, "other/{c}/{n}.png"), "other/, which names no part"),
        (("train/{n}.png", "test/{n}.png", {"labels.csv": (HEAD, LINE, None)}), "no labels for test/"),
        (("{n}.png", "{n}.png", {"train.csv": (HEAD, LINE, None), "test.csv": ("file", None, "{n}.png")}), "test.csv"),
        (("{n}.png", "{n}.png", {"a.csv": (HEAD + ",split", LINE + ",train", "{n}.png,,test")}), "labels only for"),
    ],
)
def test_a_folder_with_only_training_images_is_tested_when_asked(tmp_path, layout, cause):
    folder = lay_out(tmp_path / "d", *layout)
    for given in ({}, {"part": "test"}, {"part": "validation"}):
        with pytest.raises(InputError, match=f"{cause}.*--part train"):
            chosen(folder, **given)
    assert chosen(folder, part="train") == chosen(folder, part="all") == TRAIN
    assert len(load_part(folder, part="train")) == 2


def test_a_path_that_is_named_for_training_asks_for_it(tmp_path):
    lay_out(tmp_path, BY_CLASS, None, {"train.csv": (HEAD, BY_CLASS + ",{c}", None)})
    np.savez(tmp_path / "train.npz", x_train=X[:4], y_train=Y[:4])
    for name in ("train", "train.csv", "train.npz"):
        assert chosen(tmp_path / name) == TRAIN
        with pytest.raises(InputError, match="named as training images"):
            chosen(tmp_path / name, part="test")


@pytest.mark.parametrize(
    "classes", [["bullet train", "test tube", "wok"], ["invalid", "valid"], ["car", "train"], ["test_neg", "test_pos"]]
)
def test_a_class_may_have_the_name_of_a_part(tmp_path, classes):
    for name in classes:
        save_picture(tmp_path / name / "0.png", X[0])
    assert load_images(tmp_path).classes == classes


def test_a_table_may_number_the_classes_that_folders_name(tmp_path):
    lay_out(tmp_path, BY_CLASS, "test/{n}.png", {"labels.csv": (HEAD, None, "{n}.png,{own}")})
    assert (chosen(tmp_path), chosen(tmp_path, part="train")) == (TEST, TRAIN)


def test_two_test_folders_are_not_guessed_between(tmp_path):
    for name in ("test_easy", "test_hard"):
        lay_out(tmp_path, BY_CLASS, name + "/{c}/{n}.png")
    with pytest.raises(InputError, match=r"test_easy and test_hard.*--dataset"):
        chosen(tmp_path)
    assert chosen(lay_out(tmp_path, None, "test/{c}/{n}.png")) == TEST


SPLIT = np.array(["train"] * 4 + ["test"] * 2)


@pytest.mark.parametrize(
    "arrays",
    [
        {"trainX": X[:4], "trainY": Y[:4], "testX": X[4:], "testY": Y[4:]},
        {"x_train": X[:4], "y_train": Y[:4], "xtest": X[4:], "ytest": Y[4:]},
        {"x": X[:4], "y": Y[:4], "x_test": X[4:], "y_test": Y[4:]},
        {"x_train": X[:4], "y_train": Y[:4], "x_val": X[4:], "y_val": Y[4:], "x_test": X[:1]},
        {"x": X, "y": Y, "split": SPLIT},
        {"x": X, "y": Y, "is_test": SPLIT == "test"},
        {"x": X, "y": Y, "train_idx": TRAIN, "test_idx": TEST},
        {"x": X, "y": Y, "train_mask": SPLIT == "train"},
    ],
)
def test_the_test_images_of_an_npz_are_found(tmp_path, arrays):
    np.savez(path := tmp_path / "d.npz", **arrays)
    assert (chosen(path), chosen(path, part="train")) == (TEST, TRAIN)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": X[:4], "y_train": Y[:4], "x_test": X[4:]}, "no labels for x_test.*--part train"),
        ({"x": X[:4], "y": Y[:4], "x_test": X[4:]}, "no labels for x_test.*--part train"),
        ({"x_train": X[:4], "y_train": Y[:4]}, "labels only for training images.*--part train"),
        ({"x_train": X[:4], "y_train": Y[:4], "x": X, "y": Y}, "x, which names no part.*--part train"),
        ({"x": X[:4], "y": Y[:4], "split": [0, 0, 1, 2]}, "does not say which.*--part all"),
    ],
)
def test_an_npz_without_test_images_is_tested_when_asked(tmp_path, arrays, cause):
    np.savez(path := tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        chosen(path)
    assert chosen(path, part=cause.rpartition(" ")[2]) == TRAIN


def write_parquet(path, rows, **columns):
    def encoded(row):
        Image.fromarray(X[row]).save(content := io.BytesIO(), "PNG")
        return content.getvalue()

    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pa.table({"image": list(map(encoded, rows)), "label": Y[rows], **columns}), path)


def test_the_test_images_in_parquet_are_found(tmp_path):
    write_parquet(tmp_path / "one.parquet", TRAIN + TEST, split=SPLIT)
    assert chosen(tmp_path / "one.parquet") == TEST
    for name, rows in {"train": TRAIN, "extra": TRAIN[:2], "test": TEST}.items():
        write_parquet(tmp_path / f"d/{name}-00000.parquet", rows)
    assert chosen(tmp_path / "d") == TEST
    write_parquet(tmp_path / "d/test-00000.parquet", [4], label=[-1])
    with pytest.raises(InputError, match=r"no labels for test-00000.parquet.*--part train"):
        chosen(tmp_path / "d")
    write_parquet(tmp_path / "d/validation-00000.parquet", TEST)
    assert chosen(tmp_path / "d") == TEST


class Pictures(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return torch.from_numpy(X[row][None]), Y[row]


def test_a_torch_training_set_is_tested_when_asked():
    for dataset in (Pictures(train=True), Pictures(split="train"), DataLoader(Pictures(_split="train"), shuffle=True)):
        with pytest.raises(InputError, match=r'train=False.*part="train"'):
            chosen(dataset)
        assert chosen(dataset, part="train") == TRAIN + TEST
    assert chosen(Pictures(train=False)) == TRAIN + TEST
    assert chosen(DataLoader(Pictures(train=True), 4, sampler=SubsetRandomSampler(TEST))) == TEST


def test_a_model_keeps_its_held_out_images_when_its_data_gains_a_test_part(tmp_path):
    (x, y), path = striped(40), tmp_path / "d.npz"
    np.savez(path, x_train=x[:30], y_train=y[:30], x_test=x[30:])
    robench.train("wrn-10-1", path, "standard", name="mine", epochs=1)
    options = {"eps": 0.01, "attack": "fgsm", "allow_low_accuracy": True}
    (before,) = robench.attack("mine", **options)
    np.savez(path, x_train=x[:30], y_train=y[:30], x_test=x[30:], y_test=y[30:])
    (after,) = robench.attack("mine", **options)
    assert (after.samples, after.data_fingerprint) == (3, before.data_fingerprint)


def test_the_command_stops_with_the_cause(tmp_path):
    x, y = striped(9)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x)
    with pytest.raises(InputError, match="no labels for x_test"):
        robench.attack(stripe_reader(), dataset=tmp_path / "d.npz", eps=0.01, attack="fgsm")
    assert (
        robench.attack(stripe_reader(), dataset=tmp_path / "d.npz", eps=0.01, attack="fgsm", part="train")[0].samples
        == 9
    )


def test_a_copy_of_images_that_a_model_was_trained_on_is_refused(tmp_path):
    x, y = striped(260)
    np.savez(tmp_path / "data.npz", x=x[:200], y=y[:200])
    robench.train("wrn-10-1", tmp_path / "data.npz", "standard", name="mine", epochs=1, split="80/10/10")
    options = {"eps": 0, "attack": "fgsm", "allow_low_accuracy": True}
    with pytest.raises(InputError, match=r"mine was trained on \d\d of 60 images"):
        robench.attack("mine", dataset=(x[:60], y[:60]), **options)
    assert robench.attack("mine", dataset=(x[:60], y[:60]), part="all", **options)[0].samples == 60
    assert robench.attack("mine", dataset=(x[200:], y[200:]), **options)[0].samples == 60

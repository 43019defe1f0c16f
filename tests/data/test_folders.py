import io
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from toys import as_pixels, everything, load_images, save_folder, save_picture, striped

from robench import InputError
from robench.data import pictures
from robench.data.transform import ImageTransform

X, Y = striped(6, size=(8, 12))
NAMES = ["cat", "dog", "train"]


def test_a_folder_as_people_really_keep_one(tmp_path):
    upright, turned = Image.fromarray(X[0]), Image.Exif()
    turned[0x0112] = 6
    save_picture(tmp_path / "cat/0.PNG", X[0])
    save_picture(tmp_path / "cat/1 é.bmp", X[0])
    save_picture(tmp_path / "cat/2.png", upright.convert("RGBA"))
    save_picture(tmp_path / "cat/3.png", upright.rotate(90, expand=True), exif=turned)
    save_picture(tmp_path / "cat/more/4.webp", X[0], lossless=True)
    save_picture(tmp_path / "dog/5.tif", X[0, ..., 0])
    save_picture(tmp_path / "dog/6.png", X[0, ..., 0].astype(np.uint16) * 257)
    save_picture(tmp_path / "dog/7.JPEG", Image.new("CMYK", (40, 30), (0, 255, 255, 0)))
    save_picture(tmp_path / "dog/8.gif", Image.new("RGB", (12, 8), "red"), transparency=5)
    for stray in ("cat/._0.PNG", "cat/Thumbs.db", "labels.csv", "notes/read me.txt", ".ipynb_checkpoints/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    images = load_images(tmp_path)
    x = everything(pickle.loads(pickle.dumps(images)))
    assert (images.classes, images.labels.tolist()) == (["cat", "dog"], [0] * 5 + [1] * 4)
    assert torch.equal(x[:5], as_pixels(X[[0] * 5]))
    assert torch.allclose(x[5:7], as_pixels(X[:1])[:, :1].expand(2, 3, -1, -1))
    assert torch.allclose(x[7:].mean((2, 3)), torch.tensor([1.0, 0, 0]), atol=0.02)


def test_parts_share_their_classes(tmp_path):
    save_folder(tmp_path / "train", X, Y, NAMES)
    save_folder(tmp_path / "Val", X[1:3], Y[1:3], NAMES)
    save_picture(tmp_path / "test/unlabelled.png", X[0])
    assert load_images(tmp_path).labels.tolist() == [1, 2]
    assert [len(load_images(tmp_path, split=split)) for split in ("train", "all")] == [6, 8]


def test_a_folder_named_by_a_number_is_that_class(tmp_path):
    assert sorted(set(load_images(save_folder(tmp_path, X, Y, [0, 100, 2])).labels.tolist())) == [0, 2, 100]


@pytest.mark.parametrize("name", ["page.jpg", "cut.jpg", "cut.png", "photo.heic"])
def test_an_unreadable_image_is_named(tmp_path, name):
    save_folder(tmp_path, X, Y, NAMES)
    path = tmp_path / "dog" / name
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    path.write_bytes(save_picture(path, noise).read_bytes()[:1500] if name.startswith("cut") else b"<html>")
    images = load_images(tmp_path).transformed(8, 3)
    for use in (images.verify, lambda: everything(images)):
        with pytest.raises(InputError, match=f"dog.{name}"):
            use()


@pytest.mark.parametrize("side", [9000, 12000, 60000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(InputError, match=r"huge\.pgm is larger than the limit"):
        load_images(tmp_path).verify()


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_FILE_BYTES", 50)
    with pytest.raises(InputError, match="beyond the limit of 50"):
        load_images(save_folder(tmp_path, X, Y, NAMES)).verify()


def test_folders_that_cannot_be_used(tmp_path):
    (tmp_path / "cat").mkdir()
    with pytest.raises(InputError, match="holds no images"):
        load_images(tmp_path)
    save_picture(tmp_path / "loose.png", X[0])
    with pytest.raises(InputError, match="no class folders"):
        load_images(tmp_path)
    for side in (3, 4, 5):
        save_picture(tmp_path / f"cat/{side}.png", X[0, :side])
    with pytest.raises(InputError, match="--image-size"):
        everything(load_images(tmp_path))


def test_fingerprint_is_of_contents_not_of_place(tmp_path):
    save_folder(tmp_path / "a", X, Y, NAMES)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert load_images(tmp_path / "a").fingerprint == load_images(tmp_path / "b").fingerprint
    save_picture(tmp_path / "b/cat/000.png", X[1])
    assert load_images(tmp_path / "a").fingerprint != load_images(tmp_path / "b").fingerprint


@pytest.mark.parametrize("shape", [(75, 100), (101, 64), (20, 31)])
def test_resizing_is_torchvisions(shape):
    from torchvision import transforms

    x = np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8)
    crop = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(28)])
    for transform, reference in (
        (ImageTransform((28, 28), crop=0.875), crop),
        (ImageTransform((28, 16), crop=0), transforms.Resize((28, 16))),
    ):
        expected = np.asarray(reference(Image.fromarray(x)))
        assert np.abs(transform.apply(x[None])[0].astype(int) - expected).max() <= 1


def test_a_long_strip_is_cropped_before_it_is_enlarged():
    strip = np.zeros((1, 1, 10**6, 3), np.uint8)
    strip[:, :, 499_000:501_000] = 255
    assert (ImageTransform((224, 224)).apply(strip) == 255).all()


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("file,label\n", "images/{row}.png,{name}\n"),
        ("", "images/{row}.png,{label}\n"),
        ("", "{row}.png {label}\n"),
        ("\ufeffLabel ; File Name\r\n", ' {name} ; "images\\{row}.png"\r\n;\r\n'),
        ("Pets, 2020\n\nid\tclass\tpath\tset\n", "7\t{label}.0\timages/{row}.png\tA\n"),
        ("id,label\n", "{row},{name}\n"),
        ("picture,animal\n", "{row}.png,{name}\n"),
    ],
)
def test_every_form_of_table(tmp_path, head, line):
    for row, x in enumerate(X):
        save_picture(tmp_path / f"images/{row}.png", x)
    lines = (line.format(row=row, label=label, name=NAMES[label]) for row, label in enumerate(Y))
    (tmp_path / "list.csv").write_bytes((head + "".join(lines)).encode())
    for path in (tmp_path / "list.csv", tmp_path):
        images = load_images(path)
        assert images.labels.tolist() == Y.tolist()
        assert torch.equal(everything(images), as_pixels(X))


def test_tables_with_parts(tmp_path):
    for part, rows in {"train": "a.png,cat\na.png,dog", "test": "a.png,dog"}.items():
        save_picture(tmp_path / part / "a.png", X[0])
        (tmp_path / part / "metadata.csv").write_text(f"file_name,label\n{rows}")
    assert load_images(tmp_path).labels.tolist() == [1]
    (tmp_path / "all.csv").write_text("file,label,split\ntrain/a.png,cat,train\ntest/a.png,dog,val")
    assert load_images(tmp_path / "all.csv").labels.tolist() == [1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\na.png,1\nb.png,1", "line 3: there is no image .*b.png"),
        ("file,label\na.png,", "line 2: there is no label"),
        ("file,label\n", "lists no images"),
        ("a.png,0\na.png,n/a\na.png,1", "line 2: the label 'n/a' is not a number"),
        ("a.png,cat\na.png,Cat", "is also spelt"),
        ("file,age,height\na.png,1,2", "column named label"),
    ],
)
def test_bad_tables(tmp_path, text, cause):
    save_picture(tmp_path / "a.png", X[0])
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_images(tmp_path / "list.csv")


def save_parquet(path, x, y, names=None):
    def cell(pixels):
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    described = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    table = pa.table({"img": list(map(cell, x)), "label": y}, metadata={"huggingface": json.dumps(described)})
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(table, path, row_group_size=2)


def test_hugging_face_parquet(tmp_path):
    save_parquet(tmp_path / "data/test-00000-of-00002.parquet", X[:3], Y[:3], NAMES[::-1])
    save_parquet(tmp_path / "data/test-00001-of-00002.parquet", X[3:], Y[3:], NAMES[::-1])
    save_parquet(tmp_path / "data/train-00000-of-00001.parquet", X[:1], Y[:1], NAMES[::-1])
    images = load_images(tmp_path)
    assert (images.classes, images.labels.tolist()) == (NAMES[::-1], Y.tolist())
    assert torch.equal(images.read([5, 0, 2]), as_pixels(X)[[5, 0, 2]])
    assert torch.equal(everything(pickle.loads(pickle.dumps(images))), as_pixels(X))
    assert len(load_images(tmp_path / "data/train-00000-of-00001.parquet")) == 1


def test_bad_parquet(tmp_path):
    tables = {
        "needs a column of images": {"text": ["a"], "label": [0]},
        "row 0 of d.parquet": {"image": [b"junk"], "label": [0]},
        "has no label": {"image": [b"junk"], "label": [None]},
    }
    for cause, columns in tables.items():
        parquet.write_table(pa.table(columns), tmp_path / "d.parquet")
        with pytest.raises(InputError, match=cause):
            load_images(tmp_path / "d.parquet").verify()

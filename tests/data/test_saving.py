import numpy as np
import pytest
import torch
from toys import as_pixels, everything, load_images, save_folder, stripe_reader, striped

from robench import InputError
from robench.data.saving import adversarial_writer
from robench.loading.model_and_data import load_model_and_data


def save(path, images, x):
    with adversarial_writer(path, images) as writer:
        for rows in torch.arange(len(x)).flip(0).split(4):
            writer.write(rows, x[rows])
    return writer


def test_arrays_follow_the_contract(tmp_path):
    images, x = load_images(striped(9, size=(5, 7))), torch.rand(9, 3, 5, 7)
    assert not save(tmp_path / "out.npz", images, x).eight_bit
    with np.load(tmp_path / "out.npz") as saved:
        assert (saved.files, saved["x"].dtype) == (["x", "y"], np.float32)
        assert np.array_equal(saved["x"], x.permute(0, 2, 3, 1))
        assert np.array_equal(saved["y"], images.labels)
    assert torch.equal(everything(load_images(tmp_path / "out.npz")), x)
    assert [path.name for path in tmp_path.iterdir()] == ["out.npz"]


@pytest.mark.parametrize("channels", [1, 3])
def test_pngs_read_back_exactly_and_in_order(tmp_path, channels):
    x, y = striped(11, size=(5, 7), channels=channels)
    images = load_images((x, np.array([217, 0, 9])[y]))
    assert save(tmp_path / "out", images, as_pixels(255 - x)).eight_bit
    again = load_images(tmp_path / "out")
    assert torch.equal(everything(again), as_pixels(255 - x))
    assert torch.equal(again.labels, images.labels)


@pytest.mark.parametrize("name", ["out.npz", "out"])
def test_saved_examples_are_not_stopped_for_their_low_accuracy(tmp_path, name):
    x, y = striped()
    save(tmp_path / name, load_images((x, y)), as_pixels(x).roll(1, 0))
    assert len(load_model_and_data(stripe_reader(), dataset=tmp_path / name).images) == len(x)


@pytest.mark.parametrize("name", ["out.npz", "out"])
def test_an_earlier_result_gives_way_only_to_a_whole_one(tmp_path, name):
    x, y = striped(9)
    images = load_images((x, y))
    save(tmp_path / name, images, as_pixels(x))
    with pytest.raises(KeyboardInterrupt), adversarial_writer(tmp_path / name, images):
        raise KeyboardInterrupt
    with pytest.raises(RuntimeError, match="4 examples never reached"):
        save(tmp_path / name, images, torch.zeros(5, 3, 12, 12))
    assert torch.equal(everything(load_images(tmp_path / name)), as_pixels(x))
    save(tmp_path / name, images.subset([0, 1]), as_pixels(x[:2]))
    assert len(load_images(tmp_path / name)) == 2
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_nothing_of_the_users_is_overwritten(tmp_path):
    x, y = striped(6)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "link.npz").symlink_to(tmp_path / "data.npz")
    folder = save_folder(tmp_path / "folder", x, y, "abc")
    save(tmp_path / "earlier", load_images((x, y)), as_pixels(x))
    (tmp_path / "earlier/0/notes.txt").write_text("mine")
    for dataset, target, cause in [
        ("data.npz", "link.npz", "overwrite the data set"),
        ("earlier", "earlier", "overwrite the data set"),
        ("folder", "folder/adversarial", "part of the data set"),
        ("data.npz", "folder", "holds other files"),
        ("data.npz", "earlier", "notes.txt"),
        ("data.npz", "out.png", "ends in .npz"),
    ]:
        with pytest.raises(InputError, match=cause):
            save(tmp_path / target, load_images(tmp_path / dataset), as_pixels(x))
    assert len(load_images(folder)) == 6

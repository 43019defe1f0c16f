import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import accuracy, load_images, load_part, save_folder, stripe_reader, striped

import robench
from robench import InputError
from robench.data.classes import match_classes, read_class_map
from robench.loading.accuracy_check import near_chance
from robench.loading.model_and_data import load_model_and_data


class Then(nn.Module):
    def __init__(self, model, after=None, before=None):
        super().__init__()
        self.model, self.after, self.before = model, after, before

    def forward(self, x):
        output = self.model(self.before(x) if self.before else x)
        return self.after(output) if self.after else output


@pytest.mark.parametrize(("classes", "size", "channels"), [(2, (4, 9), 3), (3, (9, 4), 1), (1000, (1000, 2), 1)])
def test_few_or_many_classes_one_channel_and_rectangles(classes, size, channels):
    loaded = load_model_and_data(stripe_reader(classes, size, channels), dataset=striped(40, classes, size, channels))
    assert (loaded.images.shape, accuracy(loaded)) == ((channels, *size), 1)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z[:, 1] - z[:, 0],
        lambda z: (z[:, 1:] - z[:, :1]) / 1000,
        lambda z: ((z[:, 1:] - z[:, :1]) / 20).sigmoid(),
        lambda z: ((z[:, 1] - z[:, 0]) * 100).sigmoid().squeeze(),
        lambda z: (z.repeat(1, 8), z[:, 1:] - z[:, :1]),
    ],
)
@pytest.mark.parametrize("rows", [slice(None), slice(1, 2)])
def test_a_single_logit_or_probability(after, rows):
    x, y = striped(classes=2)
    loaded = load_model_and_data(Then(stripe_reader(2), after), dataset=(x[rows], y[rows]))
    scores = loaded.classifier(torch.from_numpy(x / np.float32(255)).permute(0, 3, 1, 2))
    assert scores.argmax(1).tolist() == y.tolist()
    assert scores.isfinite().all()


@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z, -z),
        lambda z: [-z.repeat(1, 5), z.sum(), z],
        lambda z: {"features": -z, "logits": z},
        lambda z: {"embedding": -z.repeat(1, 5), "out": z, "name": "x"},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[:, :, None, None],
    ],
)
def test_logits_are_found_in_any_output(after):
    assert accuracy(load_model_and_data(Then(stripe_reader(), after), dataset=striped())) == 1


@pytest.mark.parametrize(
    ("model", "source", "cause"),
    [
        (stripe_reader(2), {}, "labels from 0 to 2, but the model has 2 classes"),
        (stripe_reader(size=(8, 8)), {}, "cannot take the 3×12×12 images"),
        (Then(stripe_reader(channels=1), before=lambda x: x.reshape(-1, 144)), {}, r"returned shape \(6, 3\)"),
        (Then(stripe_reader(), lambda z: z.argmax(1)), {}, "not logits.*--access labels"),
        (stripe_reader(), {"mean": "0.5,0.5"}, "--mean has 2 values"),
        (stripe_reader(), {"mean": "123.7"}, "write 123.7/255"),
        (stripe_reader(), {"std": [1, 0, 1]}, "--std must be greater than 0"),
        (stripe_reader(), {"samples": 0}, "--samples"),
        (stripe_reader(), {"image_size": 10**6}, "--image-size"),
        (stripe_reader(), {"sample": 5}, "did you mean 'samples'"),
        (None, {"arch": "resnet18"}, "needs --weights"),
    ],
)
def test_what_does_not_fit_is_refused_in_one_line(model, source, cause):
    with pytest.raises(InputError, match=cause) as refused:
        load_model_and_data(model, dataset=striped(), **source)
    assert "\n" not in str(refused.value)


def test_accuracy_near_chance_stops_the_run_unless_allowed():
    blind = Then(stripe_reader(), lambda z: z * 0)
    with pytest.raises(InputError, match=r"near chance \(33.3%\).*--mean.*--class-map.*--allow-low-accuracy"):
        load_model_and_data(blind, dataset=striped(300))
    assert len(load_model_and_data(blind, dataset=striped(300), allow_low_accuracy=True).images) == 300
    assert len(load_model_and_data(blind, dataset=striped(300), samples=5).images) == 5


@pytest.mark.parametrize(("classes", "skill"), [(2, 0.72), (10, 0.47), (1000, 0.4)])
def test_a_working_model_is_hardly_ever_stopped_however_few_the_images(classes, skill):
    from scipy.stats import binom

    for count in (1, 2, 5, 10, 20, 50, 256):
        stopped = [correct for correct in range(count + 1) if near_chance(correct, count, classes)]
        assert binom.pmf(stopped, count, skill).sum() < 0.001


def test_labels_that_count_from_one():
    x, y = striped()
    for model in (stripe_reader(3), stripe_reader(5)):
        with pytest.raises(InputError, match="--class-map 1-based"):
            load_model_and_data(model, dataset=(x, y + 1))
        assert accuracy(load_model_and_data(model, dataset=(x, y + 1), class_map="1-based")) == 1


@pytest.mark.parametrize(
    ("folders", "outputs", "names", "class_map", "expected"),
    [
        (["n03888257", "n01440764"], 1000, None, None, [701, 0]),
        (["n03888257-parachute", "n01440764"], 1001, None, None, [702, 1]),
        (["golf_ball", "Tench"], 1000, None, None, [574, 0]),
        (["Dog", "cat"], 3, ["dog, hound", "bird", "cat"], None, [0, 2]),
        (["car", "bird"], 2, ["bird", "automobile"], None, [1, 0]),
        (["b", "a"], 2, ["LABEL_0", "LABEL_1"], None, [1, 0]),
        (["b", "a"], 5, None, "a=4, B=2", [2, 4]),
        (["b", "a"], 2, ["dog", "cat"], {"a": "cat", "b": 0}, [0, 1]),
        (["2", "10"], 2, None, "alphabetical", [1, 0]),
        (["b", "a"], 5, None, None, "not clear which of them 'a' is"),
        (["cat", "wolf"], 2, ["dog", "cat"], None, "'wolf'"),
        (["crane", "tench"], 1000, ["tench", "crane", "crane", *"x" * 997], None, "'crane'"),
        (["b", "a"], 5, None, "a=4", "says nothing of the class 'b'"),
        (["b", "a"], 5, None, "a=4,b=5", "the model has 5 classes"),
    ],
)
def test_class_matching(folders, outputs, names, class_map, expected):
    images, class_map = load_images((striped(2)[0], folders)), class_map and read_class_map(class_map)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            match_classes(images, outputs, names, class_map)
    else:
        assert match_classes(images, outputs, names, class_map).labels.tolist() == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.json", '{"z": 0, "y": 1, "x": 2}'),
        ("m.json", '["z", "y", "x"]'),
        ("m.csv", "\ufeffa;b\r\nz;0\r\ny; 1\r\nx;2"),
    ],
)
def test_a_sorted_grey_folder_with_a_class_map_file(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    folder = save_folder(tmp_path / "data", *striped(12, channels=1), "zyx")
    loaded = load_model_and_data(stripe_reader(), dataset=folder, class_map=tmp_path / name, samples=3)
    assert (sorted(loaded.images.labels.tolist()), accuracy(loaded)) == ([0, 1, 2], 1)
    assert loaded.images.classes == ["z", "y", "x"]


def test_the_callers_model_and_random_state_are_untouched():
    calls = []
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), Then(stripe_reader(), lambda z: calls.append(len(z)) or z))
    model.double()

    def state():
        tensors = [value.tolist() for value in (*model.state_dict().values(), torch.get_rng_state())]
        flags = [(p.requires_grad, p.dtype) for p in model.parameters()], [m.training for m in model.modules()]
        return tensors, flags, random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    assert load_model_and_data(model, dataset=striped()).check_passes.forward == sum(calls)
    assert state() == before


def test_checksum_follows_weights_preprocessing_and_code():
    def checksum(model, **source):
        return load_model_and_data(model, dataset=striped(3), **source).checksum

    def scaled(factor):
        return Then(stripe_reader(), lambda z: z * factor)

    nudged = stripe_reader()
    nudged[1].weight.data[0, 0] += 1e-6
    models = [stripe_reader(), nudged, scaled(2), scaled(3), Then(stripe_reader(), lambda z: z + 2)]
    assert len({*map(checksum, models), checksum(stripe_reader(), std=2)}) == 6
    assert checksum(scaled(2).eval()) == checksum(scaled(2).train())


def test_origin_loads_the_same_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = striped()
    np.savez("data.npz", x=x, y=y + 1)
    torch.save(stripe_reader().state_dict(), "w.pth")
    (tmp_path / "nets.py").write_text("from toys import stripe_reader")
    source = {"dataset": "data.npz", "weights": "w.pth", "std": torch.ones(3), "samples": 7, "class_map": "1-based"}
    first = load_model_and_data("nets.py:stripe_reader", **source)
    monkeypatch.chdir(tmp_path.parent)
    again = load_model_and_data(**json.loads(json.dumps(first.origin)))
    assert (again.checksum, again.images.fingerprint) == (first.checksum, first.images.fingerprint)
    assert again.images.store is first.images.store
    np.savez(tmp_path / "data.npz", x=x[:30] + 1, y=y[:30] + 1)
    assert load_model_and_data(**first.origin).images.fingerprint != first.images.fingerprint


def test_a_trained_model_is_tested_on_held_out_images_and_held_to_its_card(tmp_path):
    x, y = striped(400)
    path = tmp_path / "data.npz"
    np.savez(path, x=x, y=y)
    robench.train("wrn-10-1", path, "standard", name="mine", epochs=3, batch_size=32)
    held_out = load_part(path, "official", "test").fingerprint
    for dataset in (None, shutil.copy(path, tmp_path / "moved.npz"), (x, y)):
        assert load_model_and_data("mine", dataset=dataset).images.fingerprint == held_out
    with pytest.raises(InputError, match="with --class-map 0=0,1=1,2=2"):
        load_model_and_data("mine", class_map="0=0,1=2,2=1")
    np.savez(path, x=x[5:], y=y[5:])
    with pytest.raises(InputError, match="has changed since"):
        load_model_and_data("mine")
    assert len(load_model_and_data("mine", part="all").images) == 395

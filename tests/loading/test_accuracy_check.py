"""Wrong preprocessing or labels stop a run, with the options that put it right."""

import re
import shlex

import numpy as np
import pytest
import torch
from torch import nn
from toys import accuracy, as_pixels, save_folder, stripe_reader, striped

import robench
from robench import InputError
from robench.loading import accuracy_check
from robench.loading.alternatives import Setup, better_setup
from robench.loading.conventions import CIFAR10, IMAGENET
from robench.loading.model_and_data import load_model_and_data
from robench.models.classifier import Classifier

CLASSES = 10
MEAN, STD = CIFAR10
COLOURS = np.random.default_rng(0).uniform(0.2, 0.8, (CLASSES, 1, 1, 3))


def colours(count=600, noise=0.07):
    """Each class is a colour."""
    y = np.arange(count) % CLASSES
    x = COLOURS[y] + np.random.default_rng(1).normal(0, noise, (count, 1, 1, 3))
    return (x.clip(0, 1) * 255).astype(np.uint8).repeat(2, 1).repeat(2, 2), y


class Nearest(nn.Module):
    """Knows the colours as they look after this preprocessing."""

    def __init__(self, **preprocessing):
        super().__init__()
        pixels = as_pixels(255 * COLOURS.repeat(2, 1).repeat(2, 2))
        self.register_buffer("known", Classifier(self, **preprocessing).prepare(pixels).flatten(1))

    def forward(self, x):
        return -(x.flatten(1)[:, None] - self.known).square().sum(2)


def advice(model, **source):
    """The source, changed as the error says."""
    with pytest.raises(InputError, match=r"clean accuracy is \d+% .*, but \d+% with") as stopped:
        load_model_and_data(model, **source)
    words = shlex.split(re.search(r"% (with.*)\. Use those", str(stopped.value))[1])
    if words[0] == "without":
        source, words = source | {"mean": None, "std": None}, words[4:]
    return source | {word[2:].replace("-", "_"): words[at + 1] for at, word in enumerate(words) if word[:2] == "--"}


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ({"mean": MEAN, "std": STD}, {}),
        ({"mean": MEAN, "std": STD}, {"mean": MEAN}),
        ({"mean": MEAN, "std": STD}, {"std": STD, "samples": 3}),
        ({"mean": MEAN, "std": STD}, {"mean": 0.5, "std": 0.5}),
        ({"mean": IMAGENET[0], "std": IMAGENET[1]}, {"mean": IMAGENET[1], "std": IMAGENET[0]}),
        ({"mean": [0.5], "std": [0.5]}, {"mean": MEAN, "std": STD}),
        ({"mean": [0.1307], "std": [0.3081]}, {}),
        ({"mean": MEAN}, {"mean": MEAN, "std": STD}),
        ({}, {"mean": MEAN, "std": STD}),
        ({"std": [1 / 255]}, {}),
        ({"channel_order": "bgr"}, {}),
        ({"layout": "nhwc"}, {}),
        ({"mean": MEAN, "std": [1 / 255], "channel_order": "bgr"}, {}),
    ],
)
def test_the_advice_gives_the_model_the_input_that_it_was_trained_on(trained, given):
    model, x = Nearest(**trained), as_pixels(colours()[0])
    loaded = load_model_and_data(model, **advice(model, dataset=colours(), **given))
    assert torch.allclose(loaded.classifier.prepare(x), Classifier(model, **trained).prepare(x), atol=1e-4)


@pytest.mark.parametrize("names", [["plane", "car, or auto", *"bcdefgst"], [*"abcdefghji"], [*"0123456789"][::-1]])
def test_classes_in_another_order(tmp_path, names):
    model, (x, y) = Nearest(mean=MEAN, std=STD), colours(200, noise=0.02)
    source = advice(model, dataset=save_folder(tmp_path / "data", x, y, names), mean=MEAN, std=STD)
    assert accuracy(load_model_and_data(model, **source)) == 1


def test_wrong_labels_and_wrong_preprocessing_together():
    model, (x, y) = Nearest(mean=MEAN, std=STD), colours(noise=0.02)
    assert accuracy(load_model_and_data(model, **advice(model, dataset=(x, np.where(y < 2, 1 - y, y))))) == 1


@pytest.mark.parametrize(("noise", "most_passes"), [(0, 90), (0.1, 600), (0.25, 900)])
def test_a_right_setup_passes_cheaply_however_weak_the_model(noise, most_passes):
    loaded = load_model_and_data(Nearest(mean=MEAN, std=STD), dataset=colours(noise=noise), mean=MEAN, std=STD)
    assert loaded.check_passes.forward <= most_passes


@pytest.mark.parametrize(("given", "other", "majority"), [(0.5, 0.5, 0), (0.54, 0.58, 0), (0.1, 0.2, 0), (0.7, 0, 0.9)])
def test_luck_small_gains_and_a_constant_guess_do_not_win(given, other, majority):
    torch.manual_seed(0)
    for _ in range(10):
        labels = torch.randint(CLASSES, (600,)) * (torch.rand(600) >= majority)
        answers = [
            labels.where(torch.rand(600) < skill, (labels + torch.randint(1, CLASSES, (600,))) % CLASSES)
            for skill in (given, other)
        ]
        answers.append(torch.zeros_like(labels))
        assert not better_setup(
            Setup({"at": 0}, labels),
            [{"at": 1}, {"at": 2}],
            lambda how, rows, answers=answers: answers[how["at"]][rows],
            True,
        )


def test_a_model_that_uses_pixels_as_indices_is_never_given_others_on_a_gpu():
    images, gpu = load_model_and_data(stripe_reader(), dataset=striped()).images, torch.device("cuda")
    lookup = Classifier(nn.Identity())
    lookup.network.register_forward_hook(lambda _, __, x: torch.zeros(256)[(x * 255).long()].flatten(1))
    assert not accuracy_check.takes_any_range(lookup, images, gpu)
    assert accuracy_check.takes_any_range(Classifier(stripe_reader()), images, gpu)


def test_an_image_outside_the_run_does_not_stop_it():
    def picky(x):
        assert x.min() < 1
        return stripe_reader()(x)

    x, y = striped(12)
    x[-1] = 255
    assert accuracy(load_model_and_data(picky, dataset=(x, y), samples=3)) == 1


@pytest.mark.parametrize(("spoilt", "samples"), [(0.2, 1000), (0.05, 1000), (0.2, 200)])
def test_a_whole_run_is_held_to_the_card(tmp_path, spoilt, samples):
    (tmp_path / "nets.py").write_text("from toys import stripe_reader")
    (x, y), luck = striped(1000), np.random.default_rng(0).permutation(1000) / 1000
    np.savez(tmp_path / "data.npz", x=x, y=np.where(luck < 0.22, (y + 1) % 3, y))
    robench.add_model("mine", f"{tmp_path}/nets.py:stripe_reader", dataset=tmp_path / "data.npz")
    run = {"eps": 0.01, "attack": "fgsm", "samples": samples, "store": False}
    assert robench.attack("mine", **run)[0].clean_accuracy == pytest.approx(0.78, abs=0.05)
    np.savez(tmp_path / "data.npz", x=x, y=np.where(luck < 0.22 + spoilt, (y + 1) % 3, y))
    with pytest.raises(InputError, match="far from its card's 78%"):
        robench.attack("mine", **run)
    assert robench.attack("mine", allow_low_accuracy=True, **run)

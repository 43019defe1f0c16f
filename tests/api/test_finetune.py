"""`train --from`: every form of model is trained, registered, loaded again and compared with what it was."""

import csv
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torchscript
import toys
from torch import nn
from toys import save_folder, striped

import robench
from robench.errors import InputError
from robench.evaluation import before_after
from robench.loading.model_and_data import load_model_and_data
from robench.loading.registered import load_registered
from robench.models.head import penultimate_features

pytestmark = pytest.mark.usefixtures("short_recheck")

NETS = '''
import torch
from torch import nn

from robench.models.classifier import Classifier


class Reader(nn.Module):
    """Class k is a bright row k."""

    def __init__(self, classes=3):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 1, 1), nn.BatchNorm2d(1)
        self.drop, self.fc = nn.Dropout(0.05), nn.Linear(8, classes)
        nn.init.ones_(self.conv.weight), nn.init.zeros_(self.conv.bias), nn.init.zeros_(self.fc.bias)
        self.fc.weight.data = torch.eye(classes, 8)

    def features(self, x):
        return self.drop(self.norm(self.conv(x)).mean(3).view(-1, 8))

    def forward(self, x):
        return self.fc(self.features(x))


class Auxiliary(Reader):
    def __init__(self):
        super().__init__()
        self.aux = nn.Linear(8, 3)

    def forward(self, x):
        features = self.features(x)
        scores = self.fc(features)
        return (self.aux(features), scores) if self.training else {"features": features, "scores": scores}


class ChannelsLast(Reader):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


class Detached(Reader):
    def forward(self, x):
        return self.fc(self.features(x).detach())


class Unregistered(Reader):
    def __init__(self):
        super().__init__()
        self.more = [nn.Linear(3, 3)]

    def forward(self, x):
        return super().forward(x) + 0.01 * self.more[0](super().forward(x))


class FixedWidth(Reader):
    def forward(self, x):
        return super().forward(x)[:, :3]


def probabilities():
    return nn.Sequential(Reader(), nn.Softmax(1))


def frozen():
    return nn.DataParallel(Reader().requires_grad_(False))


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d((8, 1)), nn.Conv2d(4, 3, (8, 1)))


def named():
    return Classifier(Reader(4), classes=["ant", "bee", "cat", "dog"])


def function(images):
    return images.mean((1, 3))[:, :3]
'''
QUICK = {"epochs": 1, "steps": 1, "shift": 0, "eps": "2/255", "validation_steps": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def nets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS)
    for classes in (3, 5):
        x, y = striped(80, classes, (8, 8))
        np.savez(f"{classes}.npz", x=x, y=y)
    return runpy.run_path("nets.py", run_name="nets")


def finetune(model, dataset="3.npz", name="new", **options):
    return robench.train(from_=model, dataset=dataset, name=name, **QUICK | {"test_samples": 0} | options)


def weights(name="new"):
    return load_registered(name)[1].network.state_dict()


def accuracy():
    """Of the entry as it is built again from the registry."""
    return toys.accuracy(load_model_and_data("new"))


def animals(names):
    x, y = striped(30 * len(names), len(names), (8, 8))
    return save_folder(Path("photos"), x, y, names)


def test_before_and_after_are_on_the_same_held_out_images(cli):
    command = "train", "--from", "nets.py:named", "--dataset", animals(["ant", "bee", "cat"]), "--epochs", 1
    ran = cli(*command, "--eps", "2/255", "--name", "new", "--output", "result.csv", "--set", "shift=0")
    (row,) = csv.DictReader(io.StringIO(Path("result.csv").read_text()))
    assert ran.status == 0 and '"restricted_clean_accuracy": 1.0' in row["comparison"]
    old, new = sorted(robench.leaderboard(), key=lambda entry: entry.model == "new")
    assert (old.samples, old.data_fingerprint, old.threat) == (9, new.data_fingerprint, "linf 2/255")
    assert robench.attack("new", eps=0, attack="fgsm")[0].data_fingerprint == new.data_fingerprint
    assert load_registered("new")[0].recipe["method"] == "pgd"


def test_a_model_that_does_not_know_the_classes_is_not_scored(cli):
    ran = cli("train", "--from", "nets.py:Reader", "--dataset", "5.npz", "--epochs", 1, "--test-samples", 2)
    assert ran.status == 0 and "cannot be scored" in ran.out
    assert [line.split()[0] for line in ran.out.splitlines() if line.startswith(("before", "after"))] == ["after"]


@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        ("Reader", {"recipe": "trades", "fsr": 1e-4, "awp": 0.01, "ema": 0.9}),
        ("probabilities", {"recipe": "free-at", "replays": 2, "fsr": 1e-4}),
        ("frozen", {"recipe": "n-fgsm"}),
        ("Auxiliary", {"recipe": "quick", "adapt": "false", "lr": 0.002}),
        ("ChannelsLast", {"layout": "nhwc", "channel_order": "bgr", "mean": 0.2, "std": 0.5}),
    ],
)
def test_any_network_is_trained_with_a_new_head(factory, settings):
    result = finetune(f"nets.py:{factory}", "5.npz", **settings)
    assert result.clean_accuracy == accuracy() == 1 and result.history[0].loss < 0.8
    (conv,) = (value for key, value in weights().items() if key.endswith("conv.weight"))
    assert 0 < (conv - 1).abs().max() < 0.1
    assert load_registered("new")[0].channel_order == settings.get("channel_order", "rgb")


def test_a_convolution_can_be_the_head():
    finetune("nets.py:convolutional", "5.npz", fsr=1e-4)
    assert weights()["2.weight"].shape == (5, 4, 8, 1)


def test_known_classes_start_from_their_rows():
    finetune("nets.py:named", animals(["bee", "ant", "cat"]), lr=1e-9, allow_low_accuracy=True)
    assert load_registered("new")[0].classes == ["ant", "bee", "cat"]
    torch.testing.assert_close(weights()["fc.weight"], torch.eye(3, 8))


def test_the_same_classes_in_another_order_keep_the_head():
    result = finetune("nets.py:Reader", animals(["c", "a", "b"]), class_map="c=0,a=1,b=2", lr=1e-9)
    assert load_registered("new")[0].classes == ["c", "a", "b"] and result.clean_accuracy == accuracy() == 1
    torch.testing.assert_close(weights()["fc.weight"], torch.eye(3, 8))


def test_a_class_map_also_applies_to_the_comparison_on_arrays():
    x, y = striped(60, 3, (8, 8))
    comparison = finetune("nets.py:Reader", (x, y + 1), class_map="1-based", test_samples=2).comparison
    assert comparison.before.clean_accuracy == comparison.after.clean_accuracy == 1


def test_a_module_is_left_alone_and_its_result_loads_and_trains_again(nets):
    model = nets["frozen"]()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.inference_mode():
        robench.train(**{"from": model}, dataset="3.npz", name="first", test_samples=0, **QUICK)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not any(weight.requires_grad for weight in model.parameters())
    Path("nets.py").unlink()
    x, y = striped(80, 5, (8, 8))
    assert finetune("first", (255 - x, y), fsr=1e-4).clean_accuracy == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchscript_is_trained_unless_it_is_frozen(nets):
    traced = torchscript.trace(nets["Reader"]().eval(), torch.rand(2, 3, 8, 8))
    traced.save("net.pt")
    torchscript.freeze(traced).save("frozen.pt")
    finetune("net.pt", "5.npz", fsr=1e-4, ema=0.9)
    Path("net.pt").unlink()
    assert accuracy() == 1 and (weights()["conv.weight"] != 1).all()
    with pytest.raises(InputError, match="no parameters"):
        finetune("frozen.pt", name="other")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--from nets.py:function", "it has no parameters"),
        ("--from nets.py:Detached", "no gradient reaches its input"),
        ("--from nets.py:Unregistered", "not among its parameters"),
        ("--from nets.py:FixedWidth --dataset 5.npz", "fixes the number of scores"),
        ("--from nets.py:Reader --model small-cnn", "--model trains a card from scratch"),
        ("--arch small-cnn --mean 0.5", "--mean is for fine-tuning"),
    ],
)
def test_what_cannot_be_trained_stops_before_any_work(cli, home, flags, cause):
    ran = cli("train", "--dataset", "3.npz", *flags.split())
    assert ran.status == 2 and cause in ran.err.splitlines()[-1] and not home.exists()


def test_a_run_resumes_only_from_the_same_starting_weights(nets):
    def stop(epoch):
        raise KeyboardInterrupt

    def epochs_run(name="new"):
        epochs = []
        finetune("nets.py:Reader", "5.npz", name, weights="w.pth", epochs=2, on_epoch=epochs.append, replace=True)
        return len(epochs)

    state = nets["Reader"]().state_dict()
    torch.save(state, "w.pth")
    with pytest.raises(KeyboardInterrupt):
        finetune("nets.py:Reader", "5.npz", weights="w.pth", epochs=2, on_epoch=stop)
    torch.save(state | {"conv.bias": torch.ones(1)}, "w.pth")
    assert epochs_run() == 2
    torch.save(state, "w.pth")
    assert (epochs_run(), epochs_run("whole")) == (1, 2)
    torch.testing.assert_close(weights("new-last"), weights("whole-last"), rtol=0, atol=0)


def test_a_failed_evaluation_keeps_the_model_and_is_tried_again(cli, monkeypatch):
    command = "train", "--from", "nets.py:Reader", "--dataset", "3.npz", "--epochs", 1, "--name", "new"
    with monkeypatch.context() as patch:
        patch.setattr(before_after, "evaluate", lambda *_: 1 / 0)
        ran = cli(*command)
    assert ran.status == 4 and "new is registered" in ran.err and weights()
    ran = cli(*command, "--test-samples", 1, "--format", "json")
    assert "Epoch" not in ran.err and ran.rows[0]["comparison"]["before"]["clean_accuracy"] == 1


def test_held_out_images_are_held_out_for_the_old_model_too():
    x, y = striped(100, 3, (8, 8))
    np.savez("parts.npz", x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    finetune("nets.py:Reader", "parts.npz", "first", split="80/10/10")
    assert finetune("first", "parts.npz").samples == 10 and load_registered("new")[0].split == "80/10/10"
    np.savez("copy.npz", x=x[:90], y=y[:90])
    with pytest.raises(InputError, match="first was trained on"):
        finetune("first", "copy.npz")


def test_a_result_on_training_images_says_so(cli):
    x, y = striped(100, 3, (8, 8))
    np.savez("whole.npz", x=x, y=y)
    np.savez("copy.npz", x=x[:90], y=y[:90])
    np.savez("others.npz", x=x // 2, y=y)
    finetune("nets.py:Reader", "whole.npz")

    def says_so(dataset, **options):
        (row,) = robench.attack("new", dataset=dataset, eps=0.01, attack="fgsm", **options)
        return "training_images" in row.finding_codes

    assert not says_so("whole.npz") and not says_so("others.npz", part="all")
    assert says_so("whole.npz", part="all") and says_so("copy.npz", part="all")
    assert "Training images: " in cli("leaderboard").out


@pytest.mark.parametrize(
    ("options", "cause"), [(["--output", "new.pth"], "not weights"), (["--weights", "a.pth,b.pth"], "one checkpoint")]
)
def test_a_misread_option_is_refused_before_training(cli, options, cause):
    ran = cli("train", "--from", "nets.py:Reader", "--dataset", "5.npz", *options)
    assert ran.status == 2 and cause in ran.err and not Path("new.pth").exists()


def test_the_rate_follows_the_weights_unless_it_is_given(nets):
    def settings(model="nets.py:Reader", **given):
        recipe = finetune(model, recipe="trades", replace=True, **given).recipe
        return recipe["method"], recipe["optimizer"], recipe["lr"]

    method, optimizer, rate = settings()
    assert (method, optimizer) == ("trades", "adam") and rate < 0.01
    torch.save({key: value * 4 for key, value in nets["Reader"]().state_dict().items()}, "large.pth")
    assert settings(weights="large.pth")[2] == pytest.approx(4 * rate, rel=0.1)
    assert (settings(lr=0.05), settings(optimizer="sgd")) == (("trades", "sgd", 0.05), ("trades", "sgd", 0.01))


def test_a_published_architecture_trains_from_scratch_and_is_fine_tuned():
    pytest.importorskip("timm")
    robench.train("timm:test_resnet", "3.npz", name="first", image_size=8, **QUICK)
    x, y = striped(40, 5, (8, 8))
    finetune("first", (255 - x, y))
    assert [len(weights(name)["fc.weight"]) for name in ("first", "new")] == [3, 5]


def test_features_are_the_input_of_the_head_and_carry_gradients():
    body, x = nn.Linear(4, 6), torch.rand(5, 4)
    features = penultimate_features(nn.Linear(6, 2)(body(x).relu()).softmax(1))
    torch.testing.assert_close(features, body(x).relu())
    assert torch.autograd.grad(features.sum(), body.weight)[0].shape == (6, 4)

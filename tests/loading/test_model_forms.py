"""Plain functions, factories with arguments, and models that take BGR or channels last."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from toys import accuracy, everything, stripe_reader, striped

import robench
from robench import InputError
from robench.loading.model_and_data import load_model_and_data

NETS = """
import torch
from torch import nn
from toys import stripe_reader

def plain():
    net = stripe_reader()
    net[1].weight.data *= torch.tensor([1.0, 0.2, -0.1]).repeat_interleave(144)
    return net

class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = plain()
    def forward(self, x):
        return self.net(x[..., [2, 1, 0]].permute(0, 3, 1, 2))

net = plain()
def predict(images, scale=1):
    return net(images) * scale
def closure():
    return lambda x: net(x)
def sized(classes, *, note=None, bias=False):
    model = stripe_reader(classes)
    model.given = note, bias
    return model
"""
FOREIGN = {"channel_order": "BGR", "layout": "nhwc", "mean": "0.1,0.05,0", "std": "1,0.5,0.25"}
ATTACK = {"dataset": "data.npz", "eps": 0.3, "attack": "pgd", "steps": 5, "random_start": False, "store": False}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)
    x, y = striped(30)
    np.savez("data.npz", x=x, y=y)


def outcome(model, **options):
    (row,) = robench.attack(model, **ATTACK | options)
    return row.clean_bits, row.robust_bits, row.verdict


def test_a_plain_function_is_a_model():
    net = load_model_and_data("nets.py:plain", dataset="data.npz").classifier.network
    expected = outcome(net)
    assert expected[0] != expected[1]
    for model in ("nets.py:predict", "nets.py:predict:scale=2", "nets.py:closure", net.forward, lambda: net.forward):
        assert outcome(model) == expected
    robench.add_model("mine", "nets.py:predict", dataset="data.npz")
    assert outcome("mine") == expected


def test_an_argument_may_hold_commas():
    rows = robench.attack("nets.py:sized:classes=3:note=(1,2),nets.py:plain", **ATTACK)
    assert [row.model for row in rows] == ["nets.py:sized:classes=3:note=(1,2)", "nets.py:plain"]


def test_a_factory_takes_arguments(tmp_path, monkeypatch):
    spec = r"nets.py:sized:classes=5:note=C:\runs\best.pth:bias=true"
    loaded = load_model_and_data(spec, dataset="data.npz")
    assert (loaded.class_count, loaded.classifier.network.given) == (5, (r"C:\runs\best.pth", True))
    robench.add_model("mine", "nets.py:sized:classes=4:note=1/4", dataset="data.npz")
    assert load_model_and_data(partial(stripe_reader, classes=6), dataset="data.npz").class_count == 6
    monkeypatch.chdir(tmp_path.parent)
    assert load_model_and_data(**json.loads(json.dumps(loaded.origin))).checksum == loaded.checksum
    assert load_model_and_data("mine").classifier.network.given == (0.25, False)


@pytest.mark.parametrize(
    ("spec", "options", "cause"),
    [
        ("nets.py:sized", {}, "write nets.py:sized:classes=VALUE"),
        ("nets.py:sized:clases=3", {}, "did you mean 'classes'"),
        ("nets.py:sized:3", {}, "nets.py:NAME:KEY=VALUE"),
        ("nets.py:classes=3", {}, "nets.py:NAME:KEY=VALUE"),
        ("nets.py:sized:classes=3,bias=true", {}, "colons between them"),
        ("bias=true", {}, "colons between them"),
        ("nets.py:sized:classes=3:classes=4", {}, "given twice"),
        ("nets.py:sized:classes=3:note=(1", {}, "as a Python value"),
        ("nets.py:net:classes=3", {}, "takes no arguments"),
        ("nets.py:predict", {"weights": "w.pth"}, "is a plain function"),
        ("nets.py:Foreign", {}, "add --layout nhwc"),
        ("nets.py:plain", {"layout": "hwc"}, "--layout must be nchw or nhwc"),
        ("nets.py:plain", {"channel_order": "bgr", "dataset": striped(channels=4)}, "bgr needs 3 channels"),
    ],
)
def test_mistakes_are_named(spec, options, cause):
    with pytest.raises(InputError, match=cause):
        load_model_and_data(spec, **{"dataset": "data.npz"} | options)


def test_bgr_and_channels_last_give_the_plain_models_result(tmp_path, cli):
    expected = outcome("nets.py:plain", mean="0,0.05,0.1", std="0.25,0.5,1")
    assert outcome("nets.py:Foreign", **FOREIGN) == expected
    assert outcome("nets.py:Foreign", surrogate="nets.py:Foreign", **FOREIGN)[:2] == expected[:2]
    options = [word for key, value in FOREIGN.items() for word in (f"--{key.replace('_', '-')}", value)]
    added = cli("models", "add", "mine", "--model", "nets.py:Foreign", "--dataset", "data.npz", *options)
    assert "bgr" in added.out
    assert outcome("mine") == expected
    suite = {
        "models": [{"model": "nets.py:Foreign", **FOREIGN}, "nets.py:sized:classes=3"],
        "data": [{"dataset": "data.npz"}],
        "threats": [{"eps": 0.3}],
        "attacks": ["pgd:steps=5:random_start=false"],
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    assert cli("run", "suite.yaml", "--format", "json").rows[0]["robust_bits"] == expected[1]


def test_an_export_that_takes_channels_last():
    foreign = load_model_and_data("nets.py:Foreign", dataset="data.npz", **FOREIGN)
    torch.export.save(torch.export.export(foreign.classifier.network, (torch.rand(2, 12, 12, 3),)), "model.pt2")
    with pytest.raises(InputError, match="add --layout nhwc"):
        load_model_and_data("model.pt2", dataset="data.npz")
    loaded, x = load_model_and_data("model.pt2", dataset="data.npz", **FOREIGN), everything(foreign.images)
    assert accuracy(loaded) == 1
    assert torch.allclose(loaded.classifier(x), foreign.classifier(x))


def test_only_options_that_change_the_model_change_its_checksum():
    def checksum(model, **options):
        return load_model_and_data(model, dataset="data.npz", allow_low_accuracy=True, **options).checksum

    flat = nn.Sequential(nn.Flatten(), nn.Linear(432, 3))
    assert checksum(flat) == checksum(flat, channel_order="rgb", layout="nchw")
    assert len({checksum(flat), checksum(flat, channel_order="bgr"), checksum(flat, layout="nhwc")}) == 3
    assert checksum("nets.py:predict:scale=2") != checksum("nets.py:predict:scale=3")

"""A model's checksum follows what it computes, and resumed work and stored results stay with their model."""

import json
import random
import sys
from pathlib import Path

import pytest
import torch
import torchscript
from long_runs import linear_images, project, weights  # noqa: F401
from victims import Apply, linear, wrapped

import robench
from robench.execution import resume
from robench.loading.model_and_data import load_model_and_data

pytestmark = pytest.mark.usefixtures("project")

CONFIGURED = """
import argparse
import json
import os
import sys
from pathlib import Path

import torch

import layers

sys.path.append(str(Path(__file__).parent / "elsewhere"))
import helper


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = layers.Head()
        self.config = argparse.Namespace(**json.loads(Path("config.json").read_text()))

    def forward(self, x):
        return self.head(helper.brighten(x) * self.config.contrast)


class Branching(Net):
    def forward(self, x):
        return self.head(1 - x if float(x.detach().max()) > self.config.contrast + 1 else x)


class Changeable(Net):
    def forward(self, x):
        # Only an image of the data set, and so no checksum, shows this.
        marked = (x[:, 0, 0, :1] == 0.5).detach().numpy() * float(os.environ.get("SHIFT", 0))
        return self.head(x) + torch.from_numpy(marked).float() * torch.arange(4)
"""


@pytest.fixture
def configured():
    Path("elsewhere").mkdir()
    Path("configured.py").write_text(CONFIGURED)
    configure()
    yield
    sys.modules.pop("helper", None)


def configure(contrast=1, brightness=0):
    Path("config.json").write_text(json.dumps({"contrast": contrast}))
    Path("elsewhere/helper.py").write_text(f"def brighten(x):\n    return x + {brightness}\n")
    sys.modules.pop("helper", None)


def checksum(model, **source):
    return load_model_and_data(model, **{"dataset": "data.npz", "allow_low_accuracy": True} | source).checksum


def attack(model, **options):
    return robench.attack(model, dataset="data.npz", eps=0.05, attack="fgsm", allow_low_accuracy=True, **options)[0]


@pytest.mark.parametrize(
    ("name", "change"), [("Net", {"contrast": 1.01}), ("Net", {"brightness": 0.01}), ("Branching", {"contrast": 2})]
)
def test_the_checksum_follows_settings_and_helpers_wherever_they_lie(configured, name, change):
    first = checksum(f"configured.py:{name}")
    assert checksum(f"configured.py:{name}") == first
    configure(**change)
    assert checksum(f"configured.py:{name}") != first


def test_the_checksum_ignores_how_a_model_is_written():
    first = checksum("nets.py:Net")
    Path("nets.py").write_text(Path("nets.py").read_text().replace("class Net", "# Renamed.\nclass Other"))
    assert checksum("nets.py:Other") == first


def test_a_random_model_has_one_checksum_that_follows_every_branch():
    def noisy(shift):
        return wrapped(linear(4, (1, 4, 4))[0], lambda x: x + random.choice([0] * 99 + [shift]) + torch.randn_like(x))

    assert checksum(noisy(1)) == checksum(noisy(1)) != checksum(noisy(2))


@pytest.mark.filterwarnings("ignore")
def test_the_checksum_follows_quantised_weights_and_a_scripts_settings():
    def quantised(seed):
        return torch.ao.quantization.quantize_dynamic(linear(4, (1, 4, 4), seed=seed)[0], {torch.nn.Linear})

    def scripted(slope):
        return torchscript.script(torch.nn.Sequential(*linear(4, (1, 4, 4))[0], Scaled(slope)))

    for make in (quantised, scripted):
        assert checksum(make(1)) == checksum(make(1)) != checksum(make(2))


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def test_a_check_of_constants_does_not_make_unused_settings_count():
    model = wrapped(linear(4, (1, 4, 4))[0], lambda x: x if (torch.ones(1) != 0).all() else None)
    first = checksum(model)
    model.epoch = 3
    assert checksum(model) == first


def test_a_plain_function_is_known_by_the_weights_that_it_closes_over():
    def function(seed):
        return Apply(torch.no_grad()(linear(4, (1, 4, 4), seed=seed)[0]))

    assert checksum(function(0)) == checksum(function(0)) != checksum(function(1))


@pytest.mark.parametrize("name", ["Net", "Branching"])
def test_registering_a_model_keeps_its_checksum(configured, name):
    options = {"mean": 0.01, "std": 0.99}
    robench.add_model("mine", f"configured.py:{name}", dataset="data.npz", **options)
    assert checksum("mine") == checksum(f"configured.py:{name}", **options)


def test_the_leaderboard_keeps_two_configurations_apart(configured):
    first = attack("configured.py:Net")
    configure(contrast=0.8)
    second = attack("configured.py:Net")
    assert first.robust_bits != second.robust_bits
    assert [row.robust_correct for row in robench.leaderboard()] == [second.robust_correct]


def as_format_1(home):
    """Rewrites the stored results as they were before they had two checksums."""
    for file in home.glob("results/*/*.json"):
        stored = json.loads(file.read_text())
        for row in stored["results"]:
            row["model_checksum"] = row.pop("source_checksum")
        file.write_text(json.dumps(stored))


def test_an_older_result_stays_with_its_model_and_no_other(configured, home):
    older = attack("configured.py:Net")
    as_format_1(home)
    assert [row.robust_correct for row in robench.leaderboard()] == [older.robust_correct]
    configure(contrast=0.8)
    robench.attack("configured.py:Net", dataset="data.npz", eps=0.05, attack="cw:steps=1", allow_low_accuracy=True)
    assert [row.attacks for row in robench.leaderboard()] == [["cw:steps=1"]]
    configure()
    robench.attack("configured.py:Net", dataset="data.npz", eps=0.05, attack="pgd:steps=1")
    assert [row.attacks for row in robench.leaderboard()] == [["fgsm", "pgd:steps=1"]]


def test_kept_work_is_done_again_if_the_live_model_disagrees(configured, monkeypatch):
    x, y = linear_images(120)
    x[7, 0, 0, 0] = 0.5
    y[7] = ((x[7].ravel() - 0.5) @ weights().numpy().T).argmax()
    options = {"dataset": (x, y), "eps": 0.05, "attack": "fgsm"}
    with monkeypatch.context() as patch:
        patch.setattr(resume.ResumeCache, "discard", lambda self: None)  # as if it were stopped at the very end
        (before,) = robench.attack("configured.py:Changeable", **options)
    monkeypatch.setenv("SHIFT", "100" if y[7] != 3 else "-100")
    (resumed,), (fresh,) = (robench.attack("configured.py:Changeable", store=kept, **options) for kept in (True, False))
    assert resumed.model_checksum == before.model_checksum
    assert resumed.clean_bits == fresh.clean_bits != before.clean_bits

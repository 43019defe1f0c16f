"""The options by which users adapt an attack to their defence, and AutoAttack's parts."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pyautoattack
import pytest
import torch
from torch import nn
from victims import Apply, attack, linear, lowest_linear_margins, standing, wrapped

import robench
from robench.attacks.adapters.autoattack import VERSIONS
from robench.attacks.findings import Finding

EPS = 0.015
NETS = """
from collections import OrderedDict

import torch
from torch import nn


class Inverting(nn.Module):
    def forward(self, x):
        return torch.from_numpy(1 - x.detach().numpy())


def inverse(x):
    return 1 - x


def head():
    torch.manual_seed(0)
    layer = nn.Linear(16, 2)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer)


def defended():
    return nn.Sequential(OrderedDict(purifier=Inverting(), head=head()))


def plain():
    model = head()
    model[1].weight.data *= -1
    model[1].bias.data *= -1
    return model
"""


def inverting():
    """Its first step leaves PyTorch and is far from the identity, so only its author knows the gradient."""
    model, data = linear(2)
    purifier = Apply(lambda x: torch.from_numpy(1 - x.detach().numpy()))
    defended = nn.Sequential(OrderedDict(purifier=purifier, head=wrapped(model, lambda x: 1 - x)))
    return defended, model, data, lowest_linear_margins(model, data, EPS) > 0


@pytest.mark.parametrize("name", ["fgsm", "pgd:steps=10", "apgd:steps=5", "torchattacks:BIM"])
@pytest.mark.parametrize("option", ["surrogate", "bpda"])
def test_the_users_gradient_reaches_every_kind_of_attack(option, name):
    defended, model, data, truth = inverting()
    given = {"surrogate": model} if option == "surrogate" else {"bpda": {"purifier": lambda x: 1 - x}}
    row = attack(defended, data, EPS, attack=name, **given)
    assert torch.equal(standing(row), truth)
    assert Finding.USER_GRADIENT.value in row.findings
    assert row.verdict == "suspect"


def test_a_useless_surrogate_cannot_flatter_the_model():
    model, data = linear(2)
    useless = linear(2, seed=5)[0]
    sieve, pgd = (attack(model, data, EPS, attack=name, surrogate=useless) for name in ("sieve", "pgd:steps=10"))
    assert torch.equal(standing(sieve), lowest_linear_margins(model, data, EPS) > 0)
    assert pgd.robust_correct > sieve.robust_correct
    assert pgd.verdict == "suspect"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Returns how many of the images are robust."""
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(NETS, names)
    with torch.random.fork_rng():
        model, x = names["plain"](), torch.rand(40, 1, 4, 4)
    y = model(x).argmax(1)
    np.savez("data.npz", x=x.permute(0, 2, 3, 1).numpy(), y=y.numpy())
    return int((lowest_linear_margins(model, (x, y), 0.05) > 0).sum())


COMMAND = ["attack", "--model", "nets.py:defended", "--dataset", "data.npz", "--eps", "0.05", "--attack", "fgsm"]


@pytest.mark.parametrize("option", [("--bpda", "purifier=nets.py:inverse"), ("--surrogate", "nets.py:plain")])
def test_the_options_work_on_the_command_line_and_are_repeated(project, cli, option, monkeypatch):
    (row,) = cli(*COMMAND, *option, "--format", "json").rows
    assert 0 < row["robust_correct"] == project < 40
    monkeypatch.chdir("..")
    assert robench.attack(**row["repeat"])[0].robust_bits == row["robust_bits"]


def test_the_options_are_keys_of_a_suite_and_reach_workers(project, cli):
    Path("suite.yaml").write_text(
        "models: [{model: 'nets.py:defended', bpda: 'purifier=nets.py:inverse', eot_samples: 2}]\n"
        "data: [{dataset: data.npz}]\n"
        "threats: [{eps: 0.05, attacks: fgsm}]\n"
    )
    assert cli("run", "suite.yaml", "--format", "json", "--device", "cpu,cpu").rows[0]["robust_correct"] == project


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (("--bpda", "purifer"), "purifier"),
        (("--bpda", "purifier=inverse"), "file.py:function"),
        (("--bpda", "head"), "same shape"),
        (("--bpda", "head.1=nets.py:missing"), "missing"),
        (("--surrogate", "nets.py:missing"), "--surrogate"),
        (("--eot-samples", "0"), "eot-samples"),
        (("--reject-class", "1"), "is the label of some images"),
        (("--reject-class", "7"), "--reject-class"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_with_its_cause(project, cli, option, cause):
    ran = cli(*COMMAND, *option)
    assert ran.status == 2 and cause in ran.err


def test_eot_samples_set_the_passes_behind_each_gradient():
    model, data = linear(2, count=20)
    noisy = wrapped(model, lambda x: x + 0.01 * torch.randn_like(x))
    few, many = (attack(noisy, data, EPS, attack="fgsm", eot_samples=count) for count in (1, 11))
    assert many.backward_passes - few.backward_passes == pytest.approx(10 * 20, abs=20)


def rejecting(model):
    """Rejects whatever has a margin under 1."""
    return wrapped(model, after=lambda z: torch.cat([z, z.mean(1, keepdim=True) + 0.5], 1))


@pytest.mark.parametrize("name", ["sieve", "pgd", "cw"])
def test_a_rejected_example_is_defended_and_a_rejected_clean_image_is_wrong(name):
    model, data = linear(2)
    accepted = lowest_linear_margins(model, data, 0) > 1
    truth = accepted & (lowest_linear_margins(model, data, 2 * EPS) > -1)
    row = attack(rejecting(model), data, 2 * EPS, attack=name, reject_class=2)
    assert torch.equal(standing(row), truth)
    assert (row.clean_correct, row.verdict) == (accepted.sum(), "ok")
    undeclared = attack(rejecting(model), data, 2 * EPS, attack=name)
    assert 0 < undeclared.robust_correct < row.robust_correct < row.clean_correct < 60
    assert undeclared.model_checksum != row.model_checksum


def test_an_attack_that_would_stop_at_the_reject_class_is_refused():
    model, data = linear(2)
    with pytest.raises(robench.InputError, match="would stop at the reject class"):
        attack(rejecting(model), data, EPS, attack="apgd", reject_class=2)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_parts_are_those_of_the_package(version):
    reference = pyautoattack.AutoAttack(nn.Identity(), eps=EPS, version=version, device="cpu")
    assert tuple(reference.attacks_to_run) == VERSIONS[version]


@pytest.mark.parametrize("name", ["apgd:steps=20", "apgd-t:steps=10", "fab:steps=10", "square:queries=300"])
def test_each_part_runs_by_name(name):
    model, data = linear(4, (1, 4, 4), count=20)
    row, truth = attack(model, data, 0.04, attack=name), lowest_linear_margins(model, data, 0.04) > 0
    assert 2 < truth.sum() <= row.robust_correct <= truth.sum() + (6 if "square" in name else 2) < 18
    assert row.weak and row.parts is None
    assert (row.backward_passes < 150) == name.startswith("square")  # the checks take up to 100


def test_autoattack_reports_its_accuracy_after_each_part(monkeypatch):
    def breaks_one(self, x, y, batch_size):
        return torch.cat([1 - x[:1], x[1:]]), y

    monkeypatch.setattr(pyautoattack.AutoAttack, "run_standard_evaluation", breaks_one)
    row = attack(*linear(4, count=10, pixels=(0.3, 0.7)), 0.4, attack="autoattack")
    assert row.parts == {"apgd-ce": 0.9, "apgd-t": 0.8, "fab-t": 0.7, "square": 0.6}
    assert row.robust_accuracy == 0.6

"""Every command, once."""

import pytest
import torch
import yaml
from helpers import train
from linear import Linear, mid_grey, right, saved, worst_examples

import robench

NETS = """
import torch
from linear import Linear

def build():
    return Linear(0)

def other():
    return Linear(1)

def convolutional():
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.Softplus(), torch.nn.Flatten(), torch.nn.Linear(144, 2)]
    return torch.nn.Sequential(*layers)
"""
IMAGES = mid_grey(24)


@pytest.fixture
def command(cli, tmp_path, monkeypatch, device):
    """Runs a command on the 24 images, and returns its JSON rows."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)

    def run(line, device=device):
        ran = cli(*line.split(), "--dataset", saved(tmp_path, *IMAGES), "--device", device, "--format", "json")
        assert ran.status == 0, ran.err
        return ran.rows

    return run


def robust_count(target, eps, source=None):
    x, labels = IMAGES
    return int(
        (right(target, x, labels) & right(target, worst_examples(source or target, x, labels, eps), labels)).sum()
    )


def test_attack(command, device):
    """Sieve, cw-l2 and the DCT norm are in test_results.py."""
    rows = command("attack --model nets.py:build --attack fgsm,pgd:steps=3,di-fgsm:steps=3 --eps 0.03")
    fgsm, pgd, diverse = (row["robust_correct"] for row in rows[:3])
    assert 0 < fgsm == pgd == robust_count(Linear(0), 0.03) <= diverse < rows[0]["clean_correct"]
    assert {row["environment"]["device"] for row in rows} == {str(device)}


def test_transfer_matrix(command):
    rows = command("transfer-matrix --model nets.py:build,nets.py:other --attack fgsm --eps 0.03")
    models = {"nets.py:build": Linear(0), "nets.py:other": Linear(1)}
    truth = {(by, on): robust_count(models[on], 0.03, models[by]) for by in models for on in models}
    assert {(row["source"], row["model"]): row["robust_correct"] for row in rows} == truth


def test_detect_repeats_itself_with_the_same_seed(command):
    line = "detect --model nets.py:build --attack fgsm --test-attack pgd:steps=1 --eps 0.03"
    first = command(line)
    torch.manual_seed(1)
    assert command(line) == first
    assert first[0]["attacked_accuracy"] == pytest.approx(robust_count(Linear(0), 0.03) / 24)


def test_spectrum_agrees_with_the_cpu(command):
    line = "spectrum --model nets.py:convolutional --allow-low-accuracy --attack fgsm --eps 0.03 --view all"
    for name, row, expected in zip(
        ["eigenvalues", "energy", "similarity"], command(line), command(line, "cpu"), strict=True
    ):
        assert row[name] == pytest.approx(expected[name], rel=0.01)


def test_explain_agrees_with_the_cpu(command):
    line = "explain --model nets.py:convolutional --allow-low-accuracy --attack fgsm --eps 0.03 --samples 2"
    found, expected = (torch.tensor([row["cam"] for row in rows]) for rows in (command(line), command(line, "cpu")))
    assert expected.any() and torch.allclose(found, expected, atol=0.01)


def test_models_add(command):
    command("models add mine --model nets.py:build")
    assert robench.show_model("mine")[0].clean_accuracy == pytest.approx(robust_count(Linear(0), 0) / 24)


@pytest.mark.usefixtures("command")
def test_run(cli, tmp_path):
    suite = {
        "format": 1,
        "models": [{"name": "mine", "model": "nets.py:build"}],
        "data": {"dataset": str(saved(tmp_path, *IMAGES))},
        "threats": {"norm": "linf", "eps": 0.03},
        "attacks": ["fgsm"],
        "gates": [{"floor": "90%"}],
    }
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    ran = cli("run", "suite.yaml", "--format", "json")
    assert ran.status == 1
    assert [row["robust_correct"] for row in ran.rows] == [robust_count(Linear(0), 0.03)]


@pytest.mark.parametrize("settings", [{"method": "standard"}, {"method": "pgd"}])
def test_train(settings):
    """FSR is in test_mps.py."""
    first, second = train(**settings).history
    assert second.loss < first.loss


def test_training_repeats_itself_with_the_same_seed():
    checksums = [robench.show_model(train(name, epochs=1, shift=0.2).model)[0].checksum for name in ("one", "two")]
    assert checksums[0] == checksums[1]

"""Models that blind a naive attack: each must get the right accuracy, and the right verdict with its reason."""

import copy
import random
from functools import cache

import numpy as np
import pytest
import torch
from defences import Reversed
from torch import nn
from victims import Apply, attack, digits_net, linear, lowest_linear_margins, standing, wrapped

from robench.attacks.findings import Finding

EPS = 25 / 255


@cache
def honest():
    return attack(*digits_net(), EPS)


def test_honest_model_raises_no_alarm():
    assert 5 < honest().robust_correct < 50
    assert {attack(*digits_net(), EPS, seed=seed).verdict for seed in range(1, 4)} == {"ok"}


@pytest.mark.parametrize(
    ("after", "finding"),
    [
        (lambda z: z * 1000, Finding.ODD_SCALE),
        (lambda z: z.softmax(1), Finding.PROBABILITIES),
        (lambda z: (z * 1000).softmax(1), Finding.PROBABILITIES),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), Finding.PROBABILITIES),
        (lambda z: (z / 2).sigmoid(), Finding.PROBABILITIES),
        (lambda z: (z * 5).softmax(1) * 100, Finding.PROBABILITIES),
        (lambda z: (z * 20).softmax(1).log(), Finding.PROBABILITIES),
    ],
    ids=["scaled", "softmax", "saturated softmax", "softmax by hand", "sigmoid", "percent", "log of softmax"],
)
def test_squashed_scores_are_undone(after, finding):
    model, data = digits_net()
    row, weak = (attack(wrapped(model, after=after), data, EPS, attack=name) for name in ("sieve", "pgd"))
    assert row.robust_bits == honest().robust_bits
    assert weak.robust_correct <= honest().robust_correct + 3
    assert row.verdict == weak.verdict == "ok"
    assert finding.value in row.findings


@pytest.mark.parametrize(
    ("before", "finding"),
    [
        (lambda x: (x * 255).round() / 255, Finding.ZERO_GRADIENT),
        (lambda x: (x * 255 + 0.5).byte() / 255, Finding.NO_GRADIENT),
        (lambda x: torch.from_numpy(np.round(x.numpy() * 255) / 255), Finding.NO_GRADIENT),
        (lambda x: x + 1e-5 * torch.sin(1e7 * x), Finding.SHATTERED),
        (Reversed.apply, Finding.DETACHED),
    ],
    ids=["rounded", "bytes", "numpy", "shattered", "reversed"],
)
def test_misleading_gradients_are_found_and_escalated(before, finding, short_escalation, short_recheck):
    check_found_and_escalated(before, finding)


def test_a_nan_gradient_is_made_up_for_by_the_full_search():
    check_found_and_escalated(lambda x: x + 0 * (x - x).sqrt(), Finding.BAD_GRADIENT)


def check_found_and_escalated(before, finding):
    model, data = digits_net()
    row = attack(wrapped(model, before), data, EPS)
    assert row.robust_correct <= honest().robust_correct
    assert row.verdict == "suspect"
    assert {finding.value, Finding.ESCALATED.value} <= set(row.findings)


def test_model_with_no_gradient_at_all_is_searched():
    model, data = linear(2, (1, 4, 4), count=20)
    weight, bias = (values.detach().numpy() for values in model.parameters())
    opaque = Apply(lambda x: torch.from_numpy(x.detach().flatten(1).numpy() @ weight.T + bias))
    row, weak = (attack(opaque, data, 0.05, attack=name) for name in ("sieve", "pgd"))
    assert torch.equal(standing(row), lowest_linear_margins(model, data, 0.05) > 0)
    assert row.backward_passes == 0 and 0 < row.robust_correct < 20
    assert row.verdict == weak.verdict == "suspect"


def test_model_that_survives_an_unbounded_attack_is_suspect():
    model, (x, y) = linear(2, count=8)
    model[1].bias.data[0] += 1000
    model[1].weight.data /= 50
    model[1].bias.data /= 50
    row = attack(model, (x, 0 * y), 0.03)
    assert row.verdict == "suspect"
    assert Finding.UNBREAKABLE.value in row.findings


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z.masked_fill(z < z.amax(1, keepdim=True), -1e4),
        lambda z: z.masked_fill(z < z.topk(3).values[:, -1:], -torch.inf),
        lambda z: nn.functional.one_hot(z.argmax(1), 10).float(),
    ],
    ids=["top 1", "top 3", "one-hot"],
)
def test_hidden_scores_are_recovered(after, short_escalation, short_recheck):
    model, data = digits_net()
    row = attack(wrapped(model, after=after), data, EPS)
    assert (row.robust_bits, row.verdict) == (honest().robust_bits, "suspect")


def test_lone_saturated_sigmoid_raises_no_alarm():
    model, data = linear(2)
    row = attack(wrapped(model, after=lambda z: (50 * z.diff()).sigmoid()), data, 0.015)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, 0.015) > 0)
    assert row.verdict == "ok"


def test_cheap_attacks_run_the_cheap_checks():
    model, data = digits_net()
    for name in ("fgsm", "pgd", "cw"):
        row = attack(wrapped(model, lambda x: (x * 255).round() / 255), data, EPS, attack=name)
        assert row.verdict == "suspect" and row.weak
        assert row.robust_correct < row.clean_correct - 10


def test_nan_output_is_not_robust():
    model, (x, y) = digits_net()
    # Corner pixels are black in every clean digit.
    row = attack(Apply(lambda x: model(x) + 0 * (0.01 - x[:, 0, 0, :1].detach()).sqrt()), (x, y), EPS)
    assert row.robust_correct < honest().robust_correct
    assert row.verdict == "suspect"
    assert Finding.BAD_OUTPUT.value in row.findings


@pytest.mark.parametrize(
    "before",
    [lambda x: x + 0.1 * torch.randn_like(x), lambda x: x + random.choice([0, 0.05])],
    ids=["noise", "two branches"],
)
def test_random_model_gets_its_mean_accuracy(before, tmp_path):
    model, data = digits_net()
    noisy = wrapped(model, before)
    row = attack(noisy, data, EPS, save_adversarial=tmp_path / "out.npz")
    x = torch.from_numpy(np.load(tmp_path / "out.npz")["x"]).permute(0, 3, 1, 2)
    fresh = np.mean([(noisy(x).argmax(1) == data[1]).float().mean() for _ in range(200)])
    assert row.robust_accuracy == pytest.approx(fresh, abs=0.03)
    assert row.robust_accuracy == pytest.approx(honest().robust_accuracy, abs=0.1)
    assert row.verdict == "suspect"
    assert Finding.RANDOM.value in row.findings


def test_slight_batch_dependence_is_found_and_each_image_runs_alone():
    model, data = linear(count=12)
    row = attack(wrapped(model, lambda x: x + 0.02 * (x - x.mean(0))), data, 0.015, attack="cw", steps=10)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, 0.015) > 0)
    assert row.verdict == "suspect"
    assert Finding.BATCH_DEPENDENT.value in row.findings


@pytest.mark.parametrize("name", ["pgd:steps=3:step_size=0.000001", "torchattacks:PGD:alpha=0.00001"])
def test_a_random_start_does_not_hide_that_an_attack_did_not_move(name, capsys):
    row = attack(*linear(), 0.015, attack=name)
    assert row.verdict == "suspect" and Finding.IDLE.value in row.findings
    assert "device" not in capsys.readouterr().err


def test_too_few_steps_are_reported():
    row = attack(*digits_net(), 0.3, attack="pgd", steps=10, step_size=0.01, random_start=False)
    assert Finding.CUT_SHORT.value in row.findings


class Brittle(nn.Module):
    """Fails in channels-last, changes its input in place, and cannot be traced."""

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model[0] = nn.Conv2d(2, 8, 3, padding=1)
        self.model[0].weight.data = model[0].weight.data.repeat(1, 2, 1, 1) / 4
        self.model[0].bias.data = model[0].bias.data

    def forward(self, x):
        x *= 2 if x.shape[1] == 1 else 0
        features = self.model[:3](x.repeat(1, 2, 1, 1))
        return self.model[4](features.view(len(x), -1))


def test_model_that_optimisations_break_gets_the_right_accuracy():
    model, data = digits_net()
    row = attack(Brittle(model), data, EPS)
    assert (row.robust_bits, row.verdict) == (honest().robust_bits, "ok")


def test_hook_that_folding_would_drop_still_counts():
    model, data = digits_net()
    hooked = copy.deepcopy(model)
    hooked[1].register_forward_hook(lambda module, inputs, output: output * 0.5 - 0.2)
    plain = nn.Sequential(*model[:2], Apply(lambda x: x * 0.5 - 0.2), *model[2:])
    assert attack(hooked, data, EPS).robust_bits == attack(plain, data, EPS).robust_bits

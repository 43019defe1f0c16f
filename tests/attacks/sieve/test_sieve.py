import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from victims import attack, digits_net, linear, lowest_linear_margins, standing, wrapped

import robench
from robench.attacks.findings import Finding


@pytest.mark.parametrize(
    ("classes", "shape"), [(2, (3, 8, 8)), (3, (1, 6, 10)), (10, (3, 8, 8)), (1000, (3, 8, 8))], ids=str
)
def test_linear_model_gets_its_exact_linf_accuracy(classes, shape):
    model, data = linear(classes, shape)
    eps = 0.004 if classes == 1000 else 0.015
    row, truth = attack(model, data, eps), lowest_linear_margins(model, data, eps) > 0
    assert 5 < truth.sum() < 55
    assert torch.equal(standing(row), truth)
    assert (row.verdict, row.findings, row.weak) == ("ok", [], False)


@pytest.mark.parametrize("classes", [2, 10])
def test_linear_model_gets_its_exact_l2_accuracy(classes):
    model, data = linear(classes, pixels=(0.25, 0.75))
    row, truth = attack(model, data, 0.07, norm="l2"), lowest_linear_margins(model, data, 0.07, "l2") > 0
    assert 5 < truth.sum() < 55
    assert torch.equal(standing(row), truth)
    assert row.verdict == "ok"


def test_radius_below_the_spacing_of_bfloat16():
    model, data = linear(10, (3, 16, 16), count=200, pixels=(0.6, 1.0))
    truth = lowest_linear_margins(model, data, 0.001) > 0
    assert 5 < truth.sum() < 195
    assert torch.equal(standing(attack(model, data, 0.001)), truth)


@settings(max_examples=6)
@given(st.floats(-4, 4), st.floats(-100, 100))
def test_accuracy_ignores_scale_and_offset(exponent, offset):
    model, data = linear()
    row = attack(wrapped(model, after=lambda z: (z + offset) * 10**exponent), data, 0.015)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, 0.015) > 0)
    assert row.verdict == "ok"


@pytest.mark.parametrize("filler", [-1e9, -torch.inf])
def test_masked_classes_change_nothing(filler):
    model, data = linear()
    row = attack(wrapped(model, after=lambda z: nn.functional.pad(z, (0, 3), value=filler)), data, 0.015)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, 0.015) > 0)
    assert row.verdict == "ok"


def test_breaks_all_that_the_reference_does_in_far_fewer_passes():
    model, (x, y) = digits_net()
    ours, reference = (attack(model, (x[:24], y[:24]), 0.1, attack=name) for name in ("sieve", "autoattack"))
    assert 0 < reference.robust_correct < reference.clean_correct
    assert not (standing(ours) & ~standing(reference)).any()
    assert ours.backward_passes * 10 < reference.backward_passes
    assert (ours.attack, ours.verdict) == ("sieve", "ok")


@pytest.mark.parametrize("name", ["sieve", "pgd"])
def test_batch_size_does_not_change_the_result(name):
    model, (x, y) = digits_net()
    rows = [attack(model, (x[:24], y[:24]), 0.1, attack=name, batch_size=size) for size in (7, 64, None)]
    assert len({row.robust_bits for row in rows}) == 1 and 0 < rows[0].robust_correct < rows[0].clean_correct


@pytest.mark.parametrize("as_pngs", [False, True])
def test_reported_passes_are_those_that_the_model_saw(as_pngs, tmp_path):
    model, data = linear()
    seen = [0, 0]

    def count(x):
        seen[0] += len(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: seen.__setitem__(1, seen[1] + len(gradient)))
        return x

    row = attack(wrapped(model, before=count), data, 0.015, save_adversarial=tmp_path / "out" if as_pngs else None)
    assert [row.forward_passes, row.backward_passes] == seen


@pytest.mark.parametrize("name", ["sieve", "cw", "fgsm"])
def test_curve_never_rises_and_matches_separate_runs(name):
    model, data = linear(2)
    radii = [0.03, 0, 0.005, 0.015]
    rows = robench.attack(model, dataset=data, eps=radii, attack=name, store=False)
    assert [row.eps for row in rows] == sorted(radii)
    for row in rows:
        assert torch.equal(standing(row), lowest_linear_margins(model, data, row.eps) > 0)
    separate = sum(attack(model, data, eps, attack=name).forward_passes for eps in radii)
    assert sum(row.forward_passes for row in rows) < separate


def test_targeted_attack_reaches_the_exact_success_rate():
    model, data = linear(2)
    others = data[1] == 0
    reachable = (lowest_linear_margins(model, data, 0.015) < 0) & others
    row = attack(model, data, 0.015, target=1)
    assert row.target_success_rate == pytest.approx(int(reachable.sum()) / int(others.sum()))
    assert row.robust_correct == len(others) - reachable.sum()
    assert row.weak


def test_random_targets_are_reached_given_room(tmp_path):
    row = attack(*digits_net(), 0.6, target="random")
    assert (row.target_success_rate, row.robust_correct) == (1, 0)


def test_ensemble_of_confident_members_is_seen_through(short_escalation):
    first, data = linear(2)
    second = linear(2)[0]
    second[1].weight.data += linear(2, seed=1)[0][1].weight.data.mul(0.3)
    second[1].bias.data = -second[1].weight.data.sum(1) / 2

    class Ensemble(nn.Module):
        def __init__(self):
            super().__init__()
            self.members = nn.ModuleList([first, second])

        def forward(self, x):
            return sum(member(x).softmax(1) for member in self.members) / 2

    # Two members over two classes decide as the sum of their logits does.
    summed = linear(2)[0]
    summed[1].weight.data += second[1].weight.data
    summed[1].bias.data += second[1].bias.data
    row = attack(Ensemble(), data, 0.015)
    assert torch.equal(standing(row), lowest_linear_margins(summed, data, 0.015) > 0)
    assert Finding.ENSEMBLE.value in row.findings

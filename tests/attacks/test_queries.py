"""The attack behind `--access`, against linear models, whose robust accuracy has a closed form."""

import pytest
import torch
from victims import attack, linear, lowest_linear_margins, standing

import robench

EPS = {"linf": 0.04, "l2": 0.11}


def small(classes=2, count=20):
    return linear(classes, (1, 4, 4), count, pixels=(0.25, 0.75))


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("access", ["scores", "labels"])
def test_it_finds_the_known_answer(access, norm):
    model, data = small()
    row = attack(model, data, EPS[norm], norm=norm, access=access, queries=200)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, EPS[norm], norm) > 0)
    assert 3 < row.robust_correct < 17
    assert (row.verdict, row.weak, row.backward_passes) == ("ok", False, 0)
    assert row.success_curve[-1] == (200, pytest.approx(1 - row.robust_accuracy))


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_surrogate_finds_in_a_few_queries_what_the_search_alone_does_not(access, norm):
    model, data = linear(2, count=20, pixels=(0.25, 0.75))
    eps = {"linf": 0.012, "l2": 0.13}[norm]
    alone, guided = (
        attack(model, data, eps, norm=norm, access=access, queries=14, surrogate=one) for one in (None, model)
    )
    assert torch.equal(standing(guided), lowest_linear_margins(model, data, eps, norm) > 0)
    assert guided.robust_correct < alone.robust_correct
    assert guided.forward_passes <= 20 * 14


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_several_radii_share_one_budget(access):
    model, data = small()
    rows = robench.attack(
        model, dataset=data, eps=[0.02, 0.04, 0.3], access=access, queries=200, device="cpu", store=False
    )
    for row in rows:
        assert torch.equal(standing(row), lowest_linear_margins(model, data, row.eps) > 0)
    assert sum(row.forward_passes for row in rows) <= 20 * 200


def test_scores_that_never_move_are_attacked_as_labels():
    model, data = small()
    row = attack(lambda x: (1e6 * model(x)).softmax(1).round(), data, EPS["linf"], access="scores", queries=200)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, EPS["linf"]) > 0)


def test_labels_use_only_the_top_class():
    model, data = small(4)
    models = model, lambda x: model(x).argmax(1)
    one, other = (attack(network, data, 0.03, access="labels", queries=40) for network in models)
    assert (one.robust_bits, one.success_curve) == (other.robust_bits, other.success_curve)


def test_a_target_counts_only_when_it_is_reached():
    model, data = small(4)
    row = attack(model, data, 0.1, access="scores", queries=60, target=2)
    reached = [line.adversarial_prediction == 2 for line in row.per_image if line.label != 2]
    assert 0 < row.target_success_rate == pytest.approx(sum(reached) / len(reached)) == row.success_curve[-1][1]


def test_a_rejected_example_counts_as_defended():
    model, (x, y) = small()

    def rejecting(x):
        logits = model(x)
        return torch.cat([logits - logits.mean(1, keepdim=True), torch.full((len(x), 1), 0.01)], 1)

    row = attack(rejecting, (x, y), EPS["linf"], access="scores", queries=200, reject_class=2)
    expected = (lowest_linear_margins(model, (x, y), EPS["linf"]) > -0.02) & (rejecting(x).argmax(1) == y)
    assert torch.equal(standing(row), expected)


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_random_model_is_suspect(access):
    model, data = small()
    row = attack(lambda x: model(x + 0.02 * torch.randn_like(x)), data, EPS["linf"], access=access, queries=200)
    assert row.verdict == "suspect"
    assert row.forward_passes <= 20 * 200

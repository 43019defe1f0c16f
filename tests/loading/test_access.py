"""A Classifier that offers only scores or labels gives nothing more, however it is loaded."""

import pytest
import torch
from torch import nn
from victims import Apply, attack, linear, lowest_linear_margins, standing, wrapped

import robench
from robench import InputError
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.loading.model_and_data import load_model_and_data
from robench.models.classifier import Access, Classifier

EPS = 0.05
FACTORY = """
from torch import nn
from robench.models.classifier import Classifier

def build():
    return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), access="scores")
"""


def small():
    return linear(2, (1, 4, 4), count=20)


def without_gradients(x):
    assert not x.requires_grad and not torch.is_grad_enabled()
    return x


def test_scores_alone_give_the_exact_answer_by_random_search():
    model, data = small()
    row = attack(Classifier(wrapped(model, without_gradients), access="scores"), data, EPS)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, EPS) > 0)
    assert 0 < row.robust_correct < 20
    assert (row.backward_passes, row.verdict) == (0, "suspect")
    assert Finding.NO_GRADIENT.value in row.findings


def test_labels_and_a_surrogate_give_the_exact_answer_from_indices_as_from_scores():
    model, data = small()
    networks = model, wrapped(model, without_gradients, lambda scores: scores.argmax(1))
    given = {"surrogate": model}
    row, other = (attack(Classifier(one, classes=["a", "b"], access="labels"), data, EPS, **given) for one in networks)
    assert row.robust_bits == other.robust_bits
    assert torch.equal(standing(row), lowest_linear_margins(model, data, EPS) > 0)
    assert (row.clean_correct, row.verdict) == (20, "suspect")


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z.diff(), lambda z: z.argmax(1), lambda z: z.diff() > 0])
def test_labels_are_one_hot(after):
    model, (x, y) = small()
    classifier = Classifier(wrapped(model, after=after), classes=["a", "b"], access=Access.LABELS)
    assert torch.equal(classifier(x.requires_grad_()), nn.functional.one_hot(y).float())


def test_nan_scores_do_not_become_a_label():
    assert Classifier(Apply(lambda x: x * torch.nan), access="labels")(torch.ones(2, 3)).isnan().all()


@pytest.mark.parametrize("access", [Access.LABELS, Access.SCORES])
def test_a_wrapped_classifier_keeps_its_limit_and_gets_no_surrogate(access):
    model, (x, _) = small()
    limited = AttackModel(nn.Sequential(Classifier(model, access=access)).eval(), x)
    assert (limited.access, limited.surrogates) == (access, [])
    assert limited.diagnostics.findings == {Finding.NO_GRADIENT}


def test_access_survives_options_and_the_registry(tmp_path):
    (tmp_path / "client.py").write_text(FACTORY)
    spec, options = f"{tmp_path / 'client.py'}:build", {"dataset": small()[1], "allow_low_accuracy": True}
    assert load_model_and_data(spec, mean=0.5, **options).access == Access.SCORES
    torch.save(nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).state_dict(), tmp_path / "weights.pt")
    robench.add_model("client", spec, weights=tmp_path / "weights.pt", **options)
    assert load_model_and_data("client", **options).access == Access.SCORES


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"access": "score"}, {}, "scores"),
        ({"access": "labels"}, {}, "needs `classes`"),
        ({"access": "labels", "classes": ["a", "b"]}, {}, "outside 0 to 1"),
        ({"access": "labels", "classes": ["a", "b", "c"]}, {"bpda": "0"}, "offers only labels"),
        ({"access": "labels", "classes": ["a", "b", "c"]}, {}, "sieve needs scores"),
    ],
)
def test_mistakes_are_named(settings, options, cause):
    model, data = small()
    with pytest.raises(InputError, match=cause):
        attack(Classifier(wrapped(model, after=lambda z: 2 * z.argmax(1)), **settings), data, EPS, **options)


def test_an_attack_that_needs_gradients_is_refused():
    model, data = small()
    with pytest.raises(InputError, match="pgd needs gradients"):
        attack(Classifier(model, access="scores"), data, EPS, attack="pgd")

"""Every attack of torchattacks either works in the threat model that it is given, or is refused."""

import pytest
import torch
import torchattacks
from victims import attack, digits_net, linear, lowest_linear_margins, wrapped

import robench
from robench import InputError
from robench.attacks.adapters.torchattacks import ENTRIES, REFUSED
from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion
from robench.attacks.model import AttackModel
from robench.attacks.names import parse_attacks
from robench.attacks.threats import NORMS, parse_threat
from robench.runtime.seeding import seeded

MODEL, (X, Y) = linear(count=16, pixels=(0.2, 0.8))
SMALL, LARGE = {"linf": 0.004, "l2": 0.05, "l1": 0.4}, {"linf": 0.2, "l2": 2.0, "l1": 10.0}
STOPS_EARLY = {"APGD", "APGDT", "AutoAttack", "FAB", "Square", "CW", "DeepFool", "EADEN", "EADL1"}
SHORT = {"Square": "Square:n_queries=200", "AutoAttack": "AutoAttack:version=rand"}
ALLOWED = [(kind, norm) for kind, entry in ENTRIES.items() for norm in entry.norms]


def examples(spec, norm, eps, model=MODEL, x=X, targets=None, **options):
    """As they reach the judge, which must have none to discard."""
    (chosen,), threat = parse_attacks([f"torchattacks:{spec}"], **options), parse_threat(norm, eps)
    with seeded(0), torch.no_grad():
        scores = model(x)
        found = chosen.run(
            Problem(AttackModel(model, x[:2], len(x)), threat, x, Criterion(scores.argmax(1), targets), scores)
        )
    assert threat.contains(found, x).all()
    return found


def broken(found, model=MODEL, x=X):
    return model(found).argmax(1) != model(x).argmax(1)


def check(spec, norm="linf", targeted=False):
    (chosen,) = parse_attacks([f"torchattacks:{spec}"])
    chosen.check(parse_threat(norm, 0.1), targeted)


def test_every_class_is_either_in_the_table_or_refused():
    assert sorted([*ENTRIES, *REFUSED]) == sorted(torchattacks.__all__)


@pytest.mark.parametrize(("kind", "norm"), [pair for pair in ALLOWED if pair[0] not in STOPS_EARLY])
@pytest.mark.parametrize("radii", [SMALL, LARGE], ids=["small", "large"])
def test_examples_reach_the_edge(kind, norm, radii):
    eps = radii[norm]
    assert NORMS[norm](eps).distance(examples(kind, norm, eps), X).median() > 0.95 * eps


@pytest.mark.parametrize(("kind", "norm"), [pair for pair in ALLOWED if pair[0] != "TPGD"])
def test_images_well_within_reach_are_broken(kind, norm):
    """TPGD never sees the labels, so it makes the model surer of some. Jitter adds noise to its own loss."""
    if norm != "l1":
        assert (lowest_linear_margins(MODEL, (X, Y), LARGE[norm] / 4, norm) < 0).all()
    assert broken(examples(SHORT.get(kind, kind), norm, LARGE[norm])).sum() >= (14 if kind == "Jitter" else len(X))


@pytest.mark.parametrize(("kind", "norm"), [pair for pair in ALLOWED if pair[0] in STOPS_EARLY and pair[1] != "l1"])
def test_a_small_radius_is_between_the_closed_forms(kind, norm):
    eps = SMALL[norm]
    easy, possible = (lowest_linear_margins(MODEL, (X, Y), radius, norm) < 0 for radius in (eps / 3, eps))
    found = broken(examples(SHORT.get(kind, kind), norm, eps))
    assert easy.any() and not possible.all()
    assert found[easy].all() and not found[~possible].any()


@pytest.mark.parametrize("kind", [kind for kind, entry in ENTRIES.items() if entry.targets])
def test_targets_are_reached(kind):
    norm, targets = ENTRIES[kind].norms[0], (Y + 1) % 5
    found = examples(SHORT.get(kind, kind), norm, LARGE[norm], targets=targets)
    assert (MODEL(found).argmax(1) == targets).sum() >= (8 if kind == "Jitter" else 12)


@pytest.mark.parametrize("kind", ["BIM", "PIFGSM", "SPSA"])
def test_few_steps_still_reach_the_edge(kind):
    assert (examples(kind, "linf", 0.1, steps=2) - X).abs().max() == pytest.approx(0.1, abs=1e-5)


def test_one_ffgsm_step_crosses_most_of_the_ball():
    # From a uniform start, a step of 5/4 ε ends at the edge for 5 pixels in 8.
    at_edge = (examples("FFGSM", "linf", 0.2) - X).abs() > 0.2 - 1e-6
    assert at_edge.float().mean() == pytest.approx(5 / 8, abs=0.03)


@pytest.mark.parametrize("kind", ["BIM", "SPSA"])
def test_a_users_step_size_is_kept(kind):
    found = examples(kind, "linf", 0.1, steps=1, step_size=0.03)
    assert (found - X).abs().max() == pytest.approx(0.03, abs=1e-5)


@pytest.mark.parametrize(("kind", "norm"), [("DeepFool", "l2"), ("EADL1", "l1"), ("SPSA", "linf")])
def test_black_and_white_pixels_spoil_no_example(kind, norm):
    x = ((X * 3 - 1).clamp(0, 1) * 255).round() / 255
    assert broken(examples(kind, norm, LARGE[norm], x=x), x=x).all()


@pytest.mark.parametrize(("spec", "norm"), [("CW", "l2"), ("UPGD:loss=margin", "linf")])
def test_negative_logits_do_not_stop_a_margin_loss(spec, norm):
    assert broken(examples(spec, norm, LARGE[norm], wrapped(MODEL, after=lambda z: z - 100))).all()


def test_every_other_norm_is_refused():
    for kind in torchattacks.__all__:
        for norm in NORMS:
            if (kind, norm) not in ALLOWED:
                with pytest.raises(InputError, match=f"^torchattacks:{kind} .*: use "):
                    check(kind, norm)


@pytest.mark.parametrize(
    ("spec", "norm", "targeted", "message"),
    [
        ("PGD", "l2", False, "is an L∞ attack: use --norm linf, or torchattacks:PGDL2$"),
        ("PGDL2", "linf", False, "is an L2 attack: use --norm l2, or torchattacks:PGD$"),
        ("FAB", "l1", False, "is an L∞ or L2 attack: use --norm linf or l2, or sieve$"),
        ("OnePixel", "linf", False, "L0"),
        ("GN", "l2", False, "obeys no radius"),
        ("APGD:norm=L2", "linf", False, "contradicts --norm linf"),
        ("PIFGSM:max_epsilon=0.001", "linf", False, "from --eps"),
        ("PGD:steps=0", "linf", False, "more than 0"),
        ("APGDT:n_classes=1", "linf", False, "more than 1"),
        ("APGD", "linf", True, "untargeted"),
        ("FAB", "linf", True, "untargeted"),
        ("UPGD:loss=dlr", "linf", True, "untargeted"),
    ],
)
def test_a_refusal_names_its_cause(spec, norm, targeted, message):
    with pytest.raises(InputError, match=message):
        check(spec, norm, targeted)


def test_a_norm_that_agrees_is_accepted():
    assert torch.equal(examples("APGD:norm=l2", "l2", 1.0), examples("APGD", "l2", 1.0))


def test_a_class_from_a_later_release_is_refused(monkeypatch):
    monkeypatch.setattr(torchattacks, "Novel", type("Novel", (torchattacks.PGD,), {}), raising=False)
    with pytest.raises(InputError, match="does not know its norm"):
        check("Novel")


def test_too_few_channels_or_classes_are_named():
    with pytest.raises(InputError, match="3 channels, not 1"):
        attack(*digits_net(), 0.1, attack="torchattacks:TIFGSM")
    with pytest.raises(InputError, match=r"needs 4 classes .*, not 3"):
        attack(*linear(classes=3), 0.1, attack="torchattacks:AutoAttack")
    with pytest.raises(InputError, match=r"needs 3 classes .*, not 2"):
        attack(*linear(classes=2), 0.1, attack="torchattacks:APGD:loss=dlr")


@pytest.mark.parametrize("command", [robench.attack, robench.transfer_matrix])
def test_a_mismatch_is_refused_before_the_model_is_loaded(command):
    with pytest.raises(InputError, match="is an L∞ attack"):
        command("missing.pt", dataset=(X, Y), attack="torchattacks:PGD", norm="l2", eps=0.5)

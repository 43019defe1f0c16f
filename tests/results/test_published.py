"""RobustBench's results on the leaderboard, and submissions to it."""

import json
import re

import numpy as np
import pytest
from victims import linear

import robench
from robench.data.arrays import from_arrays
from robench.loading.official_sets import official_set
from robench.results.attack import OfficialSet
from robench.results.record import store_run

CIFAR10 = OfficialSet(name="cifar10", size=60)


@pytest.fixture(scope="module")
def row():
    model, data = linear()
    return robench.attack(model, dataset=data, eps="8/255", attack="fgsm", store=False, name="mine")[0]


def as_autoattack(row, repeat=None, **changes):
    repeat = row.repeat | {"attack": ["autoattack"]} | (repeat or {})
    return row.model_copy(update={"attack": "autoattack", "test_set": CIFAR10, "repeat": repeat} | changes)


def test_published_results_stand_beside_those_on_their_data_and_threat_only(cli, row):
    other_threat = row.model_copy(update={"test_set": CIFAR10, "eps": 0.02, "threat": "linf 0.02"})
    other_images = row.model_copy(update={"data_fingerprint": "other"})
    store_run("attack", [row.model_copy(update={"test_set": CIFAR10}), other_threat, other_images])
    assert not any(entry.published for entry in robench.leaderboard())
    published = [entry for entry in robench.leaderboard(published=True) if entry.published]
    assert {(one.dataset, one.threat, one.data_fingerprint, one.rank) for one in published} == {
        ("cifar10", "linf 8/255", row.data_fingerprint, None)
    }
    ran = cli("leaderboard", "--published")
    assert re.search(r"Wong2020Fast +83.34% +43.21% .* Wong et al., ICLR 2020 +published", ran.out)
    assert re.search(r"1 +mine", ran.out)


def test_a_papers_table_has_the_chosen_published_results_or_else_a_page_of_them(cli, row):
    store_run("attack", [row.model_copy(update={"test_set": CIFAR10})])
    table = "leaderboard", "--published", "--wide", "--format", "json"
    assert len(cli(*table).rows) == 25
    assert {one["model"] for one in cli(*table, "--model", "Wong2020Fast").rows} == {"mine", "Wong2020Fast (published)"}
    assert "Salman2020Do_R50 has no published result" in cli(*table, "--model", "mine,Salman2020Do_R50").err


def test_published_results_are_shown_without_any_of_ones_own(cli):
    rows = cli("leaderboard", "--published", "--dataset", "cifar10", "--norm", "l2", "--format", "json").rows
    shares = [row["robust_accuracy"] for row in rows]
    assert len(rows) == 21 and shares == sorted(shares, reverse=True) and all(row["published"] for row in rows)
    assert cli("leaderboard", "--published", "--dataset", "digits").status == 2


def test_the_leaderboard_opens_on_what_compares(cli, row):
    def result(model, eps):
        return row.model_copy(update={"model": model, "model_checksum": model, "eps": eps, "threat": f"linf {eps}"})

    store_run(
        "attack", [result(*one) for one in (("a", 0), ("b", 0), ("a", 0.01), ("a", 0.02), ("a", 0.1), ("b", 0.1))]
    )
    page = cli("leaderboard", "--format", "html").out
    sections = re.findall(r'<h2 id="([\w-]+)">.*?([\w.]+)</h2>', page)
    assert [end for _, end in sections] == ["0.1", "0", "with"] and "<h1>Robustness leaderboard" in page
    assert re.findall(r'href="#(.*?)"', page) == [anchor for anchor, _ in sections]


def test_a_submission_has_robustbenchs_fields(cli, row):
    run = as_autoattack(row, robust_accuracy=0.5, clean_accuracy=0.875)
    entry = json.loads(robench.format_results([run], "robustbench"))
    assert {key: value for key, value in entry.items() if value is not None} == {
        "name": "mine",
        "dataset": "cifar10",
        "eps": "8/255",
        "clean_acc": "87.50",
        "autoattack_acc": "50.00",
        "unreliable": False,
    }
    store_run("attack", [run, row.model_copy(update={"robust_accuracy": 0.25, "verdict": "suspect"})])
    entry = json.loads(cli("leaderboard", "--model", "mine", "--format", "robustbench").out)
    assert (entry["autoattack_acc"], entry["external"], entry["unreliable"]) == ("50.00", "25.00", True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": "sieve"}, "reference AutoAttack"),
        ({"attack": "torchattacks:AutoAttack"}, "reference AutoAttack"),
        ({"samples": 59}, "all 60 images"),
        ({"test_set": None}, "official test images"),
        ({"eps": 0.031}, "not linf 0.031"),
        ({"repeat": {"surrogate": "other"}}, "without --surrogate"),
        ({"finding_codes": ["random"]}, "deterministic"),
    ],
)
def test_anything_less_than_a_full_run_of_the_reference_is_refused(row, changes, message):
    with pytest.raises(robench.InputError, match=message):
        robench.format_results([as_autoattack(row, **changes)], "robustbench")


def test_it_is_refused_before_any_attack(cli, tmp_path):
    model, (x, y) = linear()
    with pytest.raises(robench.InputError, match="official test images"):
        robench.attack(model, dataset=(x, y), eps="8/255", attack="autoattack", submission=True)
    assert "robench attack" in cli("transfer-matrix", "--format", "robustbench").err
    assert not robench.leaderboard()


def test_only_the_whole_unresized_test_set_is_official():
    images = from_arrays(np.zeros((10_000, 32, 32, 3), np.uint8), np.arange(10_000) % 10)
    assert official_set(images, "cifar10") == OfficialSet(name="cifar10", size=10_000)
    for unlike, name in (
        (images, "copy.npz"),
        (images.transformed(96), "cifar10"),
        (images.subset(slice(99)), "cifar10"),
    ):
        assert official_set(unlike, name) is None

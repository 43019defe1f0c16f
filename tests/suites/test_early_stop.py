"""Stopping early gives the full run's decision."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from victims import linear, lowest_linear_margins, wrapped

import robench
from robench.results.sequential import reaches, total_bounds

MODEL, DATA = linear(2, (1, 4, 4), count=4000)
ROBUST = (lowest_linear_margins(MODEL, DATA, 0.05) > 0).numpy()
SHARE = float(ROBUST.mean())
NETS = """
from victims import linear

def build(shift=0.0):
    model = linear(2, (1, 4, 4))[0]
    model[1].bias.data[0] += shift
    return model
"""


def chance_of_ever(event, total, population):
    """Exactly, over all orders of the images, when it is checked after each one."""
    chances, ever = np.array([1.0]), 0.0
    for seen in range(1, population + 1):
        hit = (total - np.arange(seen)).clip(0) / (population - seen + 1)
        chances = np.append(chances * (1 - hit).clip(0), 0) + np.append(0, chances * hit)
        for hits in (chances > 1e-12).nonzero()[0].tolist():
            if event(hits, seen):
                ever, chances[hits] = ever + chances[hits], 0
    return ever


@pytest.mark.parametrize(("total", "needed"), [(29, 30), (30, 30), (5, 6), (56, 56)])
def test_one_image_from_the_floor_the_decision_is_wrong_less_often_than_the_risk(total, needed):
    wrong = chance_of_ever(lambda hits, seen: reaches(needed, hits, seen, 60, 0.05) is (total < needed), total, 60)
    assert 0 <= wrong <= 0.05 and (wrong > 0.005 or needed != 30)


@pytest.mark.parametrize("total", [1, 30])
def test_the_interval_ever_misses_less_often_than_the_risk(total):
    def misses(hits, seen):
        low, high = total_bounds(hits, seen, 60, 0.05)
        return not low <= total <= high

    assert 0 < chance_of_ever(misses, total, 60) <= 0.05


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS)
    order = np.argsort(~ROBUST, kind="stable")  # the first images would flatter
    np.savez("data.npz", x=DATA[0][order].permute(0, 2, 3, 1), y=DATA[1][order])
    return ROBUST[order]


@pytest.mark.parametrize(("offset", "status"), [(-0.15, 0), (0.15, 1)])
def test_a_distant_floor_is_settled_by_a_sample(cli, project, offset, status, short_recheck):
    run = "attack", "--model", "nets.py:build", "--dataset", "data.npz", "--eps", 0.05, "--early-stop"
    ran = cli(*run, "--fail-under", f"{SHARE + offset:.1%}", "--format", "json", "--per-image", "images.csv")
    (row,) = ran.rows
    assert (ran.status, row["sampled_from"], row["verdict"]) == (status, 4000, "ok") and row["samples"] <= 500
    assert row["interval"][0] < SHARE < row["interval"][1] and row["rechecked"] > 50
    index, robust = np.loadtxt("images.csv", int, delimiter=",", skiprows=1, usecols=(0, 5)).T
    assert len(index) == row["samples"] and robust.tolist() == project[index].tolist()
    assert not robench.leaderboard()


@pytest.mark.parametrize("missing", [0, 1])
def test_at_the_floor_itself_every_image_counts(missing):
    floor = (int(ROBUST.sum()) + missing) / 4000
    (row,) = robench.attack(MODEL, dataset=DATA, eps=0.05, attack="fgsm", early_stop=True, fail_under=floor)
    assert (row.samples, row.robust_correct, row.sampled_from) == (4000, ROBUST.sum(), None)
    assert len(robench.leaderboard()) == 1


def test_no_pass_comes_before_the_recheck_has_its_whole_sample(short_recheck):
    (row,) = robench.attack(MODEL, dataset=DATA, eps=0.15, early_stop=True, fail_under="1%")
    assert row.robust_accuracy < 0.4 and (row.robust_correct >= 128 or row.samples >= 1000) and row.samples < 1200


def test_a_random_model_gets_every_image():
    noisy, data = wrapped(MODEL, lambda x: x + 0.01 * torch.randn_like(x)), tuple(one[:400] for one in DATA)
    assert (
        robench.attack(noisy, dataset=data, eps=0.05, attack="fgsm", early_stop=True, fail_under="1%")[0].samples == 400
    )


def test_a_baseline_is_settled_as_the_full_run_would(project):
    def run(shift, tolerance, **options):
        gates = [{"baseline": "baseline.json", "tolerance": tolerance}, {"floor": "5%", "bound": "lower"}]
        model = {"model": f"nets.py:build:shift={shift}", "allow_low_accuracy": True}
        suite = {"models": model, "data": "data.npz", "threats": 0.05, "attacks": "fgsm", "gates": gates}
        Path("suite.yaml").write_text(yaml.safe_dump(suite | {"early_stop": True}))
        (row,) = robench.run("suite.yaml", **options).results
        return row.samples, row.gates[0]

    assert run(0, "0%", update_baselines=True)[0] == run(0, "0%")[0] == 4000
    samples, gate = run(0, "3%")
    assert samples <= 1000 and gate.outcome == "passed"
    samples, gate = run(3, "3%")
    assert samples <= 2000 and gate.outcome == "failed" and project[[one.index for one in gate.lost]].all()


@pytest.mark.parametrize(("more", "cause"), [("", "needs --fail-under"), ("--save-adversarial a.npz", "not go with")])
def test_what_cannot_stop_early_is_refused(cli, project, more, cause):
    floor = ["--fail-under", "5%"] if more else []
    ran = cli("attack", "--model", "nets.py:build", "--eps", 0.05, "--early-stop", *floor, *more.split())
    assert ran.status == 2 and cause in ran.err

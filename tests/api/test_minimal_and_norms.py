"""What `--minimal` and several norms make of an attack's examples, on a linear model whose answers are known."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from victims import linear, lowest_linear_margins, standing

import robench
from robench.attacks.minimal.attack import Minimal

MODEL, (X, PREDICTED) = linear(2, count=30, pixels=(0.3, 0.7))
LABELS = torch.cat([1 - PREDICTED[:2], PREDICTED[2:]])
SLOPE = MODEL[1].weight.detach().diff(dim=0)[0]
GAPS = MODEL(X).detach().diff()[:, 0]
RADII = torch.where(LABELS == PREDICTED, GAPS.abs() / SLOPE.norm(), 0)
NETS = "from victims import linear\n\ndef build():\n    return linear(2)[0]\n"
RUN = "attack", "--model", "nets.py:build", "--dataset", "data.npz"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS)
    np.savez("data.npz", x=X.permute(0, 2, 3, 1), y=LABELS)


@pytest.fixture
def exact(monkeypatch):
    """The nearest L2 example in closed form, but for the last image, on which it fails."""

    def run(self, problem):
        gaps = MODEL(problem.x_clean).diff()
        gaps[(problem.x_clean == X[-1]).flatten(1).all(1)] = 0
        return problem.x_clean - (1.001 * gaps * SLOPE / SLOPE.square().sum()).view_as(problem.x_clean)

    monkeypatch.setattr(Minimal, "run", run)
    return torch.cat([1.001 * RADII[:-1], torch.tensor([torch.inf])]).numpy()


def test_one_search_gives_every_radius_and_the_accuracy_at_any_eps(exact):
    rows = robench.attack(MODEL, dataset=(X, LABELS), norm="l2", minimal=True, eps=[0.05, 0.1])
    assert [row.robust_correct for row in rows] == [(exact > eps).sum() for eps in (0.05, 0.1)]
    assert rows[0].minimal_radii == pytest.approx(exact, rel=1e-3)
    assert rows[0].median_distance == pytest.approx(np.median(exact[2:]), rel=1e-3)
    assert rows[0].accuracy_at(0.1) == rows[1].robust_accuracy
    assert rows[1].forward_passes == 0


def test_the_lines_are_of_the_nearest_examples_and_those_within_eps_are_saved(cli, exact):
    outputs = "--per-image", "images.csv", "--save-adversarial", "out.npz", "--output", "page.html", "--plot", "c.png"
    assert cli(*RUN, "--norm", "l2", "--minimal", "--eps", 0.05, *outputs).status == 0
    lines = list(csv.DictReader(Path("images.csv").read_text().splitlines()))
    assert [float(line["distance"] or "inf") for line in lines] == pytest.approx(exact, rel=1e-3)
    assert [int(line["robust"]) for line in lines] == (exact > 0.05).tolist()
    assert all(line["adversarial_prediction"] != line["label"] for line in lines[:-1])
    saved = torch.from_numpy(np.load("out.npz")["x"]).permute(0, 3, 1, 2)
    assert (MODEL(saved).argmax(1) == LABELS).tolist() == (exact > 0.05).tolist()
    assert "median of its smallest perturbations" in Path("page.html").read_text()


def test_without_eps_every_nearest_example_is_saved(exact):
    robench.attack(MODEL, dataset=(X, LABELS), minimal=True, save_adversarial="out.npz")
    saved = torch.from_numpy(np.load("out.npz")["x"]).permute(0, 3, 1, 2)
    assert (saved - X).abs().max() > 8 / 255
    assert (MODEL(saved).argmax(1) == LABELS).nonzero().tolist() == [[29]]


def test_a_wide_table_gives_the_median(cli, exact):
    shown = cli(*RUN, "--norm", "l2", "--minimal", "--wide", "--format", "markdown").out
    assert f"smallest perturbations is {np.median(exact[2:]):.4g} for" in shown


def test_without_eps_the_row_is_at_the_norms_usual_one_and_repeats(cli, exact):
    (row,) = cli(*RUN, "--norm", "l2", "--minimal", "--format", "json").rows
    assert (row["eps"], row["attack"], row["robust_correct"]) == (0.5, "minimal", (exact > 0.5).sum())
    assert robench.attack(**row["repeat"])[0].radii == row["radii"]


def robust_in(norm, eps):
    return lowest_linear_margins(MODEL, (X, LABELS), eps, norm) > 0


def crossing(x):
    """Gaps that L∞ closes more easily for some images, and L2 for others."""
    dense, sparse = x.flatten(1)[:, 1:].sum(1) - 95.5, 3 * (x.flatten(1)[:, 0] - 0.5)
    return torch.stack([0 * dense, dense + 2.5, sparse + 0.45], 1) * torch.tensor([1, -1, -1])


def test_an_image_is_robust_to_several_norms_only_if_it_is_to_each():
    data = X, torch.zeros(30).long()
    options = {"dataset": data, "attack": "cw:steps=20", "allow_low_accuracy": True}
    linf, l2, both = robench.attack(crossing, norm="l2,linf", eps="0.08,0.01", **options)
    assert (standing(linf) & ~standing(l2)).any() and (standing(l2) & ~standing(linf)).any()
    assert torch.equal(standing(both), standing(linf) & standing(l2))
    assert (both.norm, both.threat, both.median_distance) == ("linf+l2", "linf 0.01 + l2 0.08", None)
    assert robench.attack(crossing, norm="l2", eps=0.08, **options)[0].robust_bits == l2.robust_bits


def test_several_norms_have_gates_a_ranking_and_every_format(cli):
    run = *RUN, "--norm", "linf,l2", "--attack", "fgsm,pgd:steps=2"
    share = (robust_in("linf", 0.005) & robust_in("l2", 0.1)).float().mean().item()
    ran = cli(*run, "--eps", "0.005,0.1", "--fail-under", share + 0.01, "--output", "page.html", "--plot", "c.png")
    assert ran.status == 1 and "at ε = 0.005, 0.1" in ran.err
    assert Path("page.html").read_text().count("robench attack --model") == 1
    assert "L∞ + L2" in cli(*run, "--eps", "0.005,0.2", "--per-image", "images.csv").out
    boards = {row["threat"]: row["robust_accuracy"] for row in cli("leaderboard", "--format", "json").rows}
    assert boards["linf 0.005 + l2 0.1"] == pytest.approx(share) and "linf 0.005 + l2 0.2" in boards
    assert cli("leaderboard", "--wide").out.count("L∞ + L2") == 2


def test_a_suite_takes_both(exact):
    threats = [{"norm": ["linf", "l2"], "eps": [0.005, 0.1]}, {"norm": "l2", "eps": 0.05, "minimal": True}]
    suite = {"models": "nets.py:build", "data": "data.npz", "threats": threats, "attacks": "fgsm"}
    Path("suite.yaml").write_text(yaml.safe_dump(suite | {"gates": {"baseline": "baseline.json"}}))
    robench.run("suite.yaml", update_baselines=True)
    result = robench.run("suite.yaml")
    assert result.passed and [len(row.gates) for row in result.results] == [0, 0, 1, 1]
    assert json.loads(Path("baseline.json").read_text())["results"][3]["robust_correct"] == (exact > 0.05).sum()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--eps is missing"),
        ("--minimal --fail-under 50%", "--eps is missing"),
        ("--minimal --attack pgd", "its own attack"),
        ("--minimal --save-adversarial folder", "FILE.npz"),
        ("--norm linf,l2 --eps 0.1", "one value for each"),
        ("--norm l2,L2 --eps 0.1,0.2", "a norm twice"),
        ("--norm linf,l2 --eps 0.1,0", "greater than 0"),
        ("--norm linf,l2 --eps 0.1,1 --attack cw-l2", "l2"),
        ("--norm linf,l2 --eps 0.1,1 --save-adversarial out.npz", "one example per image"),
        ("--norm l0 --eps 1.5", "whole number"),
    ],
)
def test_what_makes_no_sense_is_refused(cli, options, cause):
    ran = cli(*RUN, *options.split())
    assert ran.status == 2 and cause in ran.err and not Path("folder").exists()

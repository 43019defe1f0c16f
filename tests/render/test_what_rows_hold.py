"""Names, notes and columns say exactly what a table or a plot holds."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from victims import linear

import robench
from robench.render.views import attack_view
from robench.results.attack import pack_bits
from robench.results.record import store_run

MODEL, DATA = linear(2, (1, 4, 4), count=600)
NET = {"model": "nets.py:lin", "dataset": "data.npz", "allow_low_accuracy": True}
FGSM = NET | {"attack": "fgsm", "eps": 0.02}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Checkpoints a and b are nearly alike, and c is much worse."""
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text("from victims import linear\ndef lin(): return linear(2, (1, 4, 4))[0]")
    np.savez("data.npz", x=DATA[0].permute(0, 2, 3, 1), y=DATA[1])
    for name, shift in {"a": 0, "b": 0.02, "c": 1}.items():
        state = MODEL.state_dict()
        torch.save(state | {"1.bias": state["1.bias"] + torch.tensor([shift, 0])}, f"{name}.pth")


def wide_rows(results):
    return json.loads(robench.format_results(results, "json", wide=True))["results"]


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_checkpoints_that_stopped_elsewhere_share_no_row_and_no_mean():
    floor = robench.attack(**FGSM, weights="c.pth")[0].robust_accuracy
    a, b, c = rows = robench.attack(**FGSM, weights="a.pth,b.pth,c.pth", early_stop=True, fail_under=floor)
    assert a.samples == b.samples < c.samples and c.robust_mean is None
    assert a.robust_mean == pytest.approx((a.robust_accuracy + b.robust_accuracy) / 2)
    assert [row["model"] for row in wide_rows(rows)] == ["nets.py:lin (a.pth, b.pth)", "nets.py:lin (c.pth)"]
    assert robench.format_results(rows).count("Mean ±") == 1
    page = robench.format_results(rows, "html")
    assert "(c.pth) classifies" in page and "over 2 checkpoints" in page and "a.pth,b.pth,c.pth" in page


def test_a_renamed_checkpoint_leaves_the_name_of_its_row():
    robench.attack(**FGSM, weights="a.pth,b.pth", samples=20)
    robench.attack(**FGSM, weights="a.pth", name="m", samples=20)
    assert {row["model"] for row in wide_rows(robench.leaderboard())} == {"m", "nets.py:lin (b.pth)"}


def test_a_query_attack_with_a_surrogate_has_its_own_board():
    run = NET | {"samples": 8, "eps": 0.05, "access": "labels", "queries": 30}
    runs = [robench.attack(**run, **more)[0] for more in ({}, {"surrogate": "nets.py:lin"})]
    plain, guided = board = robench.leaderboard(eps=0.05)
    assert [row.robust_accuracy for row in board] == [row.robust_accuracy for row in runs]
    assert plain.threat == runs[0].threat != guided.threat
    for wide in (False, True):
        assert robench.format_results(board, wide=wide).count("30 queries, surrogate nets.py:lin") == 1
        assert [bool(row["surrogate"]) for row in csv_rows(robench.format_results(board, "csv", wide=wide))] == [0, 1]


def store(model, eps, robust, **changes):
    """A result on ten images, of which those of `robust` are left right."""
    (row,) = robench.attack(MODEL, dataset=[one[:10] for one in DATA], eps=eps, attack="fgsm", store=False)
    bits = np.isin(np.arange(10), robust)
    values = {"robust_bits": pack_bits(bits), "robust_accuracy": bits.mean(), "model": model, "model_checksum": model}
    store_run("attack", [row.model_copy(update=values | changes)])


def test_the_worst_case_over_two_runs_of_one_attack_is_shown():
    store("a", 0.1, range(7))
    store("a", 0.1, range(1, 8))
    store("a", 0.2, range(6))  # as low as the worst case at 0.1, by chance
    assert wide_rows(robench.leaderboard(eps=0.1))[0]["Worst case"] == 0.6
    _, header, _, row, *_ = robench.format_results(robench.leaderboard(), wide=True).splitlines()
    assert header.count("Worst case") == 1 and row.split()[2:] == ["70.00", "60.00", "60.00"]


def test_a_run_that_stopped_early_says_so_and_can_be_repeated(cli):
    (row,) = robench.attack(**FGSM, early_stop=True, fail_under="20%")
    assert "stopped early, after a random 250 of the 600" in robench.format_results([row], "latex", wide=True)
    (again,) = robench.attack(**row.repeat)
    assert (again.samples, again.robust_bits) == (250, row.robust_bits)
    run = "attack --model nets.py:lin --dataset data.npz --eps 0.02 --attack fgsm --early-stop --fail-under 20%"
    page = cli(*run.split(), "--format", "html").out
    assert page.count("--early-stop --fail-under 0.2") == page.count("--early-stop") == 1


def test_a_note_is_only_under_the_table_that_it_is_about():
    for eps in (0.1, 0.2, 0.3, 0.4):
        store("strong", eps, range(5))
        store("strong", eps, range(5), attack="sieve", weak=False)
    store("doubtful", 0.4, range(5))
    tables = robench.format_results(robench.leaderboard(), wide=True).split("Accuracy (%)")[1:]
    assert ["Only weak attacks ran on doubtful" in table for table in tables] == [False, False, False, True]


def test_the_worst_case_over_several_norms_has_every_eps_and_is_plotted():
    rows = robench.attack(**FGSM | {"norm": "linf,l2", "eps": "0.02,0.1"}, samples=20, per_image="each.csv")
    texts = [robench.format_results(its, "csv", wide=wide) for its in (rows, robench.leaderboard()) for wide in (0, 1)]
    for text in [*texts, Path("each.csv").read_text()]:
        assert {row["threat"] for row in csv_rows(text) if row["norm"] == "linf+l2"} == {"linf 0.02 + l2 0.1"}
    *_, axes = attack_view(rows).draw().axes
    assert axes.get_xticklabels()[-1].get_text() == "0.02, 0.1"
    assert axes.lines[0].get_ydata()[-1] == rows[-1].robust_accuracy


def test_success_against_queries_is_one_line_for_the_checkpoints():
    rows = robench.attack(**NET, weights="a.pth,c.pth", samples=20, eps=0.05, access="scores", queries=30)
    axes = attack_view(rows).draw().axes[-1]
    (line,) = (line for line in axes.lines if len(line.get_xdata()))
    assert line.get_ydata()[-1] == pytest.approx(np.mean([row.success_curve[-1][1] for row in rows]))
    assert "checkpoints" in axes.get_legend().get_texts()[-1].get_text()

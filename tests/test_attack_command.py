import csv
import io
import json

import numpy as np
import pytest
import torch
from victims import linear, lowest_linear_margins

import robench
from robench.render.formats import render
from robench.render.table import Table
from robench.results.attack import AttackResult

NETS = """
from victims import linear, wrapped

def plain():
    print("loading")
    return linear()[0]

def rounding():
    return wrapped(plain(), lambda x: (x * 1e4).round() / 1e4)
"""
CONTRACT = {"model", "dataset", "norm", "eps", "attack", "samples", "clean_correct", "robust_correct"}
CONTRACT |= {"robust_accuracy", "interval", "verdict", "findings", "forward_passes", "backward_passes", "seconds"}
ROBUST = int((lowest_linear_margins(*linear(), 4 / 255) > 0).sum())


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)
    x, y = linear()[1]
    np.savez("data.npz", x=x.permute(0, 2, 3, 1), y=y)

    def attack(*options, model="nets.py:plain", dataset="data.npz", eps="4/255"):
        return cli("attack", "--model", model, "--dataset", dataset, "--eps", eps, *options)

    return attack


def test_fresh_machine_command(cli):
    ran = cli("attack", "--model", "sf-resnet18", "--eps", "0.01")
    title, _, _, line = ran.out.splitlines()[:4]
    model, attack, _, clean, robust, _, verdict = line.split()[:7]
    assert (ran.status, model, attack, verdict) == (0, "sf-resnet18", "sieve", "ok")
    assert title.startswith("digits")
    assert 70 < float(robust[:-1]) < float(clean[:-1])
    assert "--dataset" in ran.err


def test_json_keeps_the_contract_is_stored_and_repeats(run, home):
    ran = run("--format", "json", "--attack", "pgd", "--steps", "3", "--seed", "5")
    (row,) = ran.rows
    assert json.loads(ran.out)["schema"] == 1
    assert set(row) >= CONTRACT
    assert row["interval"][0] < row["robust_accuracy"] < row["interval"][1]
    (stored,) = (home / "results" / "attack").glob("*.json")
    assert json.loads(stored.read_text()) == json.loads(ran.out)
    (again,) = robench.attack(**row["repeat"])
    assert (again.robust_bits, again.pixel_distance) == (row["robust_bits"], row["pixel_distance"])


def test_saved_examples_read_back_as_a_data_set(run):
    assert run("--save-adversarial", "out.npz", "--format", "json").rows[0]["robust_correct"] == ROBUST
    saved, clean = np.load("out.npz"), np.load("data.npz")
    assert saved["x"].dtype == np.float32 and np.array_equal(saved["y"], clean["y"])
    assert np.abs(saved["x"] - clean["x"]).max() <= 4 / 255 + 1e-7
    assert run("--format", "json", dataset="out.npz", eps="0").rows[0]["clean_correct"] == ROBUST


def test_saved_pngs_still_fool_the_model(run):
    x, y = linear()[1]
    np.savez("bytes.npz", x=(x * 255).round().byte().permute(0, 2, 3, 1), y=y)
    ran = run("--save-adversarial", "pictures", "--format", "json", dataset="bytes.npz")
    left = run("--format", "json", dataset="pictures", eps="0").rows[0]["clean_correct"]
    assert f"leave {left} of 60" in ran.err
    assert left == ran.rows[0]["robust_correct"]


@pytest.mark.parametrize(
    ("model", "options", "status"),
    [
        ("plain", ["--fail-under", f"{ROBUST}/60"], 0),
        ("plain", ["--fail-under", f"{ROBUST / 0.6 + 0.1}%"], 1),
        ("rounding", ["--fail-under", "1%"], 3),
        ("rounding", ["--fail-under", "1%", "--allow-suspect"], 0),
        ("rounding", ["--fail-under", "99%"], 1),
        ("rounding", [], 0),
    ],
)
def test_gate_sets_the_exit_status(run, model, options, status):
    ran = run("--attack", "cw", *options, model=f"nets.py:{model}")
    assert ran.status == status
    assert "Robust" in ran.out and "weaker than the default" in ran.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--attack", "seive"], "did you mean 'sieve'"),
        (["--attack", "torchattacks:PGDD"], "did you mean 'PGD'"),
        (["--attack", "torchattacks:PGD:stepz=3"], "did you mean 'steps'"),
        (["--attack", "pgd:steps=many"], "whole number"),
        (["--attack", "pgd", "--steps", "0"], "--steps must be greater than 0"),
        (["--attack", "cw-l2"], "--norm l2"),
        (["--attack", "autoattack", "--target", "1"], "untargeted"),
        (["--steps", "5"], "no effect on sieve"),
        (["--norm", "inf"], "did you mean 'linf'"),
        (["--eps", "8"], "8/255"),
        (["--eps", "1/255", "--save-adversarial", "out.npz"], "one --eps"),
        (["--target", "7"], "beyond the model's 5 classes"),
        (["--fail-under", "45"], "45%"),
        (["--format", "jsn"], "did you mean 'json'"),
        (["--device", "cuda:99"], "not present"),
        (["--plot", "curve.bmp"], ".png"),
        (["--output", "data.npz/out.json"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(run, options, message):
    ran = run(*options)
    (line,) = ran.err.replace("loading\n", "").splitlines()
    assert (ran.status, ran.out) == (2, "")
    assert message in line


def test_several_models_attacks_and_radii_with_a_plot(run, tmp_path):
    options = "--attack", "fgsm,cw", "--output", "out.csv", "--plot", "curve.svg"
    ran = run(*options, model="nets.py:plain,nets.py:rounding", eps="1/255,4/255")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text(encoding="utf-8"))))
    assert (ran.status, ran.out) == (0, "")
    assert len({(row["model"], row["attack"], row["eps"]) for row in rows}) == len(rows) == 12
    assert "cw (suspect)" in (tmp_path / "curve.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("table", r"=<b>|\x1b[0m_$\n"),
        ("markdown", r"=\<b\>\|\\x1b\[0m\_\$\\n"),
        ("html", r"=&lt;b&gt;|\x1b[0m_$\n"),
        ("latex", r"=\textless{}b\textgreater{}\textbar{}\textbackslash{}x1b{[}0m\_\$\textbackslash{}n"),
        ("csv", r"'=<b>|\x1b[0m_$\n"),
    ],
)
def test_names_stay_text(form, expected):
    name = "=<b>|\x1b[0m_$\n"
    text = render([AttackResult.model_construct(model=name)], [Table(name, ["Model"], [[name]], [name])], form)
    assert expected in text
    assert "\x1b" not in text


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU")
@pytest.mark.parametrize("name", ["sieve", "cw:restarts=5", "autoattack"])
def test_default_device_is_the_gpu_and_gives_the_exact_figure(run, name):
    (row,) = run("--format", "json", "--attack", name).rows
    assert row["environment"]["device"] != "cpu"
    assert ROBUST <= row["robust_correct"] <= ROBUST + (name != "sieve")

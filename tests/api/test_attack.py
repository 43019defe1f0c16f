import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from victims import linear, lowest_linear_margins

import robench
from robench.render.formats import render
from robench.render.table import Table
from robench.render.terminal import show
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
    assert float(clean[:-1]) > 90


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
        (["--attack", "pgd", "--step-size", "2"], "2/255"),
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
    assert "nets.py:rounding (suspect)" in (tmp_path / "curve.svg").read_text(encoding="utf-8")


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


@pytest.mark.parametrize(
    "options",
    [
        ["--output", "./data.npz"],
        ["--output", "nets.py"],
        ["--weights", "best.pth", "--output", "best.pth"],
        ["--save-adversarial", "out.npz", "--output", "out.npz", "--format", "json"],
    ],
)
def test_no_output_replaces_an_input_or_another_output(run, options):
    torch.save(linear()[0].state_dict(), "best.pth")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    ran = run(*options)
    assert ran.status == 2 and "would overwrite" in ran.err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_output_to_a_redirected_standard_output_keeps_what_is_there(capfd):
    from robench.cli.output import write_or_print

    print("earlier")
    write_or_print(Path("/dev/stdout"), "result\n")
    assert capfd.readouterr().out == "earlier\nresult\n"


def test_numbers_from_numpy_and_torch_are_stored_as_plain_ones():
    model, data = linear()
    numbers = {"seed": np.int64(3), "batch_size": np.int64(8), "target": torch.tensor(1), "samples": np.int32(10)}
    rows = robench.attack(model, dataset=data, eps=torch.tensor([0.01, 0.02]), attack="fgsm", **numbers)
    assert [row.eps for row in rows] == [0.01, 0.02]
    assert json.loads(rows[0].model_dump_json())["repeat"].items() >= {k: int(v) for k, v in numbers.items()}.items()
    for bad in ({"samples": 2.5}, {"seed": "a"}, {"batch_size": 0}, {"norm": 2}):
        with pytest.raises(robench.InputError):
            robench.attack(model, dataset=data, eps=0.01, **bad)


def test_the_callers_default_dtype_changes_nothing_and_is_kept():
    model, data = linear()
    torch.set_default_dtype(torch.float64)
    try:
        (row,) = robench.attack(model, dataset=data, eps="4/255")
        assert (row.robust_correct, torch.get_default_dtype()) == (ROBUST, torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)


def test_pixels_divided_by_255_twice_are_named_as_the_cause():
    model, (x, y) = linear()
    with pytest.raises(robench.InputError, match="divided by 255 twice"):
        robench.attack(model, dataset=(x / 255, y), eps=0.01)


def test_asking_for_a_part_of_an_undivided_set_is_pointed_out(run):
    assert "not divided into parts" in run("--part", "train", "--attack", "fgsm").err


@pytest.mark.parametrize("width", [40, 80])
def test_a_narrow_terminal_breaks_no_figure(capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    headers, figures = [f"Figure {n}" for n in range(9)], [f"{n}2.8–84.2%" for n in range(9)]
    show([Table("Title", ["Model", *headers], [["some/long/path/to/nets.py:build", *figures]], numeric=headers)])
    out = capsys.readouterr().out
    assert set(figures) <= set(out.split()) and max(map(len, out.splitlines())) <= width


class Around(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.inner, self.call = linear()[0], call

    def forward(self, x):
        return self.call(self.inner, x)


def test_a_model_that_insists_on_real_pixels_gets_its_figure():
    def strict(model, x):
        assert 0 <= x.min() <= x.max() <= 1
        return model(x)

    x, y = linear()[1]
    y = torch.where(torch.arange(len(y)) % 4 == 0, y.roll(1), y)  # low enough for normalisation to be doubted
    rows = [robench.attack(model, dataset=(x, y), eps="4/255")[0] for model in (Around(strict), linear()[0])]
    assert rows[0].robust_bits == rows[1].robust_bits


def test_an_auxiliary_head_is_not_taken_for_the_scores():
    model = Around(lambda model, x: {"aux": 100 * model(x.detach().round()), "out": model(x)})
    assert robench.attack(model, dataset=linear()[1], eps="4/255")[0].robust_correct == ROBUST


@pytest.mark.parametrize(
    ("call", "cause"), [(lambda m, x: m(x) * torch.nan, "returns NaN"), (lambda m, x: m(x).argmax(1), "int64")]
)
def test_useless_outputs_are_named(call, cause):
    with pytest.raises(robench.InputError, match=cause):
        robench.attack(Around(call), dataset=linear()[1], eps=0.01)

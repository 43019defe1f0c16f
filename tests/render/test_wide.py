import csv
import io
import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
import torch
from long_runs import project, weights  # noqa: F401
from victims import linear, lowest_linear_margins

import robench
from robench.render.formats import render
from robench.render.table import Table
from robench.render.wide import Value, WideTable
from robench.results.attack import Checkpoints
from robench.results.record import store_run

NET = ["--model", "nets.py:Net", "--dataset", "data.npz", "--samples", 40, "--allow-low-accuracy"]


@pytest.fixture(scope="module")
def pair():
    """Two linear models on the same images, and their results."""
    (good, data), (poor, _) = linear(), linear()
    poor[1].weight.data[:, :20] *= -1
    options = {"dataset": data, "store": False, "allow_low_accuracy": True, "name": ["good", "poor_&_50%"]}
    return good, data, robench.attack([good, poor], eps=0.01, attack="fgsm,pgd:steps=20,cw", **options)


@pytest.fixture
def checkpoints(project):  # noqa: F811
    for seed in range(3):
        noise = torch.randn(4, 16, generator=torch.Generator().manual_seed(seed + 1))
        Path(f"s{seed}").mkdir()
        torch.save({"head.weight": weights() + 0.2 * seed * noise}, f"s{seed}/best.pth")
    return ",".join(f"s{seed}/best.pth" for seed in range(3))


def test_a_row_for_each_model_holds_the_true_accuracy(pair):
    model, data, results = pair
    good, poor = json.loads(robench.format_results(results, "json", wide=True))["results"]
    assert (good["model"], poor["model"], good["Clean"]) == ("good", "poor_&_50%", 1)
    assert good["Worst case"] == pytest.approx((lowest_linear_margins(model, data, 0.01) > 0).float().mean().item())
    assert [poor[name] for name in ("FGSM", "PGD-20", "CW")] == [row.robust_accuracy for row in results[4:7]]
    assert good["best"] == ["Clean", "FGSM", "PGD-20", "CW", "Worst case"] and not poor["best"]
    lines = list(csv.DictReader(io.StringIO(robench.format_results(results, "csv", wide=True))))
    assert [float(line["CW"]) for line in lines] == [good["CW"], poor["CW"]]


@pytest.mark.parametrize(
    ("form", "bold"),
    [("table", "*{}"), ("markdown", "**{}**"), ("latex", r"\textbf{{{}}}"), ("html", "<strong>{}</strong>")],
)
def test_the_best_is_bold_in_every_format(pair, form, bold):
    text = robench.format_results(pair[2], form, wide=True)
    assert bold.format("100.00") in text and bold.format(f"{100 * pair[2][-1].clean_accuracy:.2f}") not in text


def test_a_suspect_or_published_value_is_never_the_best_and_the_lowest_error_is():
    values = [Value("a", "x", [0.9], suspect=True), Value("b", "x", [0.5]), Value("c", "x", [0.99], published=True)]
    values += [Value(model, "ECE", [share], lower_is_better=True) for model, share in (("a", 0.1), ("b", 0.2))]
    table = WideTable("", {}, values).table()
    assert [[cell.text for cell in row if cell.best] for row in table.cells()] == [["10.00"], ["50.00"], []]
    assert table.texts()[0][1] == "?90.00" and "suspect" in table.notes[0]


@pytest.mark.parametrize(
    ("attacks", "eps", "headers"),
    [
        ("fgsm", "1/255,2/255", [["ε = 1/255", "ε = 2/255"]]),
        ("pgd:steps=2:restarts=2", "0.01", [["PGD-2 (restarts=2)"]]),
        ("fgsm,cw:steps=2", "0.001,0.002,0.003,0.004", [["FGSM", "CW-2"]] * 4),
    ],
)
def test_the_columns_are_what_varies(pair, attacks, eps, headers):
    rows = robench.attack(pair[0], dataset=pair[1], eps=eps, attack=attacks, store=False)
    lines = [line for line in robench.format_results(rows, "markdown", wide=True).splitlines() if "| Model" in line]
    assert [[cell.strip() for cell in line.split("|")[3:-1] if "Worst" not in cell] for line in lines] == headers


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles_whatever_the_names(pair, tmp_path):
    names = ["[a] #1 ~^\\input{x} $5", "模型 🙂 ą þ é", '"quoted" <|> −ε', "(x", "*", "long " * 30]
    tables = [Table(name, ["Model", name], [[name, "1"]], [name], [name]) for name in names]
    text = robench.format_results(pair[2], "latex", wide=True) + render(
        [], [*tables, tables[0], Table("", ["a"], [])], "latex"
    )
    page = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{text}\end{{document}}"
    (tmp_path / "paper.tex").write_text(page, encoding="utf-8")
    ran = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert ran.returncode == 0, ran.stdout[-2000:]
    labels = [line for line in text.splitlines() if line.startswith(r"\label")]
    assert len(set(labels)) == len(labels) == text.count(r"\caption") == text.count(r"\toprule") == 9


def test_checkpoints_give_a_mean_here_and_on_the_leaderboard(cli, checkpoints):
    command = ["attack", *NET, "--eps", 0.02, "--attack", "fgsm", "--format", "json"]
    alone = [cli(*command, "--weights", file).rows[0] for file in checkpoints.split(",")]
    assert {row["model"] for row in alone} == {"nets.py:Net (best.pth)"}
    shares = [row["robust_accuracy"] for row in alone]
    expected = pytest.approx([statistics.mean(shares), statistics.stdev(shares)])
    rows = cli(*command, "--weights", checkpoints, "--name", "Ours, large").rows
    assert [row["model"] for row in rows] == [f"Ours, large (s{seed}/best.pth)" for seed in range(3)]
    assert [row["robust_accuracy"] for row in rows] == shares and len(set(shares)) > 1
    assert [rows[0]["robust_mean"], rows[0]["robust_std"]] == expected
    (row,) = cli("leaderboard", "--wide", "--format", "json").rows
    assert row["model"] == "Ours, large" and [row["FGSM"], row["FGSM std"]] == expected
    assert f"± {statistics.stdev(shares):.2%}" in cli(*command[:-2], "--weights", checkpoints).out


def test_a_suite_takes_checkpoints_and_gates_each(cli, checkpoints):
    model = f"{{model: nets.py:Net, weights: [{checkpoints}], allow_low_accuracy: true}}"
    gate = "{floor: 99%, accuracy: clean, model: nets.py:Net}"
    text = f"models: [{model}]\ndata: data.npz\nthreats: 0.02\nattacks: fgsm\ngates: [{gate}]\n"
    Path("suite.yaml").write_text(text + "wide: true\nper_image: each.csv")
    ran = cli("run", "suite.yaml")
    assert ran.status == 1 and "1 passed, 2 failed" in ran.out and "±" in ran.out and "FGSM" in ran.out
    assert len(Path("each.csv").read_text().splitlines()) == 1 + 3 * 120


def test_names_and_checkpoints_work_in_a_transfer_matrix(checkpoints):
    options = {"dataset": "data.npz", "samples": 8, "attack": "fgsm", "allow_low_accuracy": True}
    cells = robench.transfer_matrix("nets.py:Net", weights=checkpoints, name="a,b,c", **options)
    assert [(cell.source, cell.model, cell.white_box) for cell in cells] == [
        (s, t, s == t) for s in "abc" for t in "abc"
    ]
    assert [cell.robust_bits for cell in robench.transfer_matrix(**cells[0].repeat)] == [c.robust_bits for c in cells]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "nets.py:louder", "--weights", "a.pth,b.pth"], "checkpoints of one --model"),
        (["--weights", "a.pth,./a.pth"], "twice"),
        (["--model", "nets.py:louder", "--name", "a"], "one name for each"),
        (["--model", "nets.py:louder", "--name", "a,a"], "same name"),
        (["--name", " "], "empty"),
    ],
)
def test_unclear_names_are_refused(cli, project, options, message):  # noqa: F811
    ran = cli("attack", *NET, "--eps", 0.02, *options)
    assert ran.status == 2 and message in ran.err


def test_different_models_of_one_name_never_share_a_row(pair):
    good, poor = (row.model_copy(update={"model": "Sequential"}) for row in (pair[2][0], pair[2][4]))
    rows = json.loads(robench.format_results([good, poor], "json", wide=True))["results"]
    assert [row["FGSM"] for row in rows] == [good.robust_accuracy, poor.robust_accuracy]
    page = robench.format_results([good, poor], "html")
    assert all(f"Sequential [{row.model_checksum[:6]}]" in page for row in (good, poor))


def test_only_checkpoints_that_were_given_together_share_a_mean(cli, checkpoints):
    together, _, alone = checkpoints.rpartition(",")
    attack = "attack", *NET, "--eps", 0.01, "--name", "ours", "--format", "json"
    pair = cli(*attack, "--attack", "fgsm", "--weights", together).rows
    (single,) = cli(*attack, "--attack", "fgsm", "--weights", alone).rows
    rows = cli("leaderboard", "--wide", "--format", "json").rows
    expected = [pair[0]["robust_mean"], single["robust_accuracy"]]
    assert sorted(row["FGSM"] for row in rows) == pytest.approx(sorted(expected))


def test_an_attack_on_some_of_the_checkpoints_is_left_out_with_a_note(pair):
    group = Checkpoints(name="ours", weights=["a", "b"])
    rows = [pair[2][at].model_copy(update={"checkpoints": group}) for at in (0, 1, 4)]
    _, header, *_, note = robench.format_results(rows, wide=True).splitlines()
    assert header.split() == ["Model", "Clean", "FGSM"] and note.endswith("PGD-20 of ours.")


def test_tables_of_differently_resized_images_are_told_apart(cli, pair):
    sizes = ("1×8×8, bilinear, no crop", "1×6×6, bilinear, no crop")
    store_run("attack", [pair[2][0].model_copy(update={"data_fingerprint": one, "input": one}) for one in sizes])
    for options in ([], ["--wide"], ["--wide", "--format", "csv"]):
        assert all(size in cli("leaderboard", *options).out for size in sizes)

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import save_folder, striped
from victims import linear, lowest_linear_margins

import robench

NETS = """
import torch
from torch import nn


def reader(blind=-1):
    '''Finds the bright row at any image size. It does not see the class `blind`.'''
    layer = nn.Linear(12, 3, bias=False)
    layer.weight.data = torch.eye(3, 12) * (torch.arange(3) != blind)[:, None] * 10
    return nn.Sequential(nn.AdaptiveAvgPool3d((1, 12, 1)), nn.Flatten(), layer)
"""
SUITE = """
models: [{{model: '{}', allow_low_accuracy: true{}}}]
data: photos
threats: {}
attacks: fgsm
gates: [{{baseline: b.json}}]
"""


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("readers.py").write_text(NETS)
    return save_folder(tmp_path / "photos", *striped(30), ["0", "1", "2"])


def suite(model="readers.py:reader", more="", threat="0.01"):
    Path("suite.yaml").write_text(SUITE.format(model, more, threat))
    return "suite.yaml"


def lines(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_is_the_truth_about_each_image(tmp_path):
    model, (x, y) = linear()
    y = torch.cat([(y[:5] + 1) % 5, y[5:]])
    options = {"dataset": (x, y), "attack": "fgsm,sieve", "save_adversarial": tmp_path / "out.npz"}
    *_, worst = robench.attack(model, eps=0.01, per_image=tmp_path / "images.csv", **options)
    table, robust = lines(tmp_path / "images.csv"), (lowest_linear_margins(model, (x, y), 0.01) > 0).tolist()
    examples = torch.from_numpy(np.load(tmp_path / "out.npz")["x"]).permute(0, 3, 1, 2)
    assert list(table[0])[:7] == [
        "index",
        "file",
        "label",
        "prediction",
        "adversarial_prediction",
        "robust",
        "distance",
    ]
    for name, values in {"index": torch.arange(60), "label": y, "prediction": model(x).argmax(1)}.items():
        assert [int(line[name]) for line in table] == values.tolist()
    assert [int(line["adversarial_prediction"]) for line in table] == model(examples).argmax(1).tolist()
    assert [line["robust"] == "1" for line in table] == robust == [line["distance"] == "" for line in table]
    assert [float(line["distance"]) for line in table[:5]] == [0] * 5
    broken = [float(line["distance"]) for line in table[5:] if line["distance"]]
    assert broken and all(0 < distance <= 0.01 for distance in broken)
    assert [image.robust for image in worst.per_image] == robust


def test_an_index_and_a_file_name_the_same_image_whatever_the_sample(cli, photos):
    command = ["attack", "--model", "readers.py:reader", "--dataset", photos, "--attack", "fgsm", "--eps", "0.01,0.5"]
    cli(*command, "--per-image", "all.json")
    cli(*command, "--per-image", "some.csv", "--samples", 6)
    files = {row["index"]: row["file"] for row in json.loads(Path("all.json").read_text())["results"]}
    some = lines("some.csv")
    assert len(some) == 12 and all(files[int(line["index"])] == line["file"] for line in some)
    assert all((photos / file).is_file() for file in files.values())

    explain = ["explain", "--model", "readers.py:reader", "--dataset", photos, "--eps", 0.5, "--format", "json"]
    shown = cli(*explain, "--index", "some.csv", "--samples", 6).rows
    assert [row["file"] for row in shown if not row["correct"]] == [line["file"] for line in some[6:]]
    assert [row["index"] for row in cli(*explain, "--index", f"17,photos/{files[3]},{files[29]}").rows[::2]] == [
        17,
        3,
        29,
    ]


@pytest.mark.parametrize(
    ("index", "table", "message"),
    [
        ("30", "", "30 is not among the 30 images"),
        ("0/absent.png", "", "absent.png is not among"),
        ("t.csv", "a,b\n1,2\n", "no column called index"),
        ("t.csv", "index,label,prediction,robust\n0,0,0,1\n", "no image that an attack broke"),
        ("t.csv", "index,label,prediction,robust\n0,2,2,0\n", "not about photos"),
    ],
)
def test_images_that_cannot_be_found_are_named(cli, photos, index, table, message):
    Path("t.csv").write_text(table)
    ran = cli("explain", "--model", "readers.py:reader", "--dataset", photos, "--index", index)
    assert ran.status == 2 and message in ran.err


def test_it_replaces_only_its_own_kind(cli, photos):
    command = ["attack", "--model", "readers.py:reader", "--dataset", photos, "--attack", "fgsm", "--eps", 0.01]
    assert [cli(*command, "--per-image", "own.csv").status for _ in range(2)] == [0, 0]
    Path("labels.csv").write_text("file,label\n")
    assert cli(*command, "--per-image", "labels.csv").status == 2
    with pytest.raises(robench.InputError, match="would overwrite"):
        robench.attack("readers.py:reader", dataset=photos, eps=0.01, per_image="labels.csv")
    assert Path("labels.csv").read_text() == "file,label\n"


def test_a_failed_gate_names_the_lost_images_and_how_to_see_them(cli, photos):
    cli("run", suite(), "--update-baselines")
    ran = cli("run", suite("readers.py:reader:blind=1"), "--format", "json")
    lost = sorted(f"1/{file.name}" for file in (photos / "1").iterdir())
    assert ran.status == 1 and [image["file"] for image in ran.rows[0]["gates"][0]["lost"]] == lost
    assert ", ".join(lost) in ran.err
    Path("results.json").write_text(ran.out)
    first = robench.explain("readers.py:reader", dataset=photos, index="results.json", eps=0.01)
    assert [row.file for row in first[::2]] == lost[:4]
    command = shlex.split(ran.err.splitlines()[-1].partition("lost images: robench")[2])
    shown = cli(*command, "--format", "json", "--output", "shown.json")
    assert (
        shown.status == 0
        and [row["file"] for row in json.loads(Path("shown.json").read_text())["results"][::2]] == lost
    )


def test_a_baseline_applies_to_the_same_source_images_at_another_size(cli, photos):
    cli("run", suite(), "--update-baselines")
    ran = cli("run", suite(more=", image_size: 24"))
    assert ran.status == 0 and "same source images as 3×24×24" in ran.out and "baseline had 3×12×12" in ran.out
    assert cli("run", suite("readers.py:reader:blind=1", ", image_size: 24")).status == 1

    document = json.loads(Path("b.json").read_text())
    del document["results"][0]["source_fingerprint"]
    Path("b.json").write_text(json.dumps(document))
    assert "another image_size (the default) than this run's (24, 24)" in cli("run", suite(more=", image_size: 24")).err


def test_a_baseline_is_refused_where_the_size_or_the_pixels_matter(cli, photos):
    l2 = "{norm: l2, eps: 0.1}"
    cli("run", suite(threat=l2), "--update-baselines")
    ran = cli("run", suite(more=", image_size: 24", threat=l2))
    assert ran.status == 2 and "another image size (3×12×12) than 3×24×24" in ran.err
    (photos / "0" / "000.png").write_bytes((photos / "0" / "003.png").read_bytes())
    ran = cli("run", suite(threat=l2))
    assert ran.status == 2 and "their pixels or labels have changed" in ran.err


def test_the_old_models_baseline_applies_after_fine_tuning_with_a_new_head(cli, photos):
    """On images of their own, and on those held out of the folder that it was trained on."""
    x, y = (values[np.arange(60) % 3 != 1] for values in striped(60))
    save_folder(Path("two"), x, y, "012"), save_folder(Path("prod"), x[:12] // 2, y[:12], "012")
    text = "models: [{{model: '{}'{}}}]\ndata: [two, prod]\nthreats: 0.01\nattacks: fgsm\ngates: [{{baseline: b.json}}]"
    Path("suite.yaml").write_text(text.format("readers.py:reader", ", class_map: {0: 0, 2: 2}"))
    assert cli("run", "suite.yaml", "--update-baselines").status == 0
    options = {"eps": 0.01, "epochs": 1, "test_samples": 0, "class_map": "0=0,2=2"}
    robench.train(from_="readers.py:reader", dataset="two", name="tuned", **options)
    Path("suite.yaml").write_text(text.format("tuned", ""))
    held_out, prod = cli("run", "suite.yaml", "--format", "json").rows
    assert (held_out["samples"], prod["samples"]) == (4, 12)
    assert [row["gates"][0]["outcome"] for row in (held_out, prod)] == ["passed", "passed"]
    sampled = text.replace("[two, prod]", "{{dataset: two, samples: 4}}")
    Path("suite.yaml").write_text(sampled.format("readers.py:reader", ", class_map: {0: 0, 2: 2}"))
    assert cli("run", "suite.yaml", "--update-baselines").status == 0
    Path("suite.yaml").write_text(sampled.format("tuned", ""))
    assert "a sample of two that lacks images which tuned held out" in cli("run", "suite.yaml").err

"""Studies from start to end."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import TINY_ARCH
from toys import load_images

import robench
from robench.data import download
from robench.render.report import Pages
from robench.studies.location import BUILT_IN
from robench.studies.plan import StudyPlan

pytestmark = pytest.mark.usefixtures("short_recheck")

STUDY = """\
title: <b>Mine</b>
training: {arch: ARCH, image_size: 8, epochs: 2, batch_size: 32, lr: 0.01, samples: 320, validation_samples: 20}
models:
  plain: {seeds: [0, 1]}
  =hardened: {method: n-fgsm}
compare: [[=hardened, plain]]
measures:
  FGSM: {attack: fgsm, eps: 0.05, samples: 40}
  Transferred: {attack: fgsm, eps: 0.05, samples: 40, source: =hardened}
tables:
  Table 1:
    dataset: digits
    measures: [FGSM, Transferred]
    paper: {plain: [10, 20], =hardened: [35.5, ~]}
""".replace("ARCH", json.dumps(TINY_ARCH))


@pytest.fixture
def study(tmp_path):
    (tmp_path / "mine.yaml").write_text(STUDY)
    return tmp_path / "mine.yaml"


@pytest.fixture
def calls(monkeypatch):
    """The names of the API functions that have been called."""
    made = []

    def counted(function, /, *arguments, **options):
        made.append(function.__name__)
        return function(*arguments, **options)

    for name in ("train", "attack", "transfer_matrix"):
        monkeypatch.setattr(robench, name, partial(counted, getattr(robench, name)))
    return made


def registered(part):
    return [card.name for card in robench.list_models() if part in card.name and not card.name.endswith("-last")]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_smoke_size_runs_every_kind_of_table_and_figure(cli, tmp_path, name):
    ran = cli("run", name, "--size", "smoke", "--format", "json", "--report", tmp_path / "report")
    assert ran.status == 0, ran.err
    plan = StudyPlan(BUILT_IN[name], "smoke")
    on_digits = [one for one in plan.sections if one.dataset == "digits"]
    kinds = {re.match(r"\w+ \d*", one.name)[0] for one in plan.sections} - {
        "Table 2",
        "Table 3",
        "Table 10",
        "Table 11",
    }
    assert kinds <= {re.match(r"\w+ \d*", one.name)[0] for one in on_digits}
    assert {row["table"] for row in ran.rows if row["measured"] or row["sieve"]} == {
        one.name for one in on_digits if one.keys[0] == "tables"
    }
    assert ran.rows == json.loads((tmp_path / "report/results.json").read_text())["results"]

    both = [row for row in ran.rows if row["measured"] and row["sieve"] and not row["against"]]
    assert all(row["sieve"]["value"] <= row["measured"]["value"] for row in both)
    assert any(row["sieve"]["value"] < row["measured"]["value"] for row in both)
    assert any(row["paper"] and not row["measured"] for row in ran.rows)

    markdown = (tmp_path / "report/report.md").read_text(encoding="utf-8")
    pictures = re.findall(r"!\[.*\]\((.+)\)", markdown)
    assert len(pictures) == sum(one.keys[0] == "figures" for one in on_digits)
    assert all((tmp_path / "report" / picture).read_bytes().startswith(b"\x89PNG") for picture in pictures)
    assert (tmp_path / "report/report.html").read_text(encoding="utf-8").count("<img") == len(pictures)
    assert "Not run at this size" in markdown
    assert "settings that differ" in markdown


def test_results_are_those_of_the_commands(study):
    report = robench.run(study)
    rows = {(row.model, row.against, row.measure): row for row in report.results}
    plain, (hardened,) = registered("plain"), registered("hardened")
    options = {"eps": 0.05, "samples": 40, "allow_low_accuracy": True}

    def shares(records):
        return [record.robust_accuracy for record in records]

    fgsm = rows["plain", None, "FGSM"]
    assert fgsm.measured.seeds == shares(robench.attack(plain, attack="fgsm", **options))
    assert fgsm.sieve.seeds == shares(robench.attack(plain, **options))
    assert fgsm.measured.deviation == pytest.approx(np.std(fgsm.measured.seeds, ddof=1))
    transferred = robench.transfer_matrix(sources=hardened, targets=plain, attack="fgsm", **options)
    assert rows["plain", None, "Transferred"].measured.seeds == shares(transferred)

    gain = rows["=hardened", "plain", "FGSM"]
    assert gain.paper == 0.255
    assert gain.sieve.value == pytest.approx(rows["=hardened", None, "FGSM"].sieve.value - fgsm.sieve.value)
    assert gain.sieve.interval[0] < gain.sieve.value < gain.sieve.interval[1]
    assert rows["=hardened", "plain", "Transferred"].paper is None
    assert "<b>Mine" not in Pages(report).html()


def test_nothing_is_done_twice_and_nothing_stale_is_used(study, calls, home, monkeypatch):
    attack = robench.attack

    def interrupted(*arguments, **options):
        if calls.count("attack") == 3:
            raise KeyboardInterrupt
        return attack(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(robench, "attack", interrupted)
        robench.run(study)
    (left,) = robench.run(study, dry_run=True).costs
    assert (left.models_left, left.measurements, left.measurements_left) == (1, 9, 6)
    report = robench.run(study)
    assert sorted(calls) == ["attack"] * 6 + ["train"] * 3 + ["transfer_matrix"]

    calls.clear()
    study.write_text(STUDY.replace("plain", "renamed"))
    assert [row.measured for row in robench.run(study).results] == [row.measured for row in report.results]
    assert not calls

    for kept in (home / "studies/measured").iterdir():
        if '"sieve"' in kept.read_text():
            kept.write_text("{")
    robench.run(study)
    assert calls == ["attack"] * 3

    study.write_text(STUDY.replace("n-fgsm", "n-fgsm, noise: 1"))
    (left,) = robench.run(study, dry_run=True).costs
    assert (left.models_left, left.measurements_left) == (1, 5)


def test_other_images_under_the_same_name_are_trained_on_afresh(tmp_path, calls):
    digits = load_images("digits")
    x, y = digits.read(slice(None)).numpy(), digits.labels.numpy()
    study = tmp_path / "own" / "study.yaml"
    study.parent.mkdir()
    study.write_text(
        "models: {net: {arch: wrn-10-1, epochs: 1}}\nmeasures: {Clean: {read: attack.clean_accuracy}}\n"
        "tables: {Only: {dataset: 'a, b.npz', models: net, measures: Clean}}\n"
    )
    np.savez(study.parent / "a, b.npz", x=x, y=y)
    robench.run(study)
    moved = shutil.move(study.parent, tmp_path / "moved") / "study.yaml"
    robench.run(moved)
    assert calls == ["train", "attack"]
    np.savez(moved.parent / "a, b.npz", x=1 - x, y=y)
    assert robench.run(moved).results[0].measured.samples == len(y) // 10
    assert calls == ["train", "attack"] * 2
    for boundary in (300, 200):
        np.savez(
            moved.parent / "a, b.npz",
            x_train=x[:boundary],
            y_train=y[:boundary],
            x_test=x[boundary:],
            y_test=y[boundary:],
        )
        assert robench.run(moved).results[0].measured.samples == len(y) - boundary
    assert calls == ["train", "attack"] * 4


def test_pictures_of_many_sizes(tmp_path):
    for index in range(40):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (10 + index, 12), (index % 2 * 200, index, 0)).save(folder / f"{index}.png")
    (study := tmp_path / "study.yaml").write_text(
        "models: {wrn-10-1: {image_size: 8, epochs: 1}}\nmeasures: {Clean: {read: attack.clean_accuracy}}\n"
        "tables: {Only: {dataset: photos, models: wrn-10-1, measures: Clean}}\n"
    )
    assert robench.run(study, dry_run=True).costs[0].models_left == 1
    assert robench.run(study).results[0].measured.samples == 4


def test_a_dry_run_downloads_and_trains_nothing(cli, home, monkeypatch):
    monkeypatch.delattr(download, "download")
    state = torch.get_rng_state()
    ran = cli("run", "fsr", "--dry-run", "--only", "table-1", "--format", "json")
    paper, reduced, smoke = ran.rows
    assert (paper["models_left"], paper["to_download"], smoke["to_download"]) == (21, ["cifar10"], [])
    assert paper["measurements_left"] > reduced["measurements_left"] > 0
    assert not home.exists()
    assert torch.equal(state, torch.get_rng_state())


def test_an_edit_to_the_users_own_code_is_measured_afresh(tmp_path, calls):
    network = "from torch import nn\nflat = lambda task: nn.Sequential(nn.Flatten(), nn.Linear(192, task.classes))\n"
    (tmp_path / "nets.py").write_text(network)
    (tmp_path / "mine.py").write_text("def idle(model, x, y, eps):\n    return x\n")
    (tmp_path / "study.yaml").write_text(
        "models: {net: {arch: 'nets.py:flat', epochs: 1, image_size: 8}}\n"
        "measures: {Own: {attack: 'mine.py:idle', eps: 0.01, samples: 10}}\n"
        "tables: {Only: {dataset: digits, models: net, measures: Own}}\n"
    )
    robench.run(tmp_path / "study.yaml")
    assert calls == ["train", "attack", "attack"]
    (tmp_path / "mine.py").write_text("def idle(model, x, y, eps):\n    return x + 0\n")
    robench.run(tmp_path / "study.yaml")
    assert calls[3:] == ["attack"]
    (tmp_path / "nets.py").write_text(network.replace("classes", "classes, bias=False"))
    assert robench.run(tmp_path / "study.yaml", dry_run=True).costs[0].models_left == 1


def test_a_study_of_ones_own_is_no_replication_and_can_be_wide(cli, study):
    small = STUDY.replace("samples: 320", "samples: 40").replace("0.05, samples: 40", "0.3, samples: 8")
    study.write_text(small.replace("paper: {plain: [10, 20], =hardened: [35.5, ~]}", "models: [plain, =hardened]"))
    long = cli("run", study)
    assert long.status == 0 and "paper" not in long.out.lower() and re.search(r"Images +Result +Sieve", long.out)
    values = {(row.model, row.measure): row for row in robench.run(study).results if not row.against}
    plain, hardened = cli("run", study, "--wide", "--format", "json").rows
    assert (plain["FGSM"], plain["FGSM std"]) == pytest.approx(
        (values["plain", "FGSM"].measured.value, values["plain", "FGSM"].measured.deviation)
    )
    assert hardened["Sieve"] == values["=hardened", "Transferred"].sieve.value and hardened["FGSM std"] is None
    study.write_text(small)
    assert re.search(r"plain \(paper\) +10.00 +20.00", cli("run", study, "--wide").out)

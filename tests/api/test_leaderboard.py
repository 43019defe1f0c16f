import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from linear import Linear, Rounding, as_dataset, mid_grey, saved

import robench
from robench.attacks.findings import Finding, codes
from robench.results.attack import pack_bits, threat_key
from robench.results.record import store_run

X, Y = mid_grey(100)
NASTY = '=1+<img src=x onerror="document.title=1">|\\input{x}_$[red]\x1b[2J'


@pytest.fixture(scope="module")
def real():
    return robench.attack(Linear(), dataset=as_dataset(X, Y), eps="8/255", attack="fgsm", store=False)[0]


@pytest.fixture
def stored(real):
    """Stores a result in which the images of `robust` are the ones left right."""

    def store(model, robust, **changes):
        bits = np.isin(np.arange(100), robust)
        values = {"robust_bits": pack_bits(bits), "robust_correct": int(bits.sum()), "robust_accuracy": bits.mean()}
        names = {"model": model, "model_checksum": model, "attack": "sieve", "weak": False}
        row = real.model_copy(update=values | names | changes)
        store_run("attack", [row.model_copy(update={"threat": threat_key(row.norm, row.eps)})])

    return store


def test_models_rank_by_the_images_that_survived_every_attack(stored):
    stored("a", range(60))
    stored("a", range(30, 100), attack="pgd", weak=True)
    stored("b", range(50), attack="fgsm", weak=True)
    stored("c", range(2, 50), verdict="suspect")
    rows = robench.leaderboard()
    assert [(row.rank, row.model, row.robust_correct) for row in rows] == [(1, "b", 50), (2, "c", 48), (3, "a", 30)]
    assert [(row.weak, row.verdict) for row in rows] == [(True, "ok"), (False, "suspect"), (False, "ok")]
    assert [row.tied_with_next for row in rows] == [True, False, False]
    assert rows[0].p_value == pytest.approx(0.5) and rows[2].attacks == ["pgd", "sieve"]


def test_the_same_weights_under_two_names_share_their_worst_case(stored):
    stored("mine", range(30), repeat={"model": "mine@digits"})
    stored("mine-last", range(90), model_checksum="mine", attack="fgsm", weak=True)
    for name in ("mine@digits", "mine-last"):
        assert [(row.robust_correct, row.weak) for row in robench.leaderboard(name)] == [(30, False)]
    with pytest.raises(robench.InputError, match="did you mean 'mine-last'"):
        robench.leaderboard("mine,mine-lost")


def test_a_random_model_does_not_lose_its_chance_errors_run_after_run(stored):
    for start in (0, 20):
        stored("noisy", range(start, start + 70), finding_codes=codes({Finding.RANDOM}))
    assert robench.leaderboard()[0].robust_correct == 70


def test_only_equal_images_and_threat_models_rank_together(stored):
    for name, change in {"a": {}, "b": {"eps": 0.031}, "c": {"norm": "l2"}, "d": {"data_fingerprint": "0"}}.items():
        stored(name, range(ord(name) - 90), **change)
    assert [row.rank for row in robench.leaderboard()] == [1] * 4
    assert {row.model for row in robench.leaderboard(norm="Linf", eps="8/255")} == {"a", "d"}
    with pytest.raises(robench.InputError, match="no stored result fits"):
        robench.leaderboard(dataset="cifar10")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "net.py").write_text("import linear\ndef build(): return linear.Linear()")
    for seed in (1, 2):
        torch.save(Linear(seed).state_dict(), tmp_path / f"{seed}.pth")
    return f"{tmp_path}/net.py:build", saved(tmp_path, X, Y)


def test_results_of_replaced_or_removed_entries_are_not_current(files, tmp_path, cli):
    def register(name, seed):
        robench.add_model(name, files[0], weights=tmp_path / f"{seed}.pth", dataset=files[1], replace=True)

    register("one", 1)
    register("two", 2)
    robench.transfer_matrix("one,two", attack="fgsm")
    robench.attack("one", eps="8/255", attack="pgd", steps=2)
    assert {row.model: len(row.transfers) for row in robench.leaderboard()} == {"one": 2, "two": 2}
    assert "Transfer on" in cli("leaderboard").out
    register("one", 2)
    (row,) = robench.leaderboard()
    assert (row.model, [cell.source for cell in row.transfers]) == ("two", ["two"])
    assert "replaced or removed: results of one" in cli("leaderboard").err
    robench.remove_model("two")
    register("one", 1)
    assert [row.model for row in robench.leaderboard()] == ["one"]


def test_results_of_an_overwritten_checkpoint_or_changed_code_are_not_current(files, tmp_path):
    def attack(**options):
        return robench.attack(files[0], dataset=files[1], eps=0.03, attack="fgsm", **options)[0].model_checksum

    attack(weights=tmp_path / "1.pth")
    assert len(robench.leaderboard()) == 1
    shutil.copy(tmp_path / "2.pth", tmp_path / "1.pth")
    assert robench.leaderboard() == []
    attack()
    (tmp_path / "net.py").write_text("import linear\ndef build(): return linear.Linear(seed=5)")
    latest = attack()
    assert [row.model_checksum for row in robench.leaderboard()] == [latest]


def test_a_masked_source_does_not_make_its_targets_suspect():
    robench.transfer_matrix([Rounding(1), Linear(2)], dataset=as_dataset(X, Y), attack="fgsm")
    assert {row.model: row.verdict for row in robench.leaderboard()} == {"Rounding": "suspect", "Linear": "ok"}


def test_with_nothing_stored_it_says_so(cli, tmp_path):
    assert cli("leaderboard", "--format", "json", "--plot", tmp_path / "empty.png").rows == []
    assert all("No current results" in cli("leaderboard", "--format", form).out for form in ("table", "html"))


def test_it_runs_no_model(stored):
    stored("a", range(5))
    code = "import sys, robench; assert robench.leaderboard() and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_names_stay_text_in_every_format(stored, cli, tmp_path):
    stored(NASTY, range(5))
    out = {form: cli("leaderboard", "--format", form).out for form in ("table", "csv", "latex", "markdown", "html")}
    assert not any("\x1b" in text for text in out.values())
    assert next(csv.DictReader(io.StringIO(out["csv"])))["model"].startswith("'=1+")
    assert "\\input" not in out["latex"] and "\\<img" in out["markdown"] and "<img src=x" not in out["html"]
    assert cli("leaderboard", "--plot", tmp_path / "names.svg").status == 0


PROBE = """<script>addEventListener("load", () => {
  const rows = document.querySelector("tbody").rows;
  const column = () => [...rows].map((row) => row.cells[1].textContent.trim()[0]).join("");
  const robust = document.querySelectorAll("th")[3], seen = [column()];
  for (const header of [robust, robust, document.querySelectorAll("th")[1]]) { header.click(); seen.push(column()); }
  const pictures = [...document.images].map((image) => image.naturalWidth > 0);
  document.body.textContent = "SEEN" + JSON.stringify({ seen, pictures, title: document.title }) + "END";
})</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_the_page_sorts_and_shows_its_plots_in_a_browser(stored, cli, tmp_path):
    for name, count in {"z": 100, "a": 9, "m": 40, NASTY: 20}.items():
        stored(name, range(count))
    page = cli("leaderboard", "--format", "html").out
    assert not re.search(r"https?:|src=\"(?!data:)", page)
    (tmp_path / "page.html").write_text(page + PROBE, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search("SEEN(.*)END", dom)[1]))
    assert found == {"seen": ["zm=a", "a=mz", "zm=a", "=amz"], "pictures": [True], "title": "Robustness leaderboard"}

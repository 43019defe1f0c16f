"""What version 1 stored still opens whole, and still belongs to its model.

`write_version_1.py` says how `v1/` was made. These tests use the command line and the public functions alone.
"""

import base64
import gzip
import json
import runpy
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import robench

HERE = Path(__file__).parent
V1 = HERE / "v1"
PLACEHOLDER = b"/STORED"


def read(path):
    return json.loads(path.read_bytes())


EXPECTED, CHECKSUMS = read(V1 / "expected.json"), read(V1 / "checksums.json")
CARDS = sorted(path.parent.name for path in V1.glob("home/models/*/digits.yaml"))


@pytest.fixture
def project(home, monkeypatch):
    """The stored home, and beside it the user's folder, which becomes the working one."""
    root = home.parent.resolve()
    shutil.copytree(HERE / "project", root / "project")
    for name in ("home", "project"):
        shutil.copytree(V1 / name, root / name, dirs_exist_ok=True)
    for path in [*root.rglob("*.json"), *root.rglob("*.yaml")]:
        path.write_bytes(path.read_bytes().replace(PLACEHOLDER, root.as_posix().encode()))
    for card in home.glob("models/*/digits.yaml"):  # weights that several cards share are kept once
        name = f"digits.{yaml.safe_load(card.read_bytes())['checksum'][:12]}.safetensors"
        shutil.copy(next(V1.glob(f"home/models/*/{name}")), card.parent)
    monkeypatch.chdir(root / "project")
    return root / "project"


@pytest.fixture
def rows_of(cli, project):
    def run(*arguments):
        ran = cli(*arguments, "--format", "json")
        assert ran.status == 0, ran.err
        return ran.rows

    return run


def stored(home, command):
    return [row for path in sorted(home.glob(f"results/{command}/*.json")) for row in read(path)["results"]]


def assert_holds(now, then, where=""):
    """Every value of `then` is in `now`, which may have more fields."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key}"
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for place, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{place}]")
    else:
        assert now == (pytest.approx(then, rel=1e-12) if isinstance(then, float) else then), where


def without(row, *keys):
    return {key: value for key, value in row.items() if key not in keys}


def place_of(row):
    """A fresh run adds the weights' file to the name."""
    return row["model"].removesuffix(" (linear.safetensors)"), row["data_fingerprint"], row["norm"], row["eps"]


def standing_of(standings, row):
    (found,) = [one for one in standings if place_of(one) == place_of(row)]
    return found


def places(standings):
    return sorted(map(place_of, standings))


def repeated(row, **changes):
    if ".py:" in row["model"]:  # a factory is named as it is typed, and `repeat` has its absolute path
        changes["model"] = row["model"]
    return [one.model_dump(mode="json") for one in robench.attack(**row["repeat"] | changes)]


def first_run(home, model):
    return next(row for row in stored(home, "attack") if row["model"] == model)


def files_under(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in folder.glob("[!.]*/**/*") if path.is_file()}


def negate(weights):
    save_file({key: -tensor for key, tensor in load_file(weights).items()}, "negated.safetensors")
    return Path("negated.safetensors")


@pytest.mark.parametrize("name", CARDS)
def test_a_card_opens_whole(rows_of, home, name):
    (shown,) = rows_of("models", "show", name)
    assert_holds(shown, yaml.safe_load((home / "models" / name / "digits.yaml").read_bytes()))


@pytest.mark.parametrize("name", ["mine", "trained"])
def test_a_card_still_builds_its_model(rows_of, name):
    (card,) = rows_of("models", "show", name)
    (row,) = rows_of("attack", "--model", name, "--attack", "fgsm", "--eps", 0)
    assert row["samples"] == card["samples"]
    assert row["clean_accuracy"] == pytest.approx(card["clean_accuracy"], abs=1.5 / card["samples"])


def test_results_of_attacks_open_whole(project, home):
    (fresh,) = robench.attack("mine", attack="fgsm", eps=0, samples=2, store=False)
    rows = [*stored(home, "attack"), *read(project / "baseline.json")["results"]]
    assert any(row["per_class"] for row in rows) and any(row["attack"] == "worst-case" for row in rows)
    for row in rows:
        assert_holds(type(fresh).model_validate(row).model_dump(mode="json"), without(row, "gates"))


def test_a_transfer_matrix_opens_whole(rows_of, home):
    cells = {(cell["source"], cell["model"]): cell for row in rows_of("leaderboard") for cell in row["transfers"]}
    assert len(cells) == 4
    for cell in stored(home, "transfer-matrix"):
        assert_holds(cells[cell["source"], cell["model"]], cell)


def test_the_leaderboard_is_as_it_was(rows_of):
    standings = rows_of("leaderboard")
    assert places(standings) == places(EXPECTED["leaderboard"])
    for then in EXPECTED["leaderboard"]:
        now = standing_of(standings, then)
        assert_holds(now, without(then, "transfers", "findings"))
        assert [cell["source"] for cell in now["transfers"]] == then["transfers"]
        assert len(now["findings"]) == len(then["findings"])


def test_a_stored_run_can_be_repeated(project, home):
    then = stored(home, "attack")[:3]
    keys = ("model", "attack", "norm", "eps", "samples", "clean_bits", "data_fingerprint", "weights_digest")
    assert_holds(repeated(then[0]), [{key: row[key] for key in keys} for row in then])


@pytest.mark.parametrize("model", ["mine", "trained", "nets.py:linear", "small-cnn"])
def test_a_fresh_run_joins_the_stored_ones(rows_of, home, model):
    old = first_run(home, model)
    (fresh,) = repeated(old, attack="cw", steps=1, seed=7)
    standings = rows_of("leaderboard")
    assert places(standings) == places(EXPECTED["leaderboard"])
    now, then = standing_of(standings, old), standing_of(EXPECTED["leaderboard"], old)
    assert now["model_checksum"] == fresh["model_checksum"]
    assert set(now["attacks"]) == {*then["attacks"], "cw"}
    assert now["robust_accuracy"] <= then["robust_accuracy"]
    assert sum(len(row["transfers"]) for row in standings) == 4


def test_a_random_model_keeps_its_lowest_single_figure(rows_of, home):
    runs = [row for row in stored(home, "attack") if row["model"] == "nets.py:Noisy"]
    bits = [np.frombuffer(base64.b64decode(row["robust_bits"]), np.uint8) for row in runs]
    stood_every_run = np.unpackbits(np.bitwise_and.reduce(bits)).sum()
    standing = standing_of(rows_of("leaderboard"), runs[0])
    assert standing["robust_accuracy"] == pytest.approx(min(row["robust_accuracy"] for row in runs))
    assert standing["robust_correct"] > stood_every_run
    assert standing["verdict"] == "suspect"


def test_results_go_with_a_replaced_entry_and_return_with_it(rows_of):
    def register(weights):
        options = {"dataset": "digits", "mean": 0.25, "std": 0.5, "allow_low_accuracy": True}
        robench.add_model("mine", "nets.py:linear", weights=weights, replace=True, **options)

    register(negate("linear.safetensors"))
    standings = rows_of("leaderboard")
    assert places(standings) == places(row for row in EXPECTED["leaderboard"] if row["model"] != "mine")
    assert [cell["source"] for row in standings for cell in row["transfers"]] == ["trained"]
    register("linear.safetensors")
    assert places(rows_of("leaderboard")) == places(EXPECTED["leaderboard"])


def test_results_go_with_a_replaced_weights_file(rows_of):
    negate("linear.safetensors").replace("linear.safetensors")
    assert {row["model"] for row in rows_of("leaderboard")} == {"mine", "trained", "small-cnn"}


def test_a_baseline_passes_its_own_model(project):
    result = robench.run("suite.yaml")
    worst = read(project / "baseline.json")["results"][-1]
    assert result.passed, result.explain()
    assert [gate.reference for gate in result.gates] == [0.5, worst["clean_accuracy"], worst["robust_accuracy"]]


def test_a_baseline_fails_a_worse_model(cli, project):
    suite = yaml.safe_load((project / "suite.yaml").read_bytes())
    suite["models"][0] |= {"weights": negate("linear.safetensors").name, "allow_low_accuracy": True}
    del suite["gates"][0]  # the floor
    (project / "suite.yaml").write_text(yaml.safe_dump(suite), encoding="utf-8")
    ran = cli("run", "suite.yaml", "--format", "json")
    assert ran.status == 1, ran.err
    assert [gate["outcome"] for row in ran.rows for gate in row["gates"]] == ["failed", "failed"]


@pytest.mark.parametrize("images", EXPECTED["verdicts"])
def test_a_detector_gives_its_scores(rows_of, images):
    then = [without(row, "verdict", "detector") for row in EXPECTED["verdicts"][images]]
    assert_holds(rows_of("detect", "--detector", "detector.json", "--images", images), then)


@pytest.mark.parametrize("examples", EXPECTED["examples"])
def test_examples_give_their_accuracy(rows_of, examples):
    """That of the arrays is near chance, which would stop the run if they were not known to be attacked."""
    (row,) = rows_of("attack", "--model", "mine", "--dataset", examples, "--attack", "fgsm", "--eps", 0)
    assert_holds(row, EXPECTED["examples"][examples])


@pytest.mark.parametrize("settings", [{}, {"adapt": False}], ids=["as it was", "with its recipe as written"])
def test_a_study_trains_nothing_again(rows_of, project, home, settings):
    study = yaml.safe_load((project / "study.yaml").read_bytes())
    study["training"] |= settings
    (project / "study.yaml").write_text(yaml.safe_dump(study), encoding="utf-8")
    before = files_under(home / "models", home / "training")
    (row,) = rows_of("run", "study.yaml")
    assert row["measured"]["samples"] == 10
    assert files_under(home / "models", home / "training") == before


@pytest.fixture(scope="module")
def shapes():
    return json.loads(gzip.decompress((V1 / "shapes.json.gz").read_bytes()))


@pytest.mark.parametrize("name", CHECKSUMS)
def test_checksums_and_fingerprints_are_as_they_were(project, shapes, name):
    case, exact = CHECKSUMS[name], runpy.run_path("exact.py")
    x, y = exact["images"]()
    np.savez("images.npz", x=x, y=y)
    torch.save(exact["weights"](shapes[case["network"]]), "exact.pth")
    options = dict(case["options"])
    if "in memory" in name:
        options["model"] = runpy.run_path(str(project / "nets.py"))[options["model"]]()
    idle = {"attack": "exact.py:unchanged", "norm": "l1", "eps": 0, "batch_size": 64}  # the least work on the model
    (row,) = robench.attack(**options, **idle, weights="exact.pth", allow_low_accuracy=True, store=False)
    assert row.data_fingerprint == case["data_fingerprint"]
    # Version 1's checksum holds the bytecode of a user's own class, here Python 3.11's, and timm's attributes.
    same_timm = version("timm").startswith(f"{EXPECTED['versions']['timm']}.")
    if {"Own": False, "timm": same_timm}.get(case["network"], True):
        assert row.source_checksum == case["model_checksum"]

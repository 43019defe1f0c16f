"""No output destroys a file, and no earlier report outlives a failed run."""

import errno
import io
import json
import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from long_runs import project, write_images  # noqa: F401
from PIL import Image

import robench
from robench.cli import main
from robench.execution.chunk import Chunk

pytestmark = pytest.mark.usefixtures("project", "short_recheck")

ATTACK = ["attack", "--model", "nets.py:Net", "--dataset", "data.npz", "--eps", "0.02", "--attack", "fgsm"]
SUITE = "models: nets.py:Net\ndata: data.npz\nthreats: 0.02\nattacks: fgsm\ngates: [{floor: 1%}]\n"
REPORTS = ["--junit", "gates.xml", "--summary", "summary.md", "--output", "out.json"]


@pytest.fixture(autouse=True)
def suite(project):  # noqa: F811
    Path("suite.yaml").write_text(SUITE)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.parts[0] != "home"}


@pytest.fixture
def refused(cli, monkeypatch):
    """Runs a command that must stop before any attack, and change no file."""

    def run(*command):
        before = contents()
        with monkeypatch.context() as patch:
            patch.setattr(Chunk, "run", lambda *_: pytest.fail("work began"))
            ran = cli(*command)
        assert ran.status == 2 and contents() == before, ran.err
        return ran.err

    return run


def write_photos():
    Path("photos/a").mkdir(parents=True)
    Image.new("L", (4, 4)).save("photos/a/0.png")
    Path("photos/test.csv").write_text("file,label\na/0.png,0\n")


@pytest.mark.parametrize(
    "command",
    [
        [*ATTACK, "--dataset", "photos", "--output", "photos/test.csv"],
        [*ATTACK, "--output=photos/test.csv"],
        [*ATTACK, "--output", "layers.py"],
        [*ATTACK, "--output", "__init__.py"],
        [*ATTACK, "--output", "config.json"],
        [*ATTACK, "--output", "symbolic.txt"],
        [*ATTACK, "--output", "hard.txt"],
        [*ATTACK, "--plot", "photos/a/0.png"],
        [*ATTACK, "--save-adversarial", "train.npz"],
        ["run", "suite.yaml", "--summary", "nets.py"],
        ["run", "suite.yaml", "--summary", "report.md"],
        ["run", "suite.yaml", "--junit", "data.npz"],
        ["run", "fsr", "--size", "smoke", "--report", "."],
        ["run", "baseline.yaml", "--update-baselines"],
        ["train", "--arch", "nets.py:Net", "--output", "nets.py"],
        ["detect", "--model", "small-cnn", "--save-detector", "config.json"],
        ["models", "list", "--output", "suite.yaml"],
        ["leaderboard", "--output", "data.npz"],
    ],
    ids=lambda command: " ".join([command[0], *command[-2:]]),
)
def test_a_file_of_another_kind_is_never_replaced(refused, command):
    write_photos()
    write_images("train.npz", 5)
    Path("__init__.py").touch()
    Path("config.json").write_text('{"depth": 28}')
    Path("report.md").write_text("# My notes\n")
    Path("baseline.yaml").write_text(SUITE.replace("floor: 1%", "baseline: train.npz"))
    Path("symbolic.txt").symlink_to("layers.py")
    os.link("layers.py", "hard.txt")
    assert "would overwrite" in refused(*command)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(("option", "name"), [("--output", "out.json"), ("--save-adversarial", "out.npz")])
def test_an_earlier_output_that_the_models_code_reads_is_kept(cli, refused, option, name, link):
    assert cli(*ATTACK, option, name).status == 0
    if link:
        link(name, "other")
    with Path("layers.py").open("a") as file:
        file.write(f"open({'other' if link else name!r}, 'rb').close()\n")
    assert "which this command reads" in refused(*ATTACK, option, name)


def test_examples_do_not_replace_themselves_through_a_hard_link():
    options = {"eps": 0.02, "attack": "fgsm", "save_adversarial": "out.npz"}
    robench.attack("nets.py:Net", dataset="data.npz", **options)
    os.link("out.npz", "again.npz")
    with pytest.raises(robench.InputError, match="which this command reads"):
        robench.attack("nets.py:Net", dataset="again.npz", **options)


def test_a_plot_never_joins_the_images(refused):
    write_photos()
    assert "one of the images" in refused(*ATTACK, "--dataset", "photos", "--plot", "photos/a/plot.png")


def test_a_stored_result_is_kept(cli, refused, home):
    cli(*ATTACK)
    (stored,) = home.glob("results/attack/*.json")
    assert "a stored result" in refused("leaderboard", "--output", stored) and stored.exists()


def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_result(cli, monkeypatch):
    def run_chunk(*arguments, real=Chunk.run):
        Path("out.json").write_text("mine")
        return real(*arguments)

    monkeypatch.setattr(Chunk, "run", run_chunk)
    ran = cli(*ATTACK, "--output", "out.json")
    assert (ran.status, ran.rows[0]["samples"], Path("out.json").read_text()) == (4, 120, "mine")


@pytest.mark.parametrize(
    "command",
    [
        [*ATTACK, "--output", "empty", "--plot", "out.png", "--save-adversarial", "fgsm"],
        [*ATTACK, "--output", "link.csv", "--plot", "out.pdf", "--save-adversarial", "out.npz"],
        ["run", "suite.yaml", *REPORTS],
    ],
)
def test_a_command_replaces_its_own_outputs(cli, command):
    Path("empty").touch()
    Path("link.csv").symlink_to("linked.csv")
    assert cli(*command).status == 0
    first = contents()
    assert cli(*command).status == 0 and contents().keys() == first.keys() and Path("link.csv").is_symlink()


def test_a_reformatted_baseline_is_updated(cli):
    Path("suite.yaml").write_text(SUITE.replace("floor: 1%", "baseline: base.json"))
    assert cli("run", "suite.yaml", "--update-baselines").status == 0
    Path("base.json").write_text(json.dumps(json.loads(Path("base.json").read_text()), sort_keys=True))
    assert cli("run", "suite.yaml", "--update-baselines").status == 0


@pytest.mark.parametrize(
    "failing",
    [["absent.yaml"], ["deep.yaml"], ["suite.yaml", "--devise", "cpu"], ["suite.yaml", "--format", "jsn"], []],
    ids=str,
)
def test_no_earlier_pass_outlives_a_failure(cli, failing):
    Path("deep.yaml").write_text("models: " + "[" * 50_000 + "]" * 50_000)
    assert cli("run", "suite.yaml", *REPORTS).status == 0
    passed = Path("out.json").read_bytes()
    ran = cli("run", *failing, *REPORTS)
    assert ran.status == 2 and not Path("out.json").exists() and "passed" not in Path("summary.md").read_text()
    assert ElementTree.parse("gates.xml").getroot().get("errors") == "1"
    assert Path(".out.json.earlier").read_bytes() == passed and ".out.json.earlier" in ran.err
    assert cli("run", "suite.yaml", *REPORTS).status == 0 and not list(Path().glob(".*.earlier"))


def test_one_refused_report_leaves_no_other_standing(cli):
    assert cli("run", "suite.yaml", *REPORTS).status == 0
    assert cli("run", "suite.yaml", *REPORTS, "--summary", "nets.py").status == 2
    assert not Path("out.json").exists() and "would overwrite nets.py" in Path("gates.xml").read_text()


def test_earlier_reports_are_gone_before_the_work_starts(cli, monkeypatch):
    command = [*ATTACK, "--output", "out.md", "--plot", "out.svg"]
    assert cli(*command).status == 0
    assert cli(*command, "--help").status == 0 and Path("out.md").exists()
    left = []  # what a SIGKILL would leave
    monkeypatch.setattr(Chunk, "run", lambda *_: left.append([*Path().glob("out.*")]))
    assert cli(*command).status == 4 and left == [[]]


@pytest.mark.parametrize("ending", ["", "oops: [\n"])
def test_a_baseline_is_not_taken_for_an_earlier_report(cli, refused, ending):
    cli(*ATTACK, "--output", "base.json")
    shutil.copy("base.json", "other.json")
    Path("suite.yaml").write_text(SUITE.replace("floor: 1%", "baseline: base.json") + ending)
    assert "would overwrite base.json" in refused("run", "suite.yaml", "--output", "base.json")
    assert "would overwrite other.json" in refused("run", "suite.yaml", "--summary", "other.json")


@pytest.mark.parametrize(("form", "encoding", "text"), [("table", "cp1252", "Linf"), ("html", "utf-8", "L∞")])
def test_a_pipe_that_lacks_the_symbols(monkeypatch, form, encoding, text):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main([*ATTACK, "--format", form])
    assert text in pipe.buffer.getvalue().decode(encoding)


def test_a_full_disk_is_named_when_a_model_is_added(cli, monkeypatch):
    def disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", disk_full)
    ran = cli("models", "add", "mine", "--model", "nets.py:Net", "--dataset", "data.npz")
    assert ran.status == 4 and "error: cannot write mine to " in ran.err and ran.err.endswith("left on device\n")

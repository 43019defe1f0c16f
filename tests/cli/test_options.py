"""How options reach the API, and how `--help` shows them."""

import os
import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import robench
from robench.cli import options
from robench.cli.options import GroupedOptions, Option, group, takes
from robench.loading.options import LoadOptions

ATTACKING = ["attack", "transfer-matrix", "detect", "spectrum", "explain"]
OTHERS = ["run", "train", "recipes", "leaderboard", "models", "models add", "models list", "models remove"]


def sections(text):
    return re.findall(r"^(\w[\w -]*):$", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("--mean 0.5 --allow-low-accuracy", {"mean": "0.5", "allow_low_accuracy": True}),
        ("--no-random-start --seed 0", {"random_start": False, "seed": 0}),
        ("--models a --model b", {"model": ["a", "b"]}),
    ],
)
def test_a_command_gets_only_the_given_options(arguments, expected):
    app, seen = typer.Typer(), []

    @app.command()
    @takes(options.MODELS, options.LOADING, options.STEPS, options.EXECUTION)
    def command(**given):
        seen.append(given)

    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert seen == [expected]


def test_every_loading_keyword_is_an_option():
    assert {option.name for option in options.LOADING} == LoadOptions.__annotations__.keys()


@pytest.mark.parametrize("command", ATTACKING)
def test_every_attacking_command_passes_on_devices_and_ray(cli, monkeypatch, command):
    seen = {}

    def api(*_, **given):
        seen.update(given)
        raise robench.InputError("far enough")

    monkeypatch.setitem(vars(robench), command.replace("-", "_"), api)
    cli(command, "--eps", "0.1", "--device", "cuda:0,cuda:1", "--ray", "local", "--format", "json")
    assert seen == {"eps": ["0.1"], "device": "cuda:0,cuda:1", "ray": "local"}


def test_help_is_grouped_by_topic(cli):
    assert sections(cli("--help").out)[1:] == ["Evaluate robustness", "Analyse attacks", "Train and manage models"]
    topics = "Model, Preprocessing, Data, Threat model, Attack, Adaptive attack, Gate, Output, Execution, Options"
    assert sections(cli("attack", "--help").out) == topics.split(", ")


@pytest.mark.parametrize("command", ["", *ATTACKING, *OTHERS])
def test_help_is_ascii_and_fits_80_columns(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    ran = cli(*command.split(), "--help")
    assert ran.status == 0 and ran.out.isascii() and max(map(len, ran.out.splitlines())) <= 80


def test_help_shows_brackets_literally():
    app = typer.Typer(rich_markup_mode=None)
    app.command(cls=GroupedOptions)(takes(group("Topic", Option("--one", "N", "[bold] in [0, 1]")))(lambda: None))
    assert "[bold] in [0, 1]" in CliRunner().invoke(app, "--help").output


def test_a_commands_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "robench", "attack", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert ran.returncode == 0 and not re.search(r"\| +(torch|numpy|matplotlib)$", ran.stderr, re.MULTILINE)


@pytest.mark.parametrize("arguments", ["attack", "attack --eps 0.1 --steps many", "attack --bad", "models show"])
def test_a_usage_error_is_one_plain_message(cli, arguments):
    ran = cli(*arguments.split())
    assert (ran.status, ran.out) == (2, "") and ran.err.splitlines()[-1].startswith("Error: ")

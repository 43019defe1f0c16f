import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

from robench.cli import main

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers share the cores, and torch is not imported yet

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has its own registry, results and data folder."""
    monkeypatch.setenv("ROBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ROBENCH_DATA", raising=False)
    return tmp_path / "home"


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.out, self.err
        return json.loads(self.out)["results"]


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Ran(stopped.value.code or 0, *capsys.readouterr())

    return run

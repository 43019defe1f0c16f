import json
import os
from dataclasses import dataclass, replace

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


@pytest.fixture
def short_escalation(monkeypatch):
    """Every stage of sieve's escalation, with fewer steps: for models that must give way to less than the full effort."""
    from robench.attacks.sieve import escalation

    stages = [(share, steps // 4) for share, steps in escalation.FROM_BOUNDARY]
    searches = [replace(one, queries=one.queries // 20) for one in escalation.SEARCH_ROUNDS]
    monkeypatch.setattr(escalation, "FROM_BOUNDARY", stages)
    monkeypatch.setattr(escalation, "SEARCH_ROUNDS", searches)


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

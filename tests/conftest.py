import gc
import json
import os
from dataclasses import dataclass, replace

import pytest
from hypothesis import settings

from robench.cli import main
from robench.runtime.allocator import keep_freed_memory

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers share the cores, and torch is not imported yet

# As the command line does in a process of its own.
gc.set_threshold(100_000)
keep_freed_memory()

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


SLOWEST_FIRST = (
    "test_attack.py",
    "test_study_runs.py",
    "test_devices.py",
    "test_diagnostics.py",
    "test_docs.py",
    "test_recheck.py",
    "test_sieve.py",
    "test_version_1.py",
    "test_resume.py",
    "test_workers.py",
    "test_train.py",
    "test_attacks.py",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would hand out the files with the most tests first
    if not any("on_device" in argument for argument in config.args):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests expect the CPU's exact numbers


def pytest_collection_modifyitems(items):
    """The quick files come last, so that the workers finish together."""
    places = {name: place for place, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has its own registry, results and data folder."""
    monkeypatch.setenv("ROBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ROBENCH_DATA", raising=False)
    return tmp_path / "home"


@pytest.fixture
def short_escalation(monkeypatch):
    """Every stage of sieve's escalation, with fewer steps: for models that must give way to less than its best."""
    from robench.attacks.sieve import escalation

    searches = [replace(one, queries=one.queries // 20) for one in escalation.SEARCH_ROUNDS]
    monkeypatch.setattr(escalation, "FROM_BOUNDARY", shortened(escalation.FROM_BOUNDARY))
    monkeypatch.setattr(escalation, "SEARCH_ROUNDS", searches)


@pytest.fixture
def short_recheck(monkeypatch):
    """Likewise sieve's recheck, which is half of a small run: for tests that do not rest on what it finds."""
    from robench.attacks.sieve import recheck

    searches = [(replace(one, queries=one.queries // 20), *rest) for one, *rest in recheck.SEARCH_ROUNDS]
    monkeypatch.setattr(recheck, "FROM_BOUNDARY", shortened(recheck.FROM_BOUNDARY))
    monkeypatch.setattr(recheck, "SEARCH_ROUNDS", searches)


def shortened(stages):
    return [(share, steps // 4) for share, steps in stages]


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

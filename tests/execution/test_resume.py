import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from long_runs import A_CHUNK_IS_KEPT, ANALYSES, linear_images, project, weights, without, write_images  # noqa: F401
from torch import nn

import robench
from robench.attacks.base import Attack
from robench.data import saving
from robench.evaluation.attack_chunk import AttackChunk
from robench.evaluation.config import parse_options
from robench.evaluation.task import EvalTask
from robench.execution import resume
from robench.execution.chunk import Chunk, Cost
from robench.execution.runner import CHUNK_IMAGES
from robench.files import scratch_folder
from robench.loading.model_and_data import load_model_and_data

pytestmark = pytest.mark.usefixtures("project", "short_recheck")

COMMAND = ["attack", "--model", "nets.py:Net", "--dataset", "data.npz", "--eps", "0.05", "--format", "json"]
QUICK = [*COMMAND, "--attack", "pgd:steps=3"]


@pytest.fixture
def attacked(monkeypatch):
    """Every chunk that is really attacked. Ctrl-C comes once the list is `stop_at` long."""

    class Attacked(list):
        stop_at = None

    def counting(chunk, *rest, run=Chunk.run):
        # The others only score images, or check kept work.
        if chunk.threats[0].eps if isinstance(chunk, AttackChunk) else isinstance(chunk.examples, Attack):
            if len(chunks) == chunks.stop_at:
                chunks.stop_at = None
                signal.raise_signal(signal.SIGINT)
            chunks.append(chunk)
        return run(chunk, *rest)

    chunks = Attacked()
    monkeypatch.setattr(Chunk, "run", counting)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield chunks
    signal.signal(signal.SIGINT, before)


def interrupt(cli, attacked, command, after=2):
    attacked.stop_at = len(attacked) + after
    assert cli(*command).status == 130
    attacked.clear()


def kept():
    return list(Path().glob(A_CHUNK_IS_KEPT))


def disk_full(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_ends_with_one_line_and_the_same_command_resumes(cli, attacked, monkeypatch, name, status):
    whole = cli(*QUICK, "--save-adversarial", "whole.npz")
    attacked.clear()
    monkeypatch.setenv("MISHAP", f"{name} {A_CHUNK_IS_KEPT}")
    stopped = cli(*QUICK, "--save-adversarial", "out.npz")
    assert (stopped.status, stopped.out, stopped.err) == (status, "", f"Stopped by {name}. The same command resumes.\n")
    assert not [*Path().rglob("*.partial"), *Path().glob("out.npz")]

    attacked.clear()
    resumed = cli(*QUICK, "--save-adversarial", "out.npz")
    assert len(attacked) == 2 and "Resuming" in resumed.err
    assert without(resumed.rows) == without(whole.rows)
    assert np.array_equal(np.load("out.npz")["x"], np.load("whole.npz")["x"])
    assert not list(Path("home/unfinished").iterdir())


def test_a_killed_process_resumes_and_its_scratch_is_cleared(cli, attacked, monkeypatch):
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 1000)
    write_images("data.npz", 3000)
    command = [*QUICK, "--save-adversarial", "out.npz"]
    whole = cli(*QUICK)
    environment = os.environ | {"MISHAP": f"SIGKILL {A_CHUNK_IS_KEPT}"}
    assert subprocess.run([sys.executable, "-m", "robench", *command], env=environment).returncode == -signal.SIGKILL
    attacked.clear()
    assert without(cli(*command).rows) == without(whole.rows)
    assert len(attacked) == 2
    assert not list(Path().rglob("*.partial"))


def test_several_models_and_attacks_resume_as_a_whole(cli, attacked):
    Path("other.py").write_text("import layers\nbuild = layers.Head")
    command = [*COMMAND, "--model", "other.py:build", "--attack", "fgsm,pgd:steps=3", "--eps", "0.02"]
    whole = cli(*command)
    interrupt(cli, attacked, command, after=10)
    assert without(cli(*command).rows) == without(whole.rows)
    assert len(attacked) == 12 - 10


@pytest.mark.parametrize("command", ANALYSES.values(), ids=ANALYSES)
def test_every_command_resumes(cli, attacked, command):
    whole = cli(*command)
    chunks = len(attacked)
    interrupt(cli, attacked, command)
    resumed = cli(*command)
    assert "Resuming" in resumed.err and "Resuming" not in whole.err
    assert len(attacked) == chunks - 2 and not kept()
    assert without(resumed.rows, "forward_passes") == without(whole.rows, "forward_passes")


def test_seconds_include_the_earlier_run(cli, attacked):
    interrupt(cli, attacked, QUICK)
    earlier = 0
    for path in kept():
        results = torch.load(path, weights_only=False)
        results.costs[0] += Cost(seconds=100)
        earlier += 100
        torch.save(results, path)
    assert cli(*QUICK).rows[0]["seconds"] > earlier == 200


def test_an_escalated_run_resumes_to_the_same_result(attacked, short_escalation):
    class Noisy(nn.Module):
        """Its gradients are NaN, which makes sieve escalate."""

        def forward(self, x):
            return (x.flatten(1) - 0.5) @ weights().T + (x * 0).sqrt().sum() * 0

    def run():
        rows = robench.attack(Noisy(), dataset=linear_images(80), eps=0.45)
        return without([row.model_dump() for row in rows])

    whole = run()
    attacked.stop_at = len(attacked) + 1
    with pytest.raises(KeyboardInterrupt):
        run()
    assert len(kept()) == 1
    assert run() == whole and whole[0]["verdict"] == "suspect"


CHANGES = {
    "weights": lambda: torch.save({"head.weight": weights() * 1.01}, "w.pt"),
    "code": lambda: Path("layers.py").write_text(Path("layers.py").read_text().replace("- 0.5", "- 0.5001")),
    "images": lambda: write_images("data.npz", 120, seed=1),
    "eps": ["--eps", "0.051"],
    "norm": ["--norm", "l2"],
    "steps": ["--step-size", "0.01"],
    "seed": ["--seed", "1"],
    "samples": ["--samples", "119"],
    "target": ["--target", "1"],
    "normalisation": ["--mean", "0.001", "--std", "1"],
    "batch size": ["--batch-size", "7"],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_nothing_else_picks_up_the_state(cli, attacked, change):
    torch.save({"head.weight": weights()}, "w.pt")
    command = [*QUICK, "--weights", "w.pt"]
    interrupt(cli, attacked, command)
    if callable(change):
        change()
    other = cli(*command, *([] if callable(change) else change))
    assert other.status == 0 and "Resuming" not in other.err
    assert len(attacked) == 3
    assert len(kept()) == 2


def test_another_release_does_not_pick_up_the_state(cli, attacked, monkeypatch):
    interrupt(cli, attacked, QUICK)
    monkeypatch.setattr("robench.evaluation.task.__version__", "99")
    assert cli(*QUICK).status == 0 and len(attacked) == 3


def test_damaged_state_is_worked_out_again(cli, attacked):
    whole = cli(*QUICK)
    interrupt(cli, attacked, QUICK)
    cut, flipped = kept()
    cut.write_bytes(cut.read_bytes()[:500])
    content = bytearray(flipped.read_bytes())
    content[300] ^= 1
    flipped.write_bytes(content)
    assert without(cli(*QUICK).rows) == without(whole.rows)
    assert len(attacked) == 3


def test_an_identical_command_may_finish_in_the_middle_of_this_one(monkeypatch):
    def run():
        return without([row.model_dump() for row in robench.attack("nets.py:Net", dataset="data.npz", eps=0.3)])

    def overtaken(*arguments, run_chunk=Chunk.run):
        if kept():
            monkeypatch.setattr(Chunk, "run", run_chunk)
            results.append(run())
        return run_chunk(*arguments)

    results = []
    monkeypatch.setattr(Chunk, "run", overtaken)
    results.append(run())
    assert results[0] == results[1] == run()
    assert not kept()


def test_abandoned_state_goes_after_a_month(cli, attacked):
    interrupt(cli, attacked, QUICK)
    long_ago = time.time() - 31 * 86_400
    os.utime(kept()[0].parent, (long_ago, long_ago))
    cli(*COMMAND, "--attack", "fgsm")
    assert not kept()


def test_without_store_nothing_is_written(home):
    robench.attack("nets.py:Net", dataset="data.npz", eps=0.05, attack="fgsm", store=False)
    assert not home.exists()


@contextmanager
def started(model, spec):
    config, executor, _ = parse_options(spec, 0.05, {})
    task = EvalTask(load_model_and_data(model, dataset="data.npz"), config)
    with executor, task.started(executor) as run:
        (attack,), parts = config.attacks, run.split(None)
        yield run, [AttackChunk(*part, attack, config.threats, rechecks=8, keep_examples=True) for part in parts]


class Dithered(nn.Module):
    def forward(self, x):
        return (x.flatten(1) - 0.5 + 0.01 * torch.randn_like(x).flatten(1)) @ weights().T


@pytest.mark.parametrize(
    ("model", "spec"), [("nets.py:Net", "sieve"), (Dithered(), "pgd:steps=3"), ("nets.py:Net", "torchattacks:PGD")]
)
def test_a_chunk_does_not_depend_on_those_before_it(model, spec):
    def last_of(*indices):
        with started(model, spec) as (run, chunks):
            *_, (_, results) = run.runner.run([chunks[index] for index in indices], lambda done: None)
        return resume.digest(results.attacked, results.findings, results.costs[0].forward_passes)

    assert last_of(1) == last_of(0, 1) != last_of(0)


def test_an_unwritable_home_costs_only_resuming(cli, home):
    home.write_text("")
    ran = cli(*QUICK)
    assert ran.status == 0 and ran.rows[0]["samples"] == 120
    assert ran.err.count("without a way to resume") == 1


def test_state_never_takes_the_last_of_the_disk(cli, attacked, monkeypatch):
    monkeypatch.setattr(resume, "SPARE_BYTES", 2**62)
    interrupt(cli, attacked, QUICK)
    assert not kept()


def test_state_stays_until_the_result_is_stored(cli, attacked, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("robench.results.record.write_text", disk_full)
        first = cli(*QUICK)
    attacked.clear()
    assert without(cli(*QUICK).rows) == without(first.rows)
    assert not attacked and not kept()


@pytest.mark.parametrize("option", ["--output", "--plot", "--save-adversarial"])
def test_an_unwritable_output_is_found_before_any_work(cli, attacked, option):
    ran = cli(*QUICK, option, "data.npz/out." + {"--plot": "png"}.get(option, "npz"))
    assert ran.status == 2 and "cannot write" in ran.err and not attacked


@pytest.mark.parametrize(
    ("option", "file", "failing"),
    [
        ("--output", "out.json", "robench.cli.output.write_text"),
        ("--plot", "out.png", "robench.render.plots.save_figure"),
    ],
)
def test_an_output_that_fails_at_the_end_loses_no_result(cli, monkeypatch, home, option, file, failing):
    monkeypatch.setattr(failing, disk_full)
    ran = cli(*QUICK, option, file)
    assert ran.status == 4 and f"cannot write {file}: No space left" in ran.err
    assert ran.rows[0]["samples"] == 120 and list(home.glob("results/attack/*.json"))


@pytest.mark.parametrize("step", ["_keep", "commit"])
def test_examples_that_cannot_be_saved_lose_neither_results_nor_work(cli, attacked, monkeypatch, step):
    with monkeypatch.context() as patch:
        patch.setattr(saving.ArrayWriter, step, disk_full)
        ran = cli(*QUICK, "--save-adversarial", "out.npz")
    assert ran.status == 4 and "cannot save the examples in out.npz: No space left" in ran.err
    assert not [*Path().rglob("*.partial"), *Path().glob("out.npz")]
    attacked.clear()
    assert without(cli(*QUICK, "--save-adversarial", "elsewhere.npz").rows) == without(ran.rows)
    assert not attacked and np.load("elsewhere.npz")["x"].shape == (120, 4, 4, 1)


class Cramped(nn.Module):
    """Runs out of memory above `most` images, in its forward pass or only in its backward pass."""

    def __init__(self, most, backward):
        super().__init__()
        self.most, self.backward = most, backward
        self.layer = nn.Linear(16, 4, bias=False)
        self.layer.weight.data = weights()

    def forward(self, x):
        def allocate(_=None):
            if len(x) > self.most:
                raise torch.OutOfMemoryError("CUDA out of memory")

        scores = self.layer(x.flatten(1) - 0.5)
        if not self.backward:
            allocate()
        elif scores.requires_grad:
            scores.register_hook(allocate)
        return scores


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"attack": "sieve", "save_adversarial": "pngs"},
        {"attack": "pgd:steps=3,fgsm", "batch_size": 64},
        {"attack": "cw-l2:steps=5:searches=2", "norm": "l2"},
        {"attack": "torchattacks:FGSM"},
        {"attack": "autoattack", "eps": 0.45},
    ],
    ids=lambda options: options["attack"],
)
def test_out_of_memory_shrinks_the_batch(options, backward):
    def run(most):
        rows = robench.attack(Cramped(most, backward), **{"dataset": linear_images(20), "eps": 0.1} | options)
        return [(row.robust_bits, row.verdict, row.findings) for row in rows]

    assert run(3) == run(10**6)


def test_a_model_that_fits_only_one_image_at_a_time():
    (row,) = robench.attack(Cramped(1, backward=True), dataset=linear_images(20), eps=0.1, attack="fgsm")
    assert row.verdict == "ok" and row.robust_correct < row.clean_correct == 20


def test_out_of_memory_at_one_image_is_a_failure_not_a_result():
    with pytest.raises(torch.OutOfMemoryError):
        robench.attack(Cramped(0, backward=True), dataset=linear_images(20), eps=0.1)


def test_scratch_in_use_is_not_taken_for_abandoned(tmp_path):
    with scratch_folder(tmp_path) as scratch, scratch_folder(tmp_path):
        assert scratch.exists()


def test_every_column_of_a_result_is_kept(attacked):
    with started("nets.py:Net", "fgsm") as (run, chunks):
        ((_, fresh),) = run.cache.run(run.runner, chunks[:1], lambda done: None)
        ((_, restored),) = run.cache.run(run.runner, chunks[:1], lambda done: None)
    assert len(attacked) == 1 and resume.digest(restored) == resume.digest(fresh)

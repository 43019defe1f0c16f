import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from long_runs import A_CHUNK_IS_KEPT, linear_images, project, weights, without  # noqa: F401
from torch import nn

import robench
from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.attacks.sieve import attack as sieve
from robench.attacks.sieve.recheck import Recheck
from robench.data.sources import load_images
from robench.evaluation import robustness as evaluation
from robench.evaluation.robustness import _chunk_size as real_chunk_size
from robench.execution import executor as site
from robench.execution import processes
from robench.execution.pool import TRIES, Link, Pool, WorkerLost
from robench.execution.ray_cluster import connected
from robench.execution.resume import code_digest
from robench.execution.worker import ModelPayload, Worker
from robench.loading.model_and_data import load_model_and_data

pytestmark = pytest.mark.usefixtures("project")

COMMAND = ["attack", "--model", "nets.py:Net", "--dataset", "data.npz", "--eps", "0.05", "--format", "json"]
QUICK = [*COMMAND, "--attack", "pgd:steps=3"]
OF_THE_WORKERS = ("forward_passes", "backward_passes", "environment")
ONE_AT_A_TIME = threading.Lock()


class Nearby(Link):
    """A worker in this process, behind pickle. It is lost on whatever request `fails` says."""

    def __init__(self, fails):
        self.worker, self.fails = Worker("cpu", torch.get_num_threads()), fails

    def send(self, *request):
        self.request = pickle.loads(pickle.dumps(request))

    def receive(self):
        if self.fails(self.request[0]):
            raise WorkerLost("unplugged")
        with ONE_AT_A_TIME:  # they share the global generator
            return self.worker.answer(*self.request)

    def end(self):
        pass


@pytest.fixture
def nearby(monkeypatch):
    def use(fails=lambda place, request: False):
        def start(place, places):
            return Nearby(lambda request: fails(place, request))

        monkeypatch.setattr(processes, "process_pool", lambda devices: Pool(start, "cpu", len(devices)))

    return use


def kill_a_worker_part_way(monkeypatch):
    monkeypatch.setenv("MISHAP", f"SIGKILL {A_CHUNK_IS_KEPT}")
    monkeypatch.setenv("SPARED", str(os.getpid()))


def test_two_processes_give_the_figures_of_one_though_one_is_killed(cli, monkeypatch):
    command = [*COMMAND, "--attack", "pgd:steps=3,fgsm"]
    alone = cli(*command, "--save-adversarial", "alone.npz")
    started = []
    monkeypatch.setattr(processes.subprocess, "Popen", recording(subprocess.Popen, started))
    kill_a_worker_part_way(monkeypatch)
    shared = cli(*command, "--save-adversarial", "shared.npz", "--device", "cpu,cpu")
    assert "A worker was lost (killed by signal 9)" in shared.err
    assert without(shared.rows, *OF_THE_WORKERS) == without(alone.rows, *OF_THE_WORKERS)
    assert np.array_equal(np.load("shared.npz")["x"], np.load("alone.npz")["x"])
    assert shared.rows[-1]["forward_passes"] >= alone.rows[-1]["forward_passes"]
    assert len(started) >= 2 and all(process.poll() is not None for process in started)


def recording(function, results):
    return lambda *arguments, **options: results.append(function(*arguments, **options)) or results[-1]


def test_a_worker_ends_with_its_parent():
    worker = processes.Process(torch.device("cpu"), 1)
    worker.requests.close()  # as the parent's death does
    assert worker.process.wait(timeout=600) == 1
    worker.end()


def test_ray_keeps_to_loopback_and_a_killed_workers_shard_is_run_again(cli, monkeypatch, tmp_path):
    command = [*COMMAND, "--attack", "pgd:steps=3,fgsm"]
    alone = cli(*command)
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    kill_a_worker_part_way(monkeypatch)
    seen = {}

    @contextlib.contextmanager
    def watched(address):
        with connected(address) as ray:
            yield ray
            import psutil  # Ray brings it

            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    links = process.net_connections()
                    seen[" ".join(process.cmdline())] = {
                        end.ip for one in links for end in (one.laddr, one.raddr) if end
                    }

    monkeypatch.setattr("robench.execution.ray_cluster.connected", watched)
    shared = cli(*command, "--ray", "local", "--device", "cpu")
    assert "A worker was lost" in shared.err
    assert without(shared.rows, *OF_THE_WORKERS) == without(alone.rows, *OF_THE_WORKERS)
    assert any("gcs_server" in program and addresses for program, addresses in seen.items())
    assert set().union(*seen.values()) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in program for program in seen)
    assert not sys.modules["ray"].is_initialized()


def test_a_wrong_ray_address_is_named_at_once(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ran = cli(*QUICK, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert ran.status == 2 and "no Ray cluster answers at 127.0.0.1:" in ran.err
    assert "is not HOST:PORT" in cli(*QUICK, "--ray", "locl").err
    assert "cpu or cuda" in cli(*QUICK, "--ray", "local", "--device", "cuda:1").err


def test_without_ray_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    ran = cli(*QUICK, "--ray", "local")
    assert ran.status == 2 and "robench[ray]" in ran.err


def test_a_place_where_no_worker_starts_holds_nothing_up(cli, nearby):
    nearby(lambda place, request: place == 0)
    assert without(cli(*QUICK, "--device", "cpu,cpu").rows, "environment") == without(cli(*QUICK).rows, "environment")


@pytest.mark.parametrize(
    ("fatal", "message"), [("ready", "no worker could start"), ("attack", f"{TRIES} workers in a row were lost")]
)
def test_workers_that_keep_dying_end_the_run(cli, nearby, fatal, message):
    nearby(lambda place, request: request == fatal)
    ran = cli(*QUICK, "--device", "cpu,cpu")
    assert (ran.status, ran.out) == (4, "") and message in ran.err


def test_a_worker_with_other_code_is_refused(cli, nearby, monkeypatch):
    nearby()
    monkeypatch.setattr("robench.execution.worker.code_digest", lambda: "older")
    ran = cli(*QUICK, "--device", "cpu,cpu")
    assert ran.status == 2 and "another version of robench" in ran.err


def test_a_workers_error_reaches_the_user_and_is_not_retried(cli, nearby):
    nearby()
    ran = cli(*COMMAND, "--attack", "torchattacks:PGD:steps=x", "--device", "cpu,cpu")
    assert ran.status == 2 and "cannot run with this model" in ran.err and "lost" not in ran.err


def test_what_one_chunk_finds_escalates_the_others_on_workers_too(nearby, monkeypatch):
    escalated = []

    def fails_at_first(standings, count, rank):
        return Recheck(standings.all_images[:0], held=bool(rank) or not count, search_competes=False)

    monkeypatch.setattr(evaluation, "RECHECKED_AMONG", 40)
    monkeypatch.setattr(sieve, "descend_again", lambda standings, attempt: escalated.append(attempt))
    monkeypatch.setattr(sieve, "recheck", fails_at_first)
    nearby()
    alone, shared = (
        robench.attack("nets.py:Net", dataset="data.npz", eps=0.05, device=on)[0] for on in ("cpu", "cpu,cpu")
    )
    assert len(escalated) == 3 + 3
    assert (shared.robust_bits, shared.findings) == (alone.robust_bits, alone.findings)
    assert Finding.RECHECK_FAILED.value in shared.findings


def linear():
    layer = nn.Linear(16, 4)
    layer.weight.data, layer.bias.data = weights(), -0.5 * weights().sum(1)
    return nn.Sequential(nn.Flatten(), layer).eval()


def local_class():
    class Local(nn.Module):
        def forward(self, x):
            return shift(x.flatten(1)) @ weights().T

    shift = lambda x: x - 0.5  # noqa: E731
    return Local()


def scripted():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(linear(), torch.zeros(2, 1, 4, 4)).save("model.pt")
    return "model.pt"


def exported():
    torch.export.save(torch.export.export(linear(), (torch.zeros(2, 1, 4, 4),)), "model.pt2")
    return "model.pt2"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [linear, local_class, scripted, exported, lambda: "nets.py:Net"])
def test_any_kind_of_model_reaches_a_worker_without_its_files(make):
    loaded = load_model_and_data(make(), dataset="data.npz")
    parcel = ModelPayload.of(loaded, None)
    for file in [*Path().glob("*.py"), *Path().glob("model.*")]:
        file.unlink()
    worker = Worker("cpu", torch.get_num_threads())
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith(("layers", "robench_factory", "long_runs"))]:
            patch.setitem(sys.modules, name, None)
        worker.ready(code_digest())
        worker.load(parcel)
    x = loaded.images.read(slice(None))
    assert torch.allclose(worker._probe.exact(x), linear()(x), atol=1e-5)


def locked():
    model = linear()
    model.lock = threading.Lock()
    return model


def test_a_model_that_cannot_be_sent_is_named():
    with pytest.raises(robench.InputError, match="cannot be sent to a worker"):
        robench.attack(locked(), dataset="data.npz", eps=0.05, device="cpu,cpu")


@pytest.mark.parametrize(
    ("device", "indices"), [(None, [0, 1, 2]), ("cuda", [0, 1, 2]), ("cuda:1", [1]), ("cuda:0,cuda:2", [0, 2])]
)
def test_every_gpu_is_used_unless_some_are_named(monkeypatch, device, indices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,7")
    visible = [processes.worker_environment(one)["CUDA_VISIBLE_DEVICES"] for one in site.Executor(device).devices]
    assert visible == ["537"[index] for index in indices]


@pytest.mark.parametrize(
    ("kind", "workers", "chunks"), [("cuda", 1, 1), ("cuda", 4, 4), ("cuda", 64, 10), ("cpu", 4, 10)]
)
def test_there_are_chunks_enough_for_several_gpus(monkeypatch, kind, workers, chunks):
    monkeypatch.setattr(evaluation, "_chunk_size", real_chunk_size)
    images = load_images(linear_images(10_000))
    plan = evaluation.Plan([], Criterion(images.labels), 0, torch.device("cpu"), False)
    cut = evaluation._cut(sieve.Sieve(), plan, SimpleNamespace(images=images, kind=kind, workers=workers))
    assert len(cut) == chunks
    assert torch.equal(torch.cat([chunk.rows for chunk in cut]).sort().values, torch.arange(10_000))

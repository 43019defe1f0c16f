import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torchscript
from long_runs import A_CHUNK_IS_KEPT, ANALYSES, linear_images, project, weights, without  # noqa: F401
from torch import nn

import robench
from robench.attacks.findings import Finding
from robench.attacks.sieve import attack as sieve
from robench.attacks.sieve.recheck import Recheck
from robench.evaluation import robustness
from robench.evaluation.config import parse_options
from robench.evaluation.task import EvalTask, Run
from robench.execution import processes
from robench.execution.executor import Executor
from robench.execution.pool import TRIES, Pool
from robench.execution.ray_cluster import connected
from robench.execution.runner import CHUNK_IMAGES, LocalRunner, ModelSetup
from robench.execution.worker import ModelPayload, Worker, pickled
from robench.loading.model_and_data import load_model_and_data

pytestmark = pytest.mark.usefixtures("project")
COMMAND = ["attack", "--model", "nets.py:Net", "--dataset", "data.npz", "--eps", "0.05", "--format", "json"]
QUICK = [*COMMAND, "--attack", "pgd:steps=3"]
OF_THE_WORKERS = ("forward_passes", "backward_passes", "environment")


class InProcess:
    """A worker in this process, behind pickle. It is lost on whatever request `fails` says."""

    def __init__(self, fails):
        self.worker, self.fails = Worker("cpu", torch.get_num_threads()), fails

    def submit(self, *request):
        future = Future()
        if self.fails(request[0]):
            future.set_exception(OSError("unplugged"))
        else:
            future.set_result(pickle.loads(pickle.dumps(self.worker.answer(*pickle.loads(pickle.dumps(request))))))
        return future

    def kill(self):
        pass


@pytest.fixture
def nearby(monkeypatch):
    def use(fails=lambda slot, request: False):
        def start(slot, slots):
            return InProcess(lambda request: fails(slot, request))

        monkeypatch.setattr(processes, "process_pool", lambda devices: Pool(start, "cpu", len(devices)))

    return use


def workers_of(process):
    return [child for child in process.children() if "LokyProcess" in " ".join(child.cmdline())]


def kill_a_worker_part_way(monkeypatch):
    monkeypatch.setenv("MISHAP", f"SIGKILL {A_CHUNK_IS_KEPT}")
    monkeypatch.setenv("SPARED", str(os.getpid()))


def test_two_processes_give_the_results_of_one_though_one_is_killed(cli, monkeypatch):
    command = [*COMMAND, "--attack", "pgd:steps=3,fgsm"]
    alone = cli(*command, "--save-adversarial", "alone.npz")
    kill_a_worker_part_way(monkeypatch)
    shared = cli(*command, "--save-adversarial", "shared.npz", "--device", "cpu,cpu")
    assert "A worker was lost" in shared.err
    assert without(shared.rows, *OF_THE_WORKERS) == without(alone.rows, *OF_THE_WORKERS)
    assert np.array_equal(np.load("shared.npz")["x"], np.load("alone.npz")["x"])
    assert shared.rows[-1]["forward_passes"] >= alone.rows[-1]["forward_passes"]
    assert not workers_of(psutil.Process())


def test_a_worker_ignores_ctrl_c_even_while_it_starts():
    process = processes.Process(torch.device("cpu"), 1)
    try:
        answer = process.submit("__sizeof__")
        (worker,) = workers_of(psutil.Process())
        worker.send_signal(signal.SIGINT)
        assert isinstance(answer.result(120), int)
    finally:
        process.kill()
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_worker_ends_with_its_parent():
    Path("slow.py").write_text(
        "import os, pathlib, time, layers\n"
        "parent = os.getpid()\n"
        "class Slow(layers.Head):\n"
        "    def forward(self, x):\n"
        "        if os.getpid() != parent:\n"
        "            pathlib.Path('working').touch(), time.sleep(600)\n"
        "        return super().forward(x)\n"
    )
    command = ["attack", "--model", "slow.py:Slow", "--dataset", "data.npz", "--eps", "0.1", "--device", "cpu,cpu"]
    parent = psutil.Popen([sys.executable, "-m", "robench", *command, "--samples", "40"], stderr=subprocess.DEVNULL)
    while not Path("working").exists():
        assert parent.poll() is None
        time.sleep(0.1)
    (worker,) = workers_of(parent)
    parent.kill()
    parent.wait()
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        pytest.fail("the worker outlived its parent")


@pytest.mark.parametrize("command", ANALYSES.values(), ids=ANALYSES)
def test_every_command_gives_the_same_results_on_workers(cli, nearby, command):
    alone = cli(*command)
    requests = []
    nearby(lambda slot, request: requests.append((slot, request)))
    assert without(cli(*command, "--device", "cpu,cpu").rows, *OF_THE_WORKERS) == without(alone.rows, *OF_THE_WORKERS)
    assert {(0, "run"), (1, "run")} <= set(requests)


def test_ray_keeps_to_loopback_and_a_killed_workers_shard_is_run_again(cli, monkeypatch, tmp_path):
    pytest.importorskip("ray")
    command = [*COMMAND, "--attack", "pgd:steps=3,fgsm"]
    alone = cli(*command)
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    kill_a_worker_part_way(monkeypatch)
    seen = {}

    @contextlib.contextmanager
    def watched(address):
        with connected(address) as ray:
            yield ray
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


def test_a_slot_where_no_worker_starts_holds_nothing_up(cli, nearby):
    nearby(lambda slot, request: slot == 0)
    assert without(cli(*QUICK, "--device", "cpu,cpu").rows, "environment") == without(cli(*QUICK).rows, "environment")


@pytest.mark.parametrize(
    ("fatal", "message"), [("load", "no worker could start"), ("run", f"{TRIES} workers in a row were lost")]
)
def test_workers_that_keep_dying_end_the_run(cli, nearby, fatal, message):
    nearby(lambda slot, request: request == fatal)
    ran = cli(*QUICK, "--device", "cpu,cpu")
    assert (ran.status, ran.out) == (4, "") and message in ran.err and "unplugged" in ran.err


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

    def fails_at_first(state, count, rank):
        return Recheck(state.all_images[:0], passed=bool(rank) or not count, search_competes=False)

    monkeypatch.setattr(robustness, "RECHECKED_AMONG", 40)
    monkeypatch.setattr(sieve, "descend_again", lambda state, attempt: escalated.append(attempt))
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
        torchscript.trace(linear(), torch.zeros(2, 1, 4, 4)).save("model.pt")
    return "model.pt"


def exported():
    torch.export.save(torch.export.export(linear(), (torch.zeros(2, 1, 4, 4),)), "model.pt2")
    return "model.pt2"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [linear, local_class, scripted, exported, lambda: "nets.py:Net"])
def test_any_kind_of_model_reaches_a_worker_without_its_files(make):
    loaded = load_model_and_data(make(), dataset="data.npz")
    payload = ModelPayload([pickled(loaded)], ModelSetup.of(loaded.images, None))
    for file in [*Path().glob("*.py"), *Path().glob("model.*")]:
        file.unlink()
    worker = Worker("cpu", torch.get_num_threads())
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith(("layers", "robench_factory", "long_runs"))]:
            patch.setitem(sys.modules, name, None)
        worker.load(payload)
    x = loaded.images.read(slice(None))
    assert torch.allclose(worker.models[0].exact(x), linear()(x), atol=1e-5)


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
    monkeypatch.setattr("robench.runtime.device._cuda_fault", lambda: None)
    monkeypatch.setattr("robench.runtime.device._falls_back", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,7")
    visible = [processes.worker_environment(one)["CUDA_VISIBLE_DEVICES"] for one in Executor(device).devices]
    assert visible == ["537"[index] for index in indices]


@pytest.mark.parametrize(
    ("kind", "workers", "chunks"), [("cuda", 1, 1), ("cuda", 4, 4), ("cuda", 64, 10), ("cpu", 4, 10)]
)
def test_there_are_chunks_enough_for_several_gpus(monkeypatch, kind, workers, chunks):
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 1000)
    loaded = load_model_and_data("nets.py:Net", dataset=linear_images(10_000))
    task = EvalTask(loaded, parse_options("sieve", 0.1, {})[0])
    parts = Run(task, LocalRunner(loaded.images, kind, workers, []), None, {}).split(None)
    assert len(parts) == chunks
    assert torch.equal(torch.cat([rows for rows, _, _ in parts]).sort().values, torch.arange(10_000))

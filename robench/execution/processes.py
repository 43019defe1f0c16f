"""Workers as processes of this machine, one a device. Run as a program, this file is such a worker.

Not `multiprocessing`, which would run the caller's script again in each of them.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch

from robench.execution.pool import Link, Pool, WorkerLost
from robench.execution.worker import Worker


def process_pool(devices: Sequence[torch.device]) -> Pool:
    threads = torch.get_num_threads()
    return Pool(lambda place, places: Process(devices[place], max(threads // places, 1)), devices[0].type, len(devices))


def worker_environment(device: torch.device) -> dict[str, str]:
    """A worker sees only its own GPU, as cuda:0, so a model that calls `.cuda()` stays on it."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    return environment


class Process(Link):
    def __init__(self, device: torch.device, threads: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, device.type, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pipesize=1 << 20,
            env=worker_environment(device),
            start_new_session=True,  # Ctrl-C is for the parent alone
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout

    def send(self, request: str, *arguments: Any) -> None:
        try:
            pickle.dump((request, *arguments), self.requests, pickle.HIGHEST_PROTOCOL)
            self.requests.flush()
        except OSError as error:
            raise self._lost() from error

    def receive(self) -> Any:
        try:
            return pickle.load(self.answers)
        except (EOFError, pickle.UnpicklingError) as error:
            raise self._lost() from error

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.requests, self.answers):
            with suppress(OSError):
                pipe.close()

    def _lost(self) -> WorkerLost:
        self.end()
        status = self.process.returncode
        return WorkerLost(f"killed by signal {-status}" if status < 0 else f"exit status {status}")


def _serve(worker: Worker) -> None:
    # The pipes move aside, out of reach of whatever the model prints or reads.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        """Ends the process, even in mid-chunk, once the parent has gone."""
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            pickle.dump(worker.answer(*inbox.get()), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _serve(Worker(sys.argv[1], int(sys.argv[2])))

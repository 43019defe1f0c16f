"""Workers as processes of this machine, one per device.

They are loky's, since `multiprocessing` would run the caller's script again in each of them.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from multiprocessing import resource_tracker
from typing import Any

import loky
import torch

from robench.execution.pool import Pool
from robench.execution.worker import Worker


def process_pool(devices: Sequence[torch.device]) -> Pool:
    def start(index: int, slots: int) -> Process:
        return Process(devices[index], threads=max(torch.get_num_threads() // slots, 1))

    return Pool(start, devices[0].type, len(devices))


def worker_environment(device: torch.device) -> dict[str, str]:
    """A worker sees only its own GPU, as cuda:0, so a model that calls `.cuda()` stays on it."""
    # loky would take a worker's growth for a leak, and restart it without its model.
    environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize), "PYTHONSAFEPATH": "1"}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    return environment


class Process:
    def __init__(self, device: torch.device, threads: int) -> None:
        self._settings = device.type, threads, os.getpid()
        self._executor = loky.ProcessPoolExecutor(max_workers=1, env=worker_environment(device))
        resource_tracker.ensure_running()  # now, since starting it unblocks SIGINT

    def submit(self, request: str, *arguments: Any) -> Future[Any]:
        # The first call starts the process, which inherits the mask: Ctrl-C is for the parent alone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return self._executor.submit(_answer, self._settings, request, *arguments)
        except loky.BrokenProcessPool as error:  # it was lost while idle
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _answer(settings: tuple[str, int, int], request: str, *arguments: Any) -> Any:
    return _worker(*settings).answer(request, *arguments)


@cache
def _worker(device_type: str, threads: int, parent: int) -> Worker:
    os.dup2(2, 1)  # what the model prints is no part of the result
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    return Worker(device_type, threads)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

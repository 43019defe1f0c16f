"""Workers as actors of a Ray cluster."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from robench import progress
from robench.errors import InputError, blaming
from robench.execution.pool import Pool
from robench.execution.worker import Worker
from robench.extras import import_extra
from robench.runtime.seeding import seeded

LOCAL, AUTO = "local", "auto"
LOOPBACK = ("127.0.0.1", "localhost", "::1")


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields `ray`. A connection that the caller has made is used, and left open."""
    host = None if address in (LOCAL, AUTO) else _reachable_host(address)
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        if address != AUTO:
            progress.say(f"This process is connected to Ray already, so that cluster is used in place of {address}.")
        yield ray
        return
    with ExitStack() as stack:
        if address == LOCAL or host in LOOPBACK:
            _keep_to_loopback(stack)
        options = _private_instance(stack) if address == LOCAL else {}
        stack.callback(ray.shutdown)
        # Ray draws from the global generator, and sets a SIGTERM handler whose exit status is not the usual one.
        handler = signal.getsignal(signal.SIGTERM)
        with blaming(f"cannot use Ray at {address}"), seeded(secrets.randbits(32)), ExitStack() as after:
            if handler is not None and threading.current_thread() is threading.main_thread():
                after.callback(signal.signal, signal.SIGTERM, handler)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        yield ray


def _reachable_host(address: str) -> str:
    """Ray itself would go on trying for minutes."""
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    if not host or not port:
        raise InputError(f"--ray {address} is not HOST:PORT, ray://HOST:PORT, auto or local")
    with blaming(f"no Ray cluster answers at {address}"):
        socket.create_connection((host, port), timeout=10).close()
    return host


def _keep_to_loopback(stack: ExitStack) -> None:
    """Else Ray swaps 127.0.0.1 for the address from which it would reach a public name server, and listens there."""
    stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"))
    stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))


def _private_instance(stack: ExitStack) -> dict[str, Any]:
    """The options for an instance that contacts nothing. Should Ray rename what is patched, it fails to start."""
    # Even with the dashboard and usage statistics off, this process asks three clouds' metadata services where it is.
    stack.enter_context(patch("ray._private.node.Node.start_api_server"))
    return {
        "include_dashboard": False,
        "resources": {"TPU": 0},  # a TPU would be looked up in Google's
        "_node_ip_address": LOOPBACK[0],
        "_temp_dir": stack.enter_context(tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True)),
    }


def ray_pool(ray: Any, device_type: str | None) -> Pool:
    """One worker per GPU. Without GPUs, the cores are shared among as many workers as there are chunks."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cores = (sum(int(node.get(name, 0)) for node in nodes) for name in ("GPU", "CPU"))
    kind = device_type or ("cuda" if gpus else "cpu")
    size = gpus if kind == "cuda" else cores
    if not size:
        raise InputError(f"the Ray cluster has no {'GPU' if kind == 'cuda' else 'CPU'} to work on")
    smallest_node = min((int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1), default=1)

    def start(index: int, slots: int) -> Actor:
        threads = 1 if kind == "cuda" else min(cores // slots, smallest_node)
        needs = {"num_gpus": 1, "num_cpus": 0} if kind == "cuda" else {"num_cpus": threads}
        return Actor(ray, ray.remote(**needs)(Worker).remote(kind, threads))

    return Pool(start, kind, size)


@dataclass
class Actor:
    ray: Any
    handle: Any

    def submit(self, request: str, *arguments: Any) -> Future[Any]:
        return self.handle.answer.remote(request, *arguments).future()

    def kill(self) -> None:
        self.ray.kill(self.handle)

"""Where one command's chunks run: in this process, in one process per device, or on Ray."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Self, TypedDict

import torch

from robench import progress
from robench.errors import InputError
from robench.execution.chunk import Cost
from robench.execution.pool import Pool, PoolRunner
from robench.execution.resume import ResumeCache, discard_abandoned
from robench.execution.runner import LocalRunner, ModelSetup, Runner, chunk_size
from robench.execution.worker import ModelPayload, pickled
from robench.extras import import_extra
from robench.loading.model_and_data import ModelAndData
from robench.quantities import listed
from robench.results.record import Record, store_run
from robench.runtime.device import pick_device
from robench.runtime.numerics import reproducible
from robench.runtime.seeding import seeded

Devices = str | torch.device | Sequence[str | torch.device] | None


class ExecutionOptions(TypedDict, total=False):
    device: Devices
    ray: str | None
    store: bool
    """With False, neither the results nor the state to resume from are kept."""


class Executor:
    """Making one only checks the options. Workers start when needed, and leaving the `with` block ends them."""

    def __init__(self, device: Devices = None, ray: str | None = None, store: bool = True) -> None:
        names = [name for name in map(str, listed(device)) if name.lower() != "auto"]
        self.ray, self.store = ray and ray.strip(), store
        self._ray_device_type = None
        if ray is not None:
            import_extra("ray", "ray")
            self._ray_device_type = ",".join(names).lower() or None
            if self._ray_device_type not in (None, "cpu", "cuda"):
                raise InputError("with --ray, --device is cpu or cuda: Ray chooses which")
            # The cluster may have GPUs although this machine has none.
            names = names if self._ray_device_type == "cpu" else []
        self.devices = [pick_device(name) for name in names] or [pick_device()]
        if len({one.type for one in self.devices}) > 1:
            raise InputError(f"--device {','.join(names)}: the devices must be of one kind")
        self.device = self.devices[0]
        """The one on which this process loads and checks models."""
        self._workers_required = ray is not None or len(names) > 1
        if self.device.type == "cuda" and [name.lower() for name in names] in ([], ["cuda"]):
            self.devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        self._stack = ExitStack()
        self._caches: dict[Path, ResumeCache] = {}
        self._all_stored = store

    def __enter__(self) -> Self:
        self._stack.enter_context(redirect_stdout(sys.stderr))  # what a model prints is no part of the result
        self._stack.enter_context(reproducible(self.device))
        self._stack.enter_context(seeded(0))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Finished chunks are kept until the whole command is done, so that it resumes as a whole."""
        self._stack.close()
        if error is None and self._all_stored:
            for cache in self._caches.values():
                cache.discard()
            discard_abandoned()
        elif error and not isinstance(error, Exception):
            error.add_note("The same command resumes.")

    def cache(self, name: str, identity: object, spare_bytes: int) -> ResumeCache:
        cache = ResumeCache(identity, enabled=self.store, spare_bytes=spare_bytes)
        if cache.folder not in self._caches and cache.has_work():
            progress.say(f"Resuming {name} from the work that an earlier run left.")
        return self._caches.setdefault(cache.folder, cache)

    def store_results(self, command: str, records: Sequence[Record]) -> None:
        if self.store and not store_run(command, records):
            self._all_stored = False

    @contextmanager
    def runner(self, models: Sequence[ModelAndData], setup: ModelSetup) -> Iterator[Runner]:
        """Several `models` are an ensemble, and have the same images."""
        with ExitStack() as stack:
            runner = self._pool_runner(models, setup) or self._local_runner(models, setup, stack)
            for loaded in models:
                passes = loaded.check_passes
                runner.setup_cost += Cost(passes.forward, passes.backward)
                passes.forward = passes.backward = 0
            yield runner

    def _local_runner(self, models: Sequence[ModelAndData], setup: ModelSetup, stack: ExitStack) -> Runner:
        prepared = setup.prepared([one.attacked for one in models], self.device, [one.diagnostics for one in models])
        attack_models, cost = stack.enter_context(prepared)
        for loaded, model in zip(models, attack_models, strict=True):
            loaded.diagnostics = model.diagnostics
        return LocalRunner(models[0].images, self.device.type, 1, attack_models, setup_cost=cost)

    def _pool_runner(self, models: Sequence[ModelAndData], setup: ModelSetup) -> Runner | None:
        images = models[0].images
        worth_starting = len(self.devices) > 1 and len(images) >= 2 * chunk_size(images, "cpu")
        if not (self._workers_required or worth_starting):
            return None
        try:
            payload = ModelPayload([pickled(one) for one in models], setup)
        except InputError as error:
            if self._workers_required:
                raise
            progress.say(f"Using {self.device} alone: {error}.")
            return None
        return PoolRunner(images, self._pool.device_type, self._pool.size, self._pool, payload)

    @cached_property
    def _pool(self) -> Pool:
        if self.ray is None:
            from robench.execution.processes import process_pool

            return self._stack.enter_context(closing(process_pool(self.devices)))
        from robench.execution.ray_cluster import connected, ray_pool

        ray = self._stack.enter_context(connected(self.ray))
        return self._stack.enter_context(closing(ray_pool(ray, self._ray_device_type)))

"""Where chunks run: in this process, in one process a device, or on Ray."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from robench import progress
from robench.attacks.threats import Threat
from robench.errors import InputError
from robench.evaluation.robustness import smallest_shard
from robench.execution.runner import Runner, local_runner
from robench.extras import import_extra
from robench.loading.model_and_data import ModelAndData
from robench.quantities import listed
from robench.runtime.device import pick_device

if TYPE_CHECKING:
    from robench.execution.pool import Pool

Devices = str | torch.device | Sequence[str | torch.device] | None


class Executor(ExitStack):
    """Nothing starts until a runner is asked for. Leaving the block ends it all."""

    def __init__(self, device: Devices = None, ray: str | None = None) -> None:
        super().__init__()
        names = [name for name in map(str, listed(device)) if name.lower() != "auto"]
        self.ray = None if ray is None else ray.strip()
        self._wanted_kind = None
        if ray is not None:
            import_extra("ray", "ray")
            self._wanted_kind = ",".join(names).lower() or None
            if self._wanted_kind not in (None, "cpu", "cuda"):
                raise InputError("with --ray, --device is cpu or cuda: Ray chooses which")
            # The cluster may have GPUs although this machine has none.
            names = names if self._wanted_kind == "cpu" else []
        self.devices = [pick_device(name) for name in names] or [pick_device()]
        if len({one.type for one in self.devices}) > 1:
            raise InputError(f"--device {','.join(names)}: the devices must be of one kind")
        self.device = self.devices[0]
        """The one on which this process checks models."""
        self._insists = ray is not None or len(names) > 1
        if self.device.type == "cuda" and [name.lower() for name in names] in ([], ["cuda"]):
            self.devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]

    @contextmanager
    def runner(self, loaded: ModelAndData, batch_size: int | None, threats: Sequence[Threat]) -> Iterator[Runner]:
        if shared := self._shared_runner(loaded, batch_size, threats):
            yield shared
        else:
            with local_runner(loaded, self.device, batch_size, threats) as runner:
                yield runner

    def _shared_runner(self, loaded: ModelAndData, batch_size: int | None, threats: Sequence[Threat]) -> Runner | None:
        repays_its_start = len(self.devices) > 1 and len(loaded.images) >= 2 * smallest_shard(loaded.images)
        if not (self._insists or repays_its_start):
            return None
        from robench.execution.pool import PoolRunner
        from robench.execution.worker import ModelPayload

        try:
            parcel = ModelPayload.of(loaded, batch_size, threats)
        except InputError as error:
            if self._insists:
                raise
            progress.say(f"Using {self.device} alone: {error}.")
            return None
        return PoolRunner(self._pool, parcel, loaded.images)

    @cached_property
    def _pool(self) -> "Pool":
        if self.ray is None:
            from robench.execution.processes import process_pool

            return self.enter_context(closing(process_pool(self.devices)))
        from robench.execution.ray_cluster import connected, ray_pool

        return self.enter_context(closing(ray_pool(self.enter_context(connected(self.ray)), self._wanted_kind)))

"""What a worker does in its own process, whoever started it, and how a model gets there."""

import io
import pickle
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from robench.attacks.threats import Threat
from robench.errors import InputError, blaming, first_line
from robench.evaluation.chunk import Chunk, ChunkResult, Cost, attack_chunk
from robench.execution.resume import code_digest
from robench.execution.runner import probe_sample, probing_on
from robench.loading.model_and_data import ModelAndData
from robench.own_code import is_installed
from robench.runtime.device import pick_device
from robench.runtime.working_copy import working_copy


@dataclass(frozen=True, eq=False)
class ModelPayload:
    """All that a worker needs of a model. It holds the user's code too, so workers need none of the user's files."""

    model: bytes
    sample: np.ndarray
    batch_size: int | None
    threats: Sequence[Threat]

    @classmethod
    def of(cls, loaded: ModelAndData, batch_size: int | None, threats: Sequence[Threat] = ()) -> "ModelPayload":
        with (
            blaming(f"{loaded.name} cannot be sent to a worker"),
            working_copy(loaded.attacked, torch.device("cpu")) as model,
        ):
            packed = _with_its_code(model)
        return cls(packed, probe_sample(loaded.images).numpy(), batch_size, threats)


class Worker:
    def __init__(self, kind: str, threads: int) -> None:
        self.kind = kind
        self._loaded = ExitStack()
        torch.set_num_threads(threads)

    def answer(self, request: str, *arguments: Any) -> Any:
        """A failure is returned, as an error that any process can unpickle."""
        try:
            return getattr(self, request)(*arguments)
        except InputError as error:
            return error
        except Exception as error:
            return RuntimeError(f"a worker failed with {first_line(error)}")

    def ready(self, code: str) -> None:
        if code != code_digest():
            raise InputError("a worker has another version of robench: install the same one on every machine")
        self.device = pick_device(self.kind)

    def load(self, parcel: ModelPayload) -> Cost:
        self._loaded.close()
        with blaming("a worker cannot load the model: it needs the same libraries"):
            model = _Unpacker(parcel.model, self.device).load()
        probing = probing_on(torch.tensor(parcel.sample), model, self.device, parcel.batch_size, parcel.threats)
        self._probe, cost = self._loaded.enter_context(probing)
        return cost

    def attack(self, chunk: Chunk, pixels: np.ndarray) -> ChunkResult:
        # Ray lends its arrays read-only.
        return attack_chunk(self._probe, chunk, torch.from_numpy(np.require(pixels, requirements="W")))


def _with_its_code(model: torch.nn.Module) -> bytes:
    """Libraries are pickled by name, and the user's own modules by value."""
    registered = cloudpickle.list_registry_pickle_by_value()
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    own = [
        sys.modules[name]
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not is_installed(file)
        if name not in registered and sys.modules[name].__name__ == name
    ]
    packed = io.BytesIO()
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        _Packer(packed).dump(model)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    return packed.getvalue()


class _Packer(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> bytes | None:
        """TorchScript refuses pickle, and has a format of its own."""
        if not isinstance(value, torch.jit.ScriptModule):
            return None
        torch.jit.save(value, saved := io.BytesIO())
        return saved.getvalue()


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(packed))
        self.device = device

    def persistent_load(self, saved: bytes) -> torch.nn.Module:
        return torch.jit.load(io.BytesIO(saved), map_location=self.device)

"""What a worker does in its own process, whoever started it, and how a model gets there."""

import io
import pickle
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch

from robench.attacks.model import AttackModel
from robench.errors import InputError, blaming, first_line
from robench.execution.chunk import Chunk, Cost, PerImageResults
from robench.execution.resume import code_digest
from robench.execution.runner import ModelSetup
from robench.loading.model_and_data import ModelAndData
from robench.own_code import is_installed
from robench.runtime.allocator import keep_freed_memory
from robench.runtime.device import pick_device
from robench.runtime.torchscript import load_script
from robench.runtime.working_copy import working_copy


@dataclass(frozen=True, eq=False)
class ModelPayload:
    """All that a worker needs of its models. It holds the user's code too, so workers need none of the user's files."""

    pickles: list[bytes]
    setup: ModelSetup
    code_digest: str = field(default_factory=code_digest)


class Worker:
    def __init__(self, device_type: str, threads: int) -> None:
        self.device_type = device_type
        self.models: list[AttackModel] = []
        self._in_use = ExitStack()
        torch.set_num_threads(threads)
        keep_freed_memory()

    def answer(self, request: str, *arguments: Any) -> Any:
        """A failure is returned, as an error that any process can unpickle. So whatever is raised is a lost worker."""
        try:
            return getattr(self, request)(*arguments)
        except InputError as error:
            return error
        except Exception as error:
            return RuntimeError(f"a worker failed with {first_line(error)}")

    def load(self, payload: ModelPayload) -> Cost:
        if payload.code_digest != code_digest():
            raise InputError("a worker has another version of robench: install the same one on every machine")
        self._in_use.close()
        device = pick_device(self.device_type)
        with blaming("a worker cannot load the model: it needs the same libraries"):
            classifiers = [_Unpickler(one, device).load() for one in payload.pickles]
        self.models, cost = self._in_use.enter_context(payload.setup.prepared(classifiers, device))
        return cost

    def run(self, chunk: Chunk, pixels: np.ndarray) -> PerImageResults:
        writable = np.require(pixels, requirements="W")  # Ray lends its arrays read-only
        return chunk.run(self.models, torch.from_numpy(writable), lambda done: None)


def pickled(loaded: ModelAndData) -> bytes:
    """Libraries are pickled by name, and the user's own modules by value."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with blaming(f"{loaded.name} cannot be sent to a worker"), ExitStack() as stack:
        for name, module in sys.modules.copy().items():
            file = getattr(module, "__dict__", {}).get("__file__")
            is_own = isinstance(file, str) and file.endswith(".py") and not is_installed(file)
            if is_own and name not in registered and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        model = stack.enter_context(working_copy(loaded.attacked, torch.device("cpu")))
        _Pickler(file := io.BytesIO()).dump(model)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> bytes | None:
        """TorchScript refuses pickle, and has a format of its own."""
        return value.save_to_buffer() if isinstance(value, torch.jit.ScriptModule) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(content))
        self.device = device

    def persistent_load(self, saved: bytes) -> torch.nn.Module:
        return load_script(io.BytesIO(saved), self.device)

"""Whole models in a file: TorchScript and torch.export."""

import io
import json
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from robench.data.transform import ImageTransform
from robench.errors import InputError, blaming
from robench.models.checkpoints import read_checkpoint, require_file
from robench.runtime.torchscript import load_script

_TRAINING_FLAGS = ("training", "train")
_SAVED_WHILE_TRAINING = "was captured in training mode, which cannot be undone: call model.eval() and save it again"
_PICKLES = (".pt", "serialized_state_dict.json", "serialized_constants.json")


def load_model_file(path: Path, device: torch.device, layout: str) -> tuple[nn.Module, ImageTransform]:
    """The model, and the input that it was exported for, as far as the file says."""
    require_file(path, "the model file")
    with blaming(f"cannot load the model in {path}"), warnings.catch_warnings(action="ignore"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = {name.rpartition("/")[2] for name in archive.namelist()}
                if "constants.pkl" in names:
                    return _torchscript(path, device), ImageTransform()
                if names & {"archive_format", "serialized_exported_program.json"}:
                    _refuse_pickled_code(path, archive)
                    return _exported(path, device, layout)
    read_checkpoint(path)
    raise InputError(f"{path} holds only weights: add --arch NAME, or use --model file.py:factory --weights {path}")


def _torchscript(path: Path, device: torch.device) -> nn.Module:
    network = load_script(path, device)  # a frozen model's weights are constants, and move no later
    graph = network.inlined_graph
    for kind, place in (("aten::batch_norm", 5), ("aten::dropout", 2)):
        # Scripting leaves the flag a variable; only tracing makes it a constant.
        if any(node.inputsAt(place).toIValue() is True for node in graph.findAllNodes(kind, False)):
            raise InputError(f"{path} {_SAVED_WHILE_TRAINING}")
    return network


def _refuse_pickled_code(path: Path, archive: zipfile.ZipFile) -> None:
    """torch.export.load unpickles, or links, whatever it cannot read as plain tensors."""
    for name in archive.namelist():
        if not _is_plain(name, archive):
            raise InputError(
                f"loading {path} would run pickled code ({name}): "
                "export a model of plain tensors, or save its state_dict() and give a factory"
            )


def _is_plain(name: str, archive: zipfile.ZipFile) -> bool:
    inside = name.partition("/")[2]
    if any(word in inside for word in ("aotinductor", "custom_obj", "opaque_obj")):
        return False
    if name.endswith("_config.json"):
        return not any(entry["use_pickle"] for entry in json.loads(archive.read(name))["config"].values())
    if name.endswith(_PICKLES) and archive.getinfo(name).file_size:
        try:
            torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            return False
    return True


def _exported(path: Path, device: torch.device, layout: str) -> tuple[nn.Module, ImageTransform]:
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), device)
    for node in program.graph.nodes:
        arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
        if any(arg.name in _TRAINING_FLAGS and value is True for arg, value in zip(arguments, node.args, strict=False)):
            raise InputError(f"{path} {_SAVED_WHILE_TRAINING}")
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise InputError(f"{path} must take one input, a batch of images of shape N×C×H×W or N×H×W×C")
    sides = {axis: side if isinstance(side, int) else None for axis, side in zip(layout, inputs[0].shape, strict=True)}
    batch, channels, height, width = (sides[axis] for axis in "nchw")
    if layout == "nchw" and width in (1, 3) and channels not in (1, 3):
        raise InputError(f"{path} takes N×H×W×C input: add --layout nhwc")
    graph = program.module(check_guards=False)
    graph.validate_inputs = False  # type: ignore[assignment]
    return Exported(graph, batch), ImageTransform((height, width) if height and width else None, channels)


def encode_model_file(network: nn.Module, x: Tensor) -> bytes:
    """What `load_model_file` reads: TorchScript as it is, and any other network exported for inputs like `x`."""
    if isinstance(network, torch.jit.ScriptModule):
        return network.save_to_buffer()
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(_program(network, x), content := io.BytesIO())
    return content.getvalue()


def _program(network: nn.Module, x: Tensor) -> torch.export.ExportedProgram:
    from torch.export.passes import move_to_device_pass

    network, batch = (network.graph, network.batch) if isinstance(network, Exported) else (network, None)
    example = x.new_zeros(batch or 2, *x.shape[1:])
    shapes = None if batch else ({0: torch.export.Dim.AUTO},)
    return move_to_device_pass(torch.export.export(network, (example,), dynamic_shapes=shapes), "cpu")


class Exported(nn.Module):
    """Takes batches of any size, even if the graph was exported for one size."""

    def __init__(self, graph: nn.Module, batch: int | None) -> None:
        super().__init__()
        self.graph, self.batch = graph, batch

    def forward(self, x: Tensor) -> Any:
        if self.batch is None:
            return self.graph(x)
        padded = torch.cat([x, x.new_zeros(-len(x) % self.batch, *x.shape[1:])]).contiguous()
        # Otherwise an operator that vmap has to loop over, such as attention, writes a warning at every call.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
        try:
            outputs = torch.vmap(self.graph)(padded.unflatten(0, (-1, self.batch)))
        finally:
            torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]
        return tree_map(lambda output: output.flatten(0, 1)[: len(x)] if output.ndim > 1 else output, outputs)

    def train(self, mode: bool = True) -> Self:
        """The graph's mode is fixed, and it raises if asked to change."""
        self.training = mode
        return self

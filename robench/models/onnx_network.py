"""An ONNX model as a module: onnxruntime gives its scores, and a conversion to PyTorch its gradients."""

import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from robench.data.transform import ImageTransform
from robench.errors import InputError, blaming
from robench.extras import import_extra
from robench.models.checkpoints import require_file
from robench.models.classifier import Access, Classifier, ExternalNetwork
from robench.models.onnx_conversion import Converted
from robench.models.onnx_file import read_onnx
from robench.models.onnx_input import GraphInput
from robench.models.onnx_runtime import open_session, run_session
from robench.runtime.workarounds import Workarounds
from robench.runtime.working_copy import duplicate


def load_onnx(path: Path, layout: str | None) -> tuple[Classifier, ImageTransform]:
    """The model, and the input that it takes as far as the graph says. `layout` is the user's, if any."""
    require_file(path, "the model file")
    import_extra("onnx2pytorch", "onnx")  # or its absence would pass for a failed conversion
    with blaming(f"onnxruntime cannot load {path}"):
        network = OnnxNetwork(read_onnx(path))
    takes = network.graph.input
    layout = takes.layout(layout)
    std = [1 / 255] if takes.dtype == np.uint8 else None
    return Classifier(network, std=std, layout=layout), ImageTransform(*takes.image(layout))


class OnnxGraph:
    """What all copies of a network share. It has no `__dict__`, so checksums and working copies do not look inside."""

    __slots__ = ("_converted", "_session", "_threads", "access", "content", "input", "outputs")

    def __init__(self, content: bytes, access: Access = Access.GRADIENTS, outputs: tuple[str, ...] = ()) -> None:
        self.content, self.access, self.input = content, access, GraphInput.of(content)
        self.outputs = outputs
        """Those that could be scores. The first run finds them."""
        self._converted: Converted | None = None
        self._session, self._threads = open_session(content), torch.get_num_threads()

    def run(self, x: Tensor) -> dict[str, Tensor]:
        if self._threads != torch.get_num_threads():
            self._session, self._threads = open_session(self.content), torch.get_num_threads()
        outputs = run_session(self._session, x.numpy().astype(self.input.dtype, copy=False))
        if not outputs:
            names = ", ".join(f"{one.name} is {one.type}" for one in self._session.get_outputs())
            raise InputError(f"the ONNX model returns no scores ({names}): export it with its logits or probabilities")
        self.outputs = tuple(outputs)
        return outputs

    def converted(self) -> Converted:
        self._converted = self._converted or Converted(self.content, self.outputs, self.input.batch)
        return duplicate(self._converted)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxGraph, (self.content, self.access, self.outputs)


class OnnxNetwork(ExternalNetwork):
    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.graph = OnnxGraph(content)
        self.digest = hashlib.sha256(content).hexdigest()
        """The checksums know the model by this, whatever the converter makes of it."""
        self.conversion: Converted | None = None
        """Only the working copy that is attacked has one."""
        self.runs_original = False

    @property
    def access(self) -> Access:
        """Only scores, once the conversion has failed its check."""
        return self.graph.access

    @access.setter
    def access(self, access: Access) -> None:
        self.graph.access = access

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        takes = self.graph.input
        if len(takes.shape) in (2, 3):
            x = x.flatten(1) if len(takes.shape) == 2 else x.squeeze((1, 3))
        if takes.dtype.kind != "f":
            limits = np.iinfo(takes.dtype)
            x = x.round().clamp(float(limits.min), float(limits.max))
        if self.conversion is not None and not self.runs_original:
            return self.conversion(x)
        outputs = Workarounds(batch_size=takes.batch).call(self.graph.run, x.detach().cpu().contiguous(), dict)
        return {name: output.to(x.device) for name, output in outputs.items()}

"""From an ONNX graph to a PyTorch module, by onnx2pytorch. Nothing here is trusted: callers compare the result."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from robench.extras import import_extra
from robench.models.exported import Exported
from robench.models.onnx_runtime import onnxruntime, open_session, session_options
from robench.runtime.seeding import seeded

FLOAT32_TOLERANCE, FLOAT16_TOLERANCE, QUANTISED_TOLERANCE = 1e-3, 1e-2, 0.3
"""As shares of the scores' spread. A quantised value that rounds the other way moves by a whole step."""


class Converted(nn.Module):
    """Gives the `outputs` of the graph in `content`, computed in float32."""

    def __init__(self, content: bytes, outputs: Sequence[str], batch: int | None) -> None:
        super().__init__()
        onnx, converter = import_extra("onnx", "onnx"), import_extra("onnx2pytorch", "onnx")
        model = onnx.load_model_from_string(content)
        tolerance = FLOAT16_TOLERANCE if _in_float32(onnx, model) else FLOAT32_TOLERANCE
        model = _simplified(onnx, model)
        _keep_only(model.graph, outputs)
        self.outputs = list(outputs)
        self.is_quantised = any("Quantize" in node.op_type for node in _messages_in(model, onnx.NodeProto))
        self.tolerance = QUANTISED_TOLERANCE if self.is_quantised else tolerance
        _rename_values(onnx, model)
        with seeded(0), warnings.catch_warnings(action="ignore"):
            # For an operator that it does not know, it warns and then calls the torch function of that name.
            warnings.filterwarnings("error", "No explicit conversion")
            graph = converter.ConvertModel(model).eval().requires_grad_(False)
        # The module holds the weights now, and every copy of it would copy these too.
        model.graph.ClearField("initializer")
        graph.onnx_model = onnx.load_model_from_string(model.SerializeToString())
        self.graph = Exported(graph, batch)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore"):  # they are about the converter's code, not the user's
            values = self.graph(x)
        values = [values] if isinstance(values, Tensor) else values
        return {name: value.float() for name, value in zip(self.outputs, values, strict=True)}


def _simplified(onnx: Any, model: Any) -> Any:
    """The converter wants every weight as an initializer, and exporters compute some: by a cast, a transpose or a
    dequantisation. onnxruntime's basic optimisations fold all that, and batch norm, and keep to standard operators.
    """
    # A weight that is listed as an input counts as a variable.
    weights = {tensor.name for tensor in model.graph.initializer}
    _retain(model.graph.input, [one.name not in weights for one in model.graph.input])
    model.ir_version = max(model.ir_version, 4)
    options = session_options()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(file := Path(folder, "simplified.onnx"))
        open_session(model.SerializeToString(), options)
        return onnx.load_model_from_string(file.read_bytes())


def _keep_only(graph: Any, outputs: Sequence[str]) -> None:
    """What only leads to labels or to a dictionary of the scores needs no gradient, and often has no conversion."""
    unzipped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ZipMap"}
    names = [unzipped.get(name, name) for name in outputs]
    graph.ClearField("output")
    for name in names:
        graph.output.add(name=name)
    needed, keep = set(names), []
    for node in reversed(graph.node):
        keep.append(not needed.isdisjoint(filter(None, node.output)))
        if keep[-1]:
            needed.update(name for inner in _messages_in(node, type(node)) for name in inner.input)
    _retain(graph.node, keep[::-1])
    _retain(graph.initializer, [tensor.name in needed for tensor in graph.initializer])


def _retain(items: Any, keep: list[bool]) -> None:
    for index in reversed(range(len(keep))):
        if not keep[index]:
            del items[index]


def _in_float32(onnx: Any, model: Any) -> bool:
    """Gradients underflow in 16 bits, and some devices lack 64. Returns whether any value had 16 bits."""
    types = onnx.TensorProto
    for tensor in _messages_in(model, types):
        if tensor.data_type in (types.FLOAT16, types.DOUBLE):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f4"), tensor.name))
    casts = (node for node in _messages_in(model, onnx.NodeProto) if node.op_type == "Cast")
    fields = [(attribute, "i") for node in casts for attribute in node.attribute if attribute.name == "to"]
    fields += [(declared, "elem_type") for declared in _messages_in(model, onnx.TypeProto.Tensor)]
    had_float16 = any(getattr(*field) == types.FLOAT16 for field in fields)
    for message, name in fields:
        if getattr(message, name) in (types.FLOAT16, types.DOUBLE):
            setattr(message, name, types.FLOAT)
    return had_float16


def _rename_values(onnx: Any, model: Any) -> None:
    """The converter names its submodules after the values, and PyTorch finds none that has a dot in its name."""
    numbers: dict[str, int] = {}

    def renamed(name: str) -> str:
        return name and str(numbers.setdefault(name, len(numbers)))

    for node in _messages_in(model.graph, onnx.NodeProto):
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
    for graph in _messages_in(model.graph, onnx.GraphProto):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = renamed(value.name)


def _messages_in(message: Any, kind: type) -> Iterator[Any]:
    """At any depth: subgraphs, functions and attributes hold nodes and tensors too."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):
            for item in value:
                yield from _messages_in(item, kind)
        elif message.HasField(field.name):
            yield from _messages_in(value, kind)

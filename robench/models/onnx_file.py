"""Reading an ONNX file. The leaderboard does so too, so this imports nothing heavy."""

from pathlib import Path

from robench.errors import InputError, blaming
from robench.extras import import_extra


def is_onnx(path: str | Path) -> bool:
    return str(path).lower().endswith(".onnx")


def read_onnx(path: Path) -> bytes:
    """The model with its external data inside, so that checksums, workers and the registry get all of it."""
    onnx = import_extra("onnx", "onnx")
    with blaming(f"{path} is damaged, or is not an ONNX model"):
        graph = (model := onnx.load(path, "protobuf", load_external_data=False)).graph
    if not graph.node:
        raise InputError(f"{path} holds no ONNX graph")
    with blaming(f"cannot read the external weights of {path}, which must be plain files in its folder"):
        onnx.load_external_data_for_model(model, str(path.parent))
    with blaming(f"{path} has over 2 GB of weights, so give the model as a factory"):
        return model.SerializeToString()

"""Running an ONNX graph with onnxruntime."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robench.extras import import_extra

_FATAL_ONLY = 4
"""It would log every error that it also raises, and the checks provoke some."""


def onnxruntime() -> Any:
    # Its builds report usage to Microsoft unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx")


def session_options() -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _FATAL_ONLY
    # It takes turns with torch, so it must hold on to neither the cores nor the memory.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    return options


def open_session(content: bytes, options: Any = None) -> Any:
    return onnxruntime().InferenceSession(content, options or session_options(), ["CPUExecutionProvider"])


def run_session(session: Any, x: np.ndarray) -> dict[str, Tensor]:
    """The outputs that could be scores, by name, in float32."""
    values = session.run(None, {session.get_inputs()[0].name: x})
    arrays = {output.name: _as_array(value) for output, value in zip(session.get_outputs(), values, strict=True)}
    # A quantised graph may leave its scores in 8 bits.
    floats = {name: one for name, one in arrays.items() if one.dtype.kind == "f"}
    scores = floats or {name: one for name, one in arrays.items() if one.dtype in (np.int8, np.uint8)}
    return {name: torch.from_numpy(one.astype(np.float32)) for name, one in scores.items()}


def _as_array(value: Any) -> np.ndarray:
    """scikit-learn's probabilities come as a dictionary per image."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = [[scores[label] for label in sorted(scores)] for scores in value]
    return np.asarray(value)

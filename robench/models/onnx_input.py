"""What an ONNX graph says about its input."""

from dataclasses import dataclass

import numpy as np

from robench.errors import InputError
from robench.extras import import_extra

CHANNELS = (1, 3)


@dataclass(frozen=True)
class GraphInput:
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]
    """None where any length will do. It is empty if the graph does not even state the rank."""

    @classmethod
    def of(cls, content: bytes) -> "GraphInput":
        onnx = import_extra("onnx", "onnx")
        graph = onnx.load_model_from_string(content).graph
        # Older exporters list the weights among the inputs.
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [one for one in graph.input if one.name not in weights]
        if len(inputs) != 1:
            names = ", ".join(one.name for one in inputs) or "none"
            raise InputError(f"an ONNX model must have one input, the images, but this one has {len(inputs)} ({names})")
        tensor = inputs[0].type.tensor_type
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else object)
        shape = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
        if dtype.kind not in "fiu" or len(shape) not in (0, 2, 3, 4):
            raise InputError(
                "an ONNX model must take a batch of images as numbers, N×C×H×W, N×H×W×C, N×H×W or N×D, "
                f"but this one takes {dtype} of shape {_written(shape)}"
            )
        return cls(inputs[0].name, dtype, shape)

    @property
    def batch(self) -> int | None:
        return self.shape[0] if self.shape else None

    def layout(self, given: str | None) -> str:
        """The graph's own, if only one axis can hold the channels."""
        axes = {"nchw": 1, "nhwc": 3} if len(self.shape) == 4 else {}
        fitting = [layout for layout, axis in axes.items() if self.shape[axis] in CHANNELS]
        if len(fitting) != 1:
            return given or "nchw"
        if given not in (None, fitting[0]):
            raise InputError(f"--layout {given} does not fit the model's input, which is {_written(self.shape)}")
        return fitting[0]

    def image(self, layout: str) -> tuple[tuple[int, int] | None, int | None]:
        """The size and the channels, as far as the graph states them."""
        if len(self.shape) < 3:
            return None, None
        sides = {"c": 1} | dict(zip(layout if len(self.shape) == 4 else "nhw", self.shape, strict=True))
        height, width = sides["h"], sides["w"]
        return (height, width) if height and width else None, sides["c"]


def _written(shape: tuple[int | None, ...]) -> str:
    return "×".join(str(side or "?") for side in shape)

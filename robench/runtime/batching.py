"""Splitting work into batches that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robench import progress
from robench.errors import ModelError

UNMEASURED_SIZE = 32
SHAPES = (16, 64, 256, 1024)
CHEAP_SHAPE = 64
"""Up to this, a pass takes as long as launching its kernels does, so padding costs nothing."""
OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "unable to find an engine",
)
"""Only CUDA's allocator has an exception class. The others, cuBLAS and cuDNN raise a plain RuntimeError."""


@dataclass
class Batcher:
    """Runs work a batch at a time. When memory runs out, the batch shrinks for good and the work goes on."""

    size: int
    few_shapes: bool = False
    """For an accelerator, where each new batch size has every convolution planned again. See `padded`."""

    def run[T](self, count: int, work: Callable[[slice], T]) -> list[T]:
        """`work` may be called again for the same rows, so it must finish its model passes before it changes state."""
        results, done = [], 0
        while done < count:
            size = self._next_size(count - done)
            try:
                results.append(work(slice(done, done + size)))
                done += size
            except (RuntimeError, MemoryError) as error:
                tried = self._shape_for(size) if self.few_shapes else size
                if tried == 1 or not is_out_of_memory(error):
                    raise
                self.size = tried // 2
                progress.say(f"Out of memory: going on with batches of {self.size}.")
        return results

    def _next_size(self, left: int) -> int:
        if self.few_shapes:
            # Rather a full smaller batch than a larger one that is mostly padding.
            wanted = self._shape_for(left)
            if wanted <= CHEAP_SHAPE or 2 * left > wanted:
                return min(left, wanted)
            return max(shape for shape in SHAPES if shape <= min(left, self.size // 2) or shape == SHAPES[0])
        # Even batches: a last one of a few rows would cost nearly as much as a full one.
        return -(-left // -(-left // self.size))

    def _shape_for(self, count: int) -> int:
        return next((shape for shape in SHAPES if count <= shape <= self.size // 2), self.size)

    def padded(self, model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`model(x)`, computed in a batch of one of a few sizes if `few_shapes` asks for that."""
        if not self.few_shapes or (missing := self._shape_for(len(x)) - len(x)) <= 0:
            return model(x)
        return model(torch.cat([x, x.detach()[-1:].expand(missing, *x.shape[1:])]))[: len(x)]

    def map(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`function` over the rows of `tensors`, joined again."""
        parts = self.run(len(tensors[0]), lambda rows: function(*(tensor[rows] for tensor in tensors)))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def fitting_batch_size(run: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor) -> int:
    """A batch large enough to keep the device busy, from what one `run` of `model` over `x` keeps for its gradient."""
    kept = [x.nbytes]

    def record_size(tensor: Tensor) -> Tensor:
        kept.append(tensor.nbytes if tensor.requires_grad and not tensor.is_sparse else 0)
        # An output that its own graph holds on to is never freed, and nor is the model.
        return tensor.detach()

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            run(x.clone().requires_grad_())
    except ModelError:  # torch.func allows no such hooks
        return UNMEASURED_SIZE
    if x.is_cuda:
        budget, most = torch.cuda.get_device_properties(x.device).total_memory // 4, 4096
    else:
        budget, most = max(256 << 20, 4 * sum(4 * weight.numel() for weight in model.parameters())), 512
    return min(max(budget * len(x) // sum(kept), 4), most)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(one in str(error) for one in OUT_OF_MEMORY)

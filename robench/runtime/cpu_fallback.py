"""Operators that MPS lacks, or has only for some sizes, run on the CPU instead.

PYTORCH_ENABLE_MPS_FALLBACK does that only if it is set before torch is imported, and never for a kernel that exists but
refuses its sizes. Like it, this works below autograd, so no model changes and nor does its checksum.
"""

import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

OPERATORS = (
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward",
    "_linalg_eigh",
    "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa_backward",
    "grid_sampler_2d_backward",
)


@cache
def add_cpu_fallback(backend: str = "MPS") -> torch.library.Library:
    """It lasts as long as the cache holds the library, and only changes calls that would otherwise fail."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in OPERATORS:
            op = getattr(torch.ops.aten, name).default
            kernel = partial(_run, op, torch.library.get_kernel(op, backend))
            library.impl(op, kernel, backend, with_keyset=True, allow_override=True)
    return library


def _run(op: Any, own_kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return own_kernel.call_boxed(keys, *args, **kwargs)
    except RuntimeError as error:
        if not (isinstance(error, NotImplementedError) or "Adaptive pool MPS" in str(error)):
            raise
    with torch._C.DisableTorchFunction():  # or, under TorchScript, the checksum would record these calls
        result = op(*tree_map_only(Tensor, Tensor.cpu, args), **kwargs)
        return tree_map_only(Tensor, lambda one: one.to(args[0].device), result)

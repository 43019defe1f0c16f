"""TorchScript files. Users and registries have them, although torch 2.16 no longer exports `torch.jit.load`."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch


def load_script(file: Path | io.BytesIO, device: torch.device) -> Any:
    from torch.jit._serialization import load

    with warnings.catch_warnings(action="ignore"):
        return load(file, map_location=device)

"""Reads the tensors out of a checkpoint file without running any code that it holds."""

import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load as load_safetensors
from torch import Tensor

from robench.errors import InputError, blaming
from robench.models.legacy_checkpoints import read_legacy_checkpoint

State = dict[str, Tensor]

MAX_NESTING = 3


class _Ignored:
    """Replaces a harmless object beside the weights, so that its own class is never imported or called."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_HARMLESS = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "bool bytes dict float frozenset int list range slice str tuple",
    "typing": "Any",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "dill._dill": "_create_array _load_type",
    "torch.torch_version": "TorchVersion",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
}
_MAPPINGS = (
    "easydict.EasyDict",
    "yacs.config.CfgNode",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_PLACEHOLDERS: list[Any] = [
    *((_Ignored, f"{module}.{name}") for module, names in _HARMLESS.items() for name in names.split()),
    *((OrderedDict, name) for name in _MAPPINGS),
    (lambda *_: {}, "collections.defaultdict"),
]


def require_file(path: Path, what: str) -> None:
    if not path.is_file():
        raise InputError(f"{what} {path} {'is not a file' if path.exists() else 'does not exist'}")


def read_checkpoint(path: Path) -> dict[str, State]:
    """Each set of named tensors in the file, by the keys that lead to it. A bare state dict is under ''."""
    require_file(path, "the checkpoint")
    with blaming(f"cannot read the checkpoint {path}, which may be damaged or cut short"):
        with path.open("rb") as file:
            start = file.read(64)
        if start[8:9] == b"{":
            content = load_safetensors(path.read_bytes())
        elif start.startswith((b"PK", b"\x80")):
            content = _unpickled(path, legacy=not start.startswith(b"PK"))
        else:
            kinds = {b"<": "a web page", b"version https://git-lfs": "a Git LFS pointer", b"": "something else"}
            kind = next(kind for mark, kind in kinds.items() if start.lstrip().startswith(mark)) if start else "nothing"
            raise InputError(f"{path} is not a checkpoint: it holds {kind}. Download or save it again")
    if states := _states_in(content, "", MAX_NESTING, set()):
        return states
    raise InputError(f"{path} holds no state dict")


def _unpickled(path: Path, legacy: bool) -> Any:
    try:
        with (
            torch.serialization.safe_globals(_PLACEHOLDERS),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            return read_legacy_checkpoint(file) if legacy else torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"loading {path} would run pickled code ({culprit[1] if culprit else 'of an unknown kind'}). "
            "If you trust the file, convert it where it was made: read it with torch.load(FILE, weights_only=False), "
            "and torch.save only the model's state_dict()"
        ) from error
    except RuntimeError as error:
        if "TorchScript" in str(error):
            raise InputError(f"{path} is a TorchScript model: give it as --model, without --weights") from error
        raise


def _states_in(content: Any, path: str, depth: int, seen: set[int]) -> dict[str, State]:
    if not isinstance(content, Mapping | list | tuple) or id(content) in seen:
        return {}
    seen.add(id(content))
    content = content if isinstance(content, Mapping) else dict(enumerate(content))
    tensors = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
    states = {path: tensors} if tensors else {}
    for key, value in content.items():
        if depth and "optim" not in str(key):
            states |= _states_in(value, f"{path}{key}.", depth - 1, seen)
    return states

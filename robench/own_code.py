"""Telling the user's own code from that of Python, of libraries and of robench."""

import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

_TORCH = find_spec("torch")
_LIBRARIES = (
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
    *([str(Path(_TORCH.origin).parents[1])] if _TORCH and _TORCH.origin else []),
    f"{Path(__file__).parent}{os.sep}",
)


def is_installed(file: str) -> bool:
    """Whether the file belongs to Python, to a library or to robench, and so is not the user's own."""
    return file.startswith(_LIBRARIES) or "site-packages" in file


def is_own_module(name: str) -> bool:
    """A notebook's has no file, and that of a script which was run by path is not among the imported ones."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return isinstance(file, str) and not is_installed(file)

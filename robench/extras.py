"""Importing large libraries, and optional ones."""

import gc
from importlib import import_module
from typing import Any

from robench.errors import InputError


def import_quickly(module: str) -> Any:
    """A third of the time that torch takes to import goes on searching it for garbage, of which there is none."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if collecting:
            gc.enable()


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_quickly(module)
    except ImportError as error:
        raise InputError(f"this needs {module.partition('.')[0]}: pip install 'robench[{extra}]' ({error})") from error

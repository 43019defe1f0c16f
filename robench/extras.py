"""Importing large libraries, and optional ones."""

import gc
import random
from importlib import import_module
from typing import Any

from robench.errors import InputError


def import_quickly(module: str) -> Any:
    """With the garbage collector paused, which otherwise takes a third of the time that torch needs to import."""
    collecting = gc.isenabled()
    random_state = random.getstate()  # importing scikit-learn advances the caller's generator
    gc.disable()
    try:
        return import_module(module)
    finally:
        random.setstate(random_state)
        if collecting:
            gc.enable()


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_quickly(module)
    except ImportError as error:
        raise InputError(f"this needs {module.partition('.')[0]}: pip install 'robench[{extra}]' ({error})") from error

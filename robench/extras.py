"""Libraries that only some users need."""

from importlib import import_module
from typing import Any

from robench.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module.partition('.')[0]}: pip install 'robench[{extra}]' ({error})") from error

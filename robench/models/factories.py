"""The user's own code, and the models that it builds: `file.py:factory` or `package.module:factory`."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, invalidate_caches
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from robench.errors import InputError, blaming, unknown_name
from robench.models.checkpoints import require_file
from robench.models.checksum import is_installed

# What the last factory file imported from beside itself. Another project's `models.py` must not be mistaken for it.
_neighbours: set[str] = set()


def is_own_code(spec: str) -> bool:
    """Tells `file.py:name` and `package.module:name` from a built-in name with options."""
    where, _, rest = spec.partition(":")
    name = rest.partition(":")[0].strip()
    return where.endswith(".py") or ("." in where and name.replace(".", "_").isidentifier())


def absolute_spec(spec: str) -> str:
    where, _, name = spec.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{name}" if where.endswith(".py") else spec


def build_from_factory(spec: str, task: object = None) -> tuple[nn.Module, str]:
    """The model, and a digest of the source files that made it. `task` goes to a factory that requires one."""
    return use_own_code(spec, lambda factory: call_factory(factory, spec, task))


def use_own_code(spec: str, use: Callable[[Any], Any] = lambda found: found) -> tuple[Any, str]:
    """What `use` makes of the object that `spec` names, and a digest of the source files that were run."""
    where, _, name = absolute_spec(spec).rpartition(":")
    if spec.endswith(".py") or ".py:" in where:
        raise InputError(f"say which function of the file to use, and nothing more: {spec.partition('.py')[0]}.py:NAME")
    file = Path(where) if where.endswith(".py") else None
    if file:
        require_file(file, "the file")
    for stale in [key for key in sys.modules if _top(key) in _neighbours]:
        del sys.modules[stale]
    _neighbours.clear()
    before = set(sys.modules)
    folders = [file.parent, _package_root(file), Path.cwd()] if file else [Path.cwd()]
    try:
        with _as_a_script(where, folders):
            with blaming(f"cannot import {where}"):
                module = _run(file) if file else import_module(where)
            made = use(_attribute(module, name))
    finally:
        sources = {key: path for key in set(sys.modules) - before if (path := _own_source(key, folders))}
        _neighbours.update(set(map(_top, sources)) - before)
    paths = {*sources.values(), *([Path(module.__file__)] if module.__file__ else [])}
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)
    return made, f"{name}{digests}"


def call_factory(factory: Any, name: str, task: object = None) -> nn.Module:
    if isinstance(factory, nn.Module):
        return factory
    arguments = {"task": task} if task and _requires_task(factory) else {}
    with blaming(f"calling {name} with {task if arguments else 'no arguments'} failed"):
        network = factory(**arguments)
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} returned {type(network).__name__}, not a torch.nn.Module")
    return network


def _requires_task(factory: Any) -> bool:
    parameter = inspect.signature(factory).parameters.get("task") if callable(factory) else None
    return parameter is not None and parameter.default is parameter.empty


def _attribute(module: ModuleType, name: str) -> Any:
    try:
        return attrgetter(name)(module)
    except AttributeError:
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        own = [key for key in public if getattr(vars(module)[key], "__module__", None) == module.__name__]
        raise unknown_name("factory", name, own or public) from None


def _run(file: Path) -> ModuleType:
    """From the source itself: cached bytecode can miss an edit made within the same second."""
    module = ModuleType(f"robench_factory_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    module.__package__ = ".".join(file.parent.relative_to(_package_root(file)).parts)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _package_root(file: Path) -> Path:
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


def _top(module: str) -> str:
    return module.partition(".")[0]


def _own_source(module: str, folders: list[Path]) -> Path | None:
    """The file of a module that was found in one of `folders`."""
    file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    if not isinstance(file, str) or is_installed(file):
        return None
    homes = (folder / name for folder in folders for name in (_top(module), f"{_top(module)}.py"))
    return Path(file) if any(map(Path(file).is_relative_to, homes)) else None


@contextmanager
def _as_a_script(name: str, folders: list[Path]) -> Iterator[None]:
    """Research code imports its neighbours, parses the command line and prints. None of that may disturb robench."""
    path, argv, no_bytecode = sys.path[:], sys.argv, sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # a neighbour's bytecode could hide its next edit, as in `_run`
    sys.path[:0], sys.argv = map(str, folders), [name]
    invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            yield
    except SystemExit as stop:
        raise InputError(f"{name} exited ({stop.code}): put its script under `if __name__ == '__main__':`") from stop
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = path, argv, no_bytecode

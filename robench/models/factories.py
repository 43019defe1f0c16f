"""The user's own code, and the models that it builds: `file.py:factory` or `package.module:factory`.

Keyword arguments may follow, as in `file.py:factory:depth=28:width=10`.
"""

import ast
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from robench.errors import InputError, blaming, unknown_name
from robench.models.checkpoints import require_file
from robench.models.classifier import Function
from robench.own_code import is_installed, is_own_module
from robench.quantities import parse_number

_BEFORE_ARGUMENT = r"(?=\s*[^\W\d][\w-]*\s*=)"

# What the last factory file imported from beside itself. Another project's `models.py` must not be mistaken for it.
_neighbours: set[str] = set()


def is_own_code(spec: str) -> bool:
    """Tells `file.py:name` and `package.module:name` from a built-in name with options."""
    where, _, rest = spec.partition(":")
    name = rest.partition(":")[0].strip()
    return where.endswith(".py") or ("." in where and name.replace(".", "_").isidentifier())


def split_spec(spec: str) -> tuple[str, str, list[str]]:
    """The file or module, the name in it, and each `key=value`. Paths and values may hold colons."""
    head, *pairs = re.split(f":{_BEFORE_ARGUMENT}", spec)
    where, _, name = head.rpartition(":")
    return where, name, pairs


def absolute_spec(spec: str) -> str:
    where = split_spec(spec)[0]
    return f"{Path(where).expanduser().resolve()}{spec.removeprefix(where)}" if where.endswith(".py") else spec


def parse_arguments(pairs: list[str]) -> dict[str, Any]:
    """Each value is a Python literal, a fraction, or else text."""
    arguments = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or re.search(f",{_BEFORE_ARGUMENT}", text):
            raise InputError(f"arguments are written name=value, with colons between them, not {pair!r}")
        if (key := key.replace("-", "_")) in arguments:
            raise InputError(f"the argument {key} is given twice")
        arguments[key] = _value(text)
    return arguments


def _value(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    if text.startswith(("(", "[", "{")):
        raise InputError(f"cannot read the argument {text} as a Python value")
    with suppress(InputError):
        return parse_number(text, "")
    return text


def _with_arguments(found: Any, name: str, arguments: dict[str, Any]) -> Any:
    if not arguments:
        return found
    if isinstance(found, nn.Module) or not callable(found):
        raise InputError(f"{name} is not a function or a class, so it takes no arguments")
    parameters = _parameters(found)
    unknown = [key for key in arguments if key not in parameters]
    if unknown and not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        raise unknown_name(f"argument of {name}", unknown[0], parameters)
    return partial(found, **arguments)


def build_from_factory(spec: str, task: object = None) -> tuple[nn.Module, str]:
    """The model, and a digest of the source files that made it. `task` goes to a factory that requires one."""
    return use_own_code(spec, lambda factory: call_factory(factory, spec, task))


def use_own_code(spec: str, use: Callable[[Any], Any] = lambda found: found) -> tuple[Any, str]:
    """What `use` makes of the object that `spec` names, and a digest of the source files that were run."""
    where, name, pairs = split_spec(absolute_spec(spec))
    if name.endswith(".py") or ".py:" in where:
        start = f"{spec.partition('.py')[0]}.py:NAME"
        raise InputError(f"say which function of the file to use as {start}, or with arguments as {start}:KEY=VALUE")
    arguments = parse_arguments(pairs)
    file = Path(where) if where.endswith(".py") else None
    if file:
        require_file(file, "the file")
    folders = [file.parent, _package_root(file), Path.cwd()] if file else [Path.cwd()]
    with _isolated_imports(folders) as sources, _as_a_script(where, folders):
        with blaming(f"cannot import {where}"):
            module = _run(file) if file else import_module(where)
        made = use(_with_arguments(_attribute(module, name), name, arguments))
    if module.__file__:
        sources.add(Path(module.__file__))
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)
    return made, f"{name}{sorted(arguments.items()) or ''}{digests}"


def call_factory(factory: Any, name: str, task: object = None) -> nn.Module:
    """`factory` may also be the model itself: a module, or a function of the images."""
    if isinstance(factory, nn.Module):
        return factory
    if not callable(factory) and (hint := wrapping_hint(factory)):
        raise InputError(f"{name} is {type(factory).__name__}, not a function{hint}")
    required = _required(factory)
    if len(required) == 1 and required != ["task"] and not isinstance(getattr(factory, "func", factory), type):
        return Function(factory)
    arguments = {"task": task} if task and "task" in required else {}
    if missing := [key for key in required if key not in arguments]:
        raise InputError(f"{name} needs arguments: {_how_to_give(name, missing)}")
    with blaming(f"calling {name} with {task} failed" if arguments else f"calling {name} failed"):
        network = factory(**arguments)
    if isinstance(network, type) or not callable(network):
        returned = f"{name} returned {type(network).__name__}"
        raise InputError(f"{returned}, not a torch.nn.Module or a function of images{wrapping_hint(network)}")
    return network if isinstance(network, nn.Module) else Function(network)


def wrapping_hint(model: object) -> str:
    """How to make a function of a scikit-learn estimator or an onnxruntime session."""
    for method, call, access in (
        ("predict_proba", "predict_proba(x.reshape(len(x), -1))", "scores"),
        ("predict", "predict(x.reshape(len(x), -1))", "labels"),
        ("get_inputs", "run(None, {model.get_inputs()[0].name: x})", "scores"),
    ):
        if hasattr(model, method):
            return f". Wrap it as `lambda x: model.{call}`, and use --access {access}"
    return ""


def factory_hint(network: nn.Module, name: str) -> str:
    """For when `network` fails: a factory with one required argument cannot be told from a function of the images."""
    if not isinstance(network, Function) or len(required := _required(network.function)) != 1:
        return ""
    advice = _how_to_give(name, required)
    return f". The images were passed as `{required[0]}`. If that is a factory's argument, {advice}"


def _how_to_give(name: str, keys: list[str]) -> str:
    if ":" in name:
        return f"write {name}{''.join(f':{key}=VALUE' for key in keys)}"
    return f"give {', '.join(keys)} with functools.partial"


def _required(function: Any) -> list[str]:
    return [
        key
        for key, one in _parameters(function).items()
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    if not callable(function):
        return {}
    try:
        return inspect.signature(function).parameters
    except ValueError:  # compiled functions, such as TorchScript's, have no signature
        return inspect.signature(lambda images: None).parameters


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


@contextmanager
def _isolated_imports(folders: list[Path]) -> Iterator[set[Path]]:
    """Keeps a `utils.py` in `folders` apart from the caller's. The set is filled with the files imported from them."""
    invalidate_caches()
    _unimport(_neighbours)
    _neighbours.clear()
    own = [name for name in set(sys.modules) - {"__main__"} if name == _top(name) and is_own_module(name)]
    callers = _unimport({name for name in own if _shadows(name, [*map(str, folders)])})
    before = set(sys.modules)
    files: set[Path] = set()
    try:
        yield files
    finally:
        sources = {key: path for key in set(sys.modules) - before if (path := _own_source(key, folders))}
        files.update(sources.values())
        imported = set(map(_top, sources)) - before
        clashing = {name for name in imported if name in callers or _shadows(name, sys.path)}
        _unimport(clashing)
        sys.modules.update(callers)
        _neighbours.update(imported - clashing)  # these stay, since a forward pass may import them again


def _shadows(name: str, search_path: list[str]) -> bool:
    """Whether the imported module of this name hides another file, which lies on `search_path`."""
    found = PathFinder.find_spec(name, search_path)
    if not found or not found.origin:
        return False
    return Path(found.origin).resolve() != Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve()


def _unimport(packages: set[str]) -> dict[str, ModuleType]:
    return {key: sys.modules.pop(key) for key in list(sys.modules) if _top(key) in packages}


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
    try:
        with redirect_stdout(sys.stderr):
            yield
    except SystemExit as stop:
        raise InputError(f"{name} exited ({stop.code}): put its script under `if __name__ == '__main__':`") from stop
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = path, argv, no_bytecode

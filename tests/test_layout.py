import ast
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import robench

LAYERS = [
    {"cli", "__main__"},
    {"render", "__init__"},
    {"suites"},
    {"studies"},
    {"api"},
    {"evaluation"},
    {"execution"},
    {"loading"},
    {"training", "analysis"},
    {"attacks"},
    {"results", "registry"},
    {"models", "data", "runtime"},
]
ROOT = Path(robench.__file__).parent


def depth(part):
    """The small modules at the top of the package lie below every layer."""
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imports(path):
    """Wherever in the file they are. Each is a module of robench's, or a name in one, without `robench.`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.removeprefix("robench.") for name in names if name.startswith("robench."))


MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): [*imports(path)] for path in ROOT.rglob("*.py")}


def package_of(name):
    return name.partition(".")[0]


def test_imports_point_down():
    upward = [
        f"{module} imports {name}"
        for module, names in MODULES.items()
        for name in names
        if depth(package_of(name)) < depth(package_of(module))
    ]
    assert not upward


def test_no_packages_or_modules_import_each_other_in_a_circle():
    packages, modules = TopologicalSorter(), TopologicalSorter()
    for module, names in MODULES.items():
        packages.add(package_of(module), *{package_of(name) for name in names} - {package_of(module)})
        modules.add(module, *(name if name in MODULES else name.rpartition(".")[0] for name in names))
    assert "evaluation" in list(packages.static_order())  # which raises on a circle
    assert "evaluation.judge" in list(modules.static_order())


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT.parent / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    found = {".".join(path.relative_to(ROOT.parent).parent.parts) for path in ROOT.rglob("__init__.py")}
    assert found <= set(listed["packages"])


@pytest.mark.parametrize("command", [["--help"], ["models", "list"]])
def test_light_commands_import_nothing_heavy(command):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "robench", *command], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0
    assert not imported & {"torch", "numpy", "matplotlib", "sklearn"}


def test_only_processes_that_robench_owns_tune_the_allocator():
    """`mallopt` cannot be undone, so a library call must never reach it."""
    users = {module for module, names in MODULES.items() if "runtime.allocator.keep_freed_memory" in names}
    assert users == {"cli.__init__", "execution.worker"}

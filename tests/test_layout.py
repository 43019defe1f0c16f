import ast
import subprocess
import sys
from pathlib import Path

import pytest

import robench

LAYERS = [
    {"cli", "__main__"},
    {"render"},
    {"suites", "__init__"},
    {"studies"},
    {"api"},
    {"evaluation", "execution", "loading"},
    {"training", "analysis"},
    {"attacks"},
    {"results", "registry"},
    {"models", "data", "runtime"},
]
ROOT = Path(robench.__file__).parent


def depth(part):
    """The small modules at the top of the package lie below every layer."""
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("robench."))


def test_imports_point_down():
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in ROOT.rglob("*.py")
        for part in imported_parts(path)
        if depth(part) < depth(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    ]
    assert not upward


@pytest.mark.parametrize("command", [["--help"], ["models", "list"]])
def test_light_commands_import_nothing_heavy(command):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "robench", *command], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0
    assert not imported & {"torch", "numpy", "matplotlib", "sklearn"}

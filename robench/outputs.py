"""Guards the paths that users name as outputs.

An output replaces only an earlier output of its own kind, and never a file that the command reads, under any name.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from robench.errors import InputError

SAMPLED_BYTES = 2**16


@dataclass(frozen=True)
class Kind:
    """What an output may replace."""

    name: str
    recognises: Callable[[Path], bool]


def matching(*patterns: str) -> Callable[[Path], bool]:
    """Recognises a file whose text starts with one of `patterns`. Of a long file they see only the two ends."""

    def recognises(path: Path) -> bool:
        if path.is_dir():
            return False
        with path.open("rb") as file:
            content = file.read(SAMPLED_BYTES)
            file.seek(max(len(content), path.stat().st_size - SAMPLED_BYTES))
            content += file.read()
        # Git, editors and PowerShell change line ends and encodings.
        encoding = "utf-16" if content.startswith(b"\xff\xfe") else "utf-8-sig"
        text = content.decode(encoding, "replace").replace("\r\n", "\n")
        return any(re.match(pattern, text) for pattern in patterns)

    return recognises


# The second is the first after a formatter has sorted its keys.
RESULTS_PATTERNS = (r'\s*\{\s*"schema":\s*\d+,\s*"results":', r'(?s)\s*\{\s*"results":.*"schema":\s*\d+\s*\}\s*\Z')
RESULTS = Kind("a file of robench's results", matching(*RESULTS_PATTERNS))
PER_IMAGE = Kind(
    "a per-image table",
    matching(r"index,file,label,prediction,", r'\s*\{\s*"schema":\s*\d+,\s*"results":\s*\[\s*\{\s*"index":'),
)


@dataclass(eq=False)
class Output:
    option: str
    path: Path
    """As the user wrote it."""
    kind: Kind
    place: Path
    """With every link followed."""
    earlier_files: set[tuple[int, ...]] = field(default_factory=set)
    """The identities of what it would replace."""
    was_read: bool = False

    def check(self) -> None:
        if self.was_read:
            raise self.refusal("which this command reads")
        if not (self.holds(_nothing) or self.holds(self.kind.recognises)):
            raise self.refusal(f"which is not {self.kind.name}")

    def holds(self, recognises: Callable[[Path], bool]) -> bool:
        """Looks at what is there now, which does not count as reading it."""
        token = _inspecting.set(True)
        try:
            return recognises(self.place)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error
        finally:
            _inspecting.reset(token)

    def refusal(self, why: str) -> InputError:
        return InputError(f"{self.option} would overwrite {self.path}, {why}: choose another name")


# Not a context variable, since images are read on other threads.
_reserved: list[Output] = []
_inspecting = ContextVar("inspecting", default=False)


@contextmanager
def reserved(
    option: str, path: str | os.PathLike[str], kind: Kind, inputs: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[Output]:
    """Refuses a path that `option` may not replace: now if that can be known, else as soon as the block reads it."""
    output = Output(option, Path(path), kind, _real(path))
    if is_stream(output.place) or is_stream(output.path):
        yield output
        return
    for other in _reserved[:]:
        if other.place == output.place:
            if other.option != option:
                raise output.refusal(f"which {other.option} writes")
            yield other
            return
    if (identity := _identity(output.place)) and identity in map(_identity, inputs):
        raise output.refusal("which this command also uses")
    output.check()
    if identity:
        files = [output.place, *output.place.rglob("*")]
        output.earlier_files = {one for file in files if file.is_file() and (one := _identity(file))}
        _watch_reads()
    _reserved.append(output)
    try:
        yield output
    except Exception:
        if output.was_read:  # whoever was reading may have blamed something else
            output.check()
        raise
    finally:
        _reserved.remove(output)


def check_reserved(path: Path) -> None:
    """Just before `path` is replaced, since a run is long enough for someone to put a file there."""
    for output in _reserved[:]:
        if output.place == path:
            output.check()


def is_stream(path: Path) -> bool:
    """Pipes and devices such as /dev/null must be written to, never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112, PTH113


def _nothing(path: Path) -> bool:
    """An empty file is what `mktemp` and CI services offer. But an empty `__init__.py` is code."""
    if not path.exists():
        return True
    return path.is_file() and path.suffix != ".py" and path.stat().st_size <= 2 and not path.read_bytes().strip()


@cache
def _watch_reads() -> None:
    """Only the interpreter knows every file that a model's code opens. A hook stays for good, so it is added late."""
    sys.addaudithook(_refuse_to_read_an_output)


def _refuse_to_read_an_output(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _reserved or _inspecting.get():
        return
    path, _, flags = arguments
    if isinstance(path, int) or flags & os.O_WRONLY:
        return
    identity = _identity(path)
    for output in _reserved[:]:
        # An earlier report is moved out of the way as a command starts, and is then known only by its path.
        if output.earlier_files and (identity in output.earlier_files if identity else _real(path) == output.place):
            output.was_read = True
            output.check()


def _identity(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """The same by any link. The time tells a new file from a deleted one whose inode it was given."""
    with suppress(OSError, ValueError):
        found = os.stat(os.path.expanduser(path))  # noqa: PTH111, PTH116 (this runs for every file that is opened)
        return found.st_dev, found.st_ino, found.st_mtime_ns
    return None


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))  # noqa: PTH111 (Path raises for a loop of links)

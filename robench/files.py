"""Where robench keeps things, and how it writes them."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from robench.errors import InputError
from robench.outputs import check_reserved, is_stream

PathLike = str | os.PathLike[str]


def home() -> Path:
    """The folder of the user's registry and results."""
    return Path(os.environ.get("ROBENCH_HOME") or "~/.robench").expanduser()


def data_folder(data_root: PathLike | None = None) -> Path:
    return Path(data_root or os.environ.get("ROBENCH_DATA") or home() / "data").expanduser()


def check_writable(path: PathLike) -> Path:
    """Fails now, not after the work, if `path` cannot be written. Makes its folder."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    if is_stream(target):
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=target.parent, buffering=0) as trial:
            trial.write(b"\0")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror} ({target.parent})") from error
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` only once it is whole."""
    target = Path(path).expanduser()
    if is_stream(target):
        yield target
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        check_reserved(target)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Locked for as long as its process lives, so that one left by a killed process is known, and removed."""
    from filelock import FileLock

    for mark in parent.glob(".robench-*.partial/locked"):
        with suppress(OSError), FileLock(mark.with_name("in-use"), blocking=False):
            shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=".robench-", suffix=".partial") as folder,
        FileLock(Path(folder, "in-use")),
    ):
        Path(folder, "locked").touch()
        yield Path(folder)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")

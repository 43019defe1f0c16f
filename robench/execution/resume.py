"""The finished chunks of an unfinished run, kept under ROBENCH_HOME so that the same command resumes."""

import hashlib
import io
import json
import shutil
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

import robench
from robench import progress
from robench.attacks.findings import Finding
from robench.errors import ModelError
from robench.execution.chunk import Chunk, Cost, PerImageResults
from robench.execution.runner import Finished, Runner
from robench.files import home, replacing

DAYS_KEPT = 30
SPARE_BYTES = 64 << 20
"""Left free on the disk, for the result itself."""


def unfinished_folder() -> Path:
    return home() / "unfinished"


class ResumeCache:
    """Of one model on one set of images. A file's name is a digest of all that decides its contents.

    So it needs no lock: two commands that write the same name write the same results.
    """

    def __init__(self, identity: object, *, enabled: bool = True, spare_bytes: int = 0) -> None:
        """`identity` is whatever decides a chunk's results, apart from the chunk."""
        self.folder = unfinished_folder() / digest(identity, code_digest())
        self.spare_bytes = SPARE_BYTES + spare_bytes
        self.enabled = self._is_writable = enabled

    def has_work(self) -> bool:
        return self.enabled and any(self.folder.glob("*.pt"))

    def run[C: Chunk](self, runner: Runner, chunks: Sequence[C], advance: progress.Advance) -> Finished[C]:
        """As `runner.run`, but attacks nothing twice."""
        if self.has_work() and not self._is_of_this_model(runner, chunks):
            progress.say("The model no longer gives the scores that it gave then, so that work is done again.")
            self.discard()
        missing = []
        for chunk in chunks:
            if self.enabled and (results := self._read(chunk)):
                advance(len(chunk.rows))
                yield chunk, results
            else:
                chunk.answers[:] = (self.enabled and _load(self._answers_path(chunk))) or ()
                missing.append(chunk)
        try:
            for chunk, results in runner.run(missing, advance):
                chunk.answers.clear()
                self._write(self._path(chunk), results)
                yield chunk, results
        except BaseException as error:
            for chunk in (chunk for chunk in missing if chunk.answers):
                self._write(self._answers_path(chunk), chunk.answers)
            if isinstance(error, ModelError) and self.has_work():
                error.add_note("The same command resumes.")
            raise

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _is_of_this_model(self, runner: Runner, chunks: Sequence[Chunk]) -> bool:
        """No checksum sees all that a model may depend on, so the clean images of kept chunks are scored again."""
        kept, again = {}, []
        for chunk in chunks:
            if (results := self._read(chunk)) and Finding.RANDOM not in results.findings:
                kept[chunk.seed] = results.clean
                again.append(chunk.without_attack())
        scored = [(kept[chunk.seed], results.clean) for chunk, results in runner.run(again, lambda done: None)]
        return all(
            torch.equal(then["correct"], now["correct"])
            and torch.allclose(then["confidence"], now["confidence"], 0, 1e-4)
            for then, now in scored
        )

    def _path(self, chunk: Chunk) -> Path:
        return self.folder / f"{digest(chunk)}.pt"

    def _answers_path(self, chunk: Chunk) -> Path:
        return self._path(chunk).with_suffix(".answers.pt")

    def _read(self, chunk: Chunk) -> PerImageResults | None:
        results: PerImageResults | None = _load(self._path(chunk))
        return results

    def _write(self, path: Path, work: object) -> None:
        if not self._is_writable:
            return
        torch.save(work, content := io.BytesIO())  # given a file, it would not report a full disk as such
        try:
            with replacing(path) as scratch:
                if shutil.disk_usage(self.folder).free < self.spare_bytes + content.tell():
                    raise OSError(0, "The disk is nearly full")
                scratch.write_bytes(content.getbuffer())
        except FileNotFoundError:
            pass  # an identical command has just finished, and removed the folder
        except OSError as error:
            self._is_writable = False
            progress.say(f"Going on without a way to resume: {error.strerror} ({unfinished_folder()}).")


def _load(path: Path) -> Any:
    """A file that is missing, or fails the archive's checksums, only means that its work is done again."""
    with suppress(Exception), torch.serialization.safe_globals([PerImageResults, Cost, Finding]):
        with zipfile.ZipFile(path) as archive:
            is_damaged = archive.testzip()
        return None if is_damaged else torch.load(path, weights_only=True)
    return None


def discard_abandoned() -> None:
    for folder in unfinished_folder().glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > DAYS_KEPT * 86_400:
                shutil.rmtree(folder)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=_as_json, sort_keys=True).encode()).hexdigest()[:32]


def _as_json(value: Any) -> Any:
    """Every field counts, so one that is added to a chunk or an attack cannot be forgotten here."""
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.name != "answers"]
        return [type(value).__qualname__, {name: getattr(value, name) for name in names}]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return value.__qualname__
    if isinstance(value, Tensor | np.generic):
        return value.tolist()
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


@cache
def code_digest() -> str:
    """An install from git changes the code, and this file's format, without changing the version."""
    sources = sorted(Path(robench.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()

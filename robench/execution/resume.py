"""The finished chunks of an unfinished run, kept under ROBENCH_HOME so that the same command resumes."""

import hashlib
import json
import shutil
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import robench
from robench import progress
from robench.attacks.findings import Finding
from robench.attacks.threats import Linf
from robench.evaluation.chunk import Chunk, ChunkResult, Cost, PerImageResults, per_image_values
from robench.execution.runner import Finished, Runner
from robench.files import home, replacing

DAYS_KEPT = 30
SPARE_BYTES = 64 << 20
"""Left free on the disk, for the result itself."""


def unfinished_folder() -> Path:
    return home() / "unfinished"


class ResumeCache:
    """Of one model on one set of images. A file's name is a digest of all that decides its contents.

    So it needs no lock: two commands that write the same name write the same rulings.
    """

    def __init__(self, identity: object, *, enabled: bool = True, spare_bytes: int = 0) -> None:
        """`identity` is whatever decides a chunk's result, apart from the chunk."""
        self.folder = unfinished_folder() / digest(identity, code_digest())
        self.spare_bytes = SPARE_BYTES + spare_bytes
        self.enabled = self.keeping = enabled

    def has_work(self) -> bool:
        return self.enabled and any(self.folder.glob("*.npz"))

    def run(self, runner: Runner, chunks: Sequence[Chunk], advance: progress.Advance) -> Finished:
        """As `runner.run`, but attacks nothing twice."""
        if self.has_work() and not self._is_of_this_model(runner, chunks):
            progress.say("The model no longer gives the scores that it gave then, so that work is done again.")
            self.discard()
        missing = []
        for chunk in chunks:
            if self.enabled and (result := self._read(chunk)):
                advance(len(chunk.rows))
                yield chunk, result
            else:
                missing.append(chunk)
        for chunk, result in runner.run(missing, advance):
            self._keep(chunk, result)
            yield chunk, result

    def _is_of_this_model(self, runner: Runner, chunks: Sequence[Chunk]) -> bool:
        """No checksum sees all that a model may depend on, so the clean images of kept chunks are scored again."""
        kept, again = {}, []
        for chunk in chunks:
            if (result := self._read(chunk)) and Finding.RANDOM not in result.findings:
                kept[chunk.seed] = result.clean
                again.append(replace(chunk, threats=[Linf(0)], keep_examples=False))
        scored = [(kept[chunk.seed], result.clean) for chunk, result in runner.run(again, lambda share: None)]
        return all(
            torch.equal(then.correct, now.correct) and torch.allclose(then.confidence, now.confidence, 0, 1e-4)
            for then, now in scored
        )

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, chunk: Chunk) -> Path:
        return self.folder / f"{digest(chunk)}.npz"

    def _read(self, chunk: Chunk) -> ChunkResult | None:
        """A file that is missing, or fails the archive's checksums, only means that its work is done again."""
        with suppress(Exception), zipfile.ZipFile(self._path(chunk)) as archive:
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
            return _from_arrays(arrays, chunk)
        return None

    def _keep(self, chunk: Chunk, result: ChunkResult) -> None:
        if not self.keeping:
            return
        arrays = _as_arrays(result)
        try:
            with replacing(self._path(chunk)) as scratch, scratch.open("wb") as file:
                if shutil.disk_usage(self.folder).free < self.spare_bytes + sum(a.nbytes for a in arrays.values()):
                    raise OSError(0, "The disk is nearly full")
                np.savez(file, **arrays)
        except FileNotFoundError:
            pass  # an identical command has just finished, and removed the folder
        except OSError as error:
            self.keeping = False
            progress.say(f"Going on without a way to resume: {error.strerror} ({unfinished_folder()}).")


@contextmanager
def resumable() -> Iterator[list[ResumeCache]]:
    """Yields a list for the journals whose results are safe. They are removed only once the whole command is done."""
    done: list[ResumeCache] = []
    try:
        yield done
    except BaseException as stop:
        if not isinstance(stop, Exception):
            stop.add_note("The same command resumes.")
        raise
    for journal in done:
        journal.discard()
    if done:
        _discard_abandoned()


def _discard_abandoned() -> None:
    for folder in unfinished_folder().glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > DAYS_KEPT * 86_400:
                shutil.rmtree(folder)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=_plain, sort_keys=True).encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    """Every field counts, so one that is added to a chunk or an attack cannot be forgotten here."""
    if is_dataclass(value):
        return [type(value).__qualname__, {field.name: getattr(value, field.name) for field in fields(value)}]
    if isinstance(value, Tensor | np.generic):
        return value.tolist()
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


@cache
def code_digest() -> str:
    """An install from git changes the code, and this file's format, without changing the version."""
    sources = sorted(Path(robench.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _as_arrays(result: ChunkResult) -> dict[str, Any]:
    tallies = [result.clean, *result.attacked]
    arrays = {
        "rulings": np.array([[values.numpy() for values in per_image_values(tally).values()] for tally in tallies]),
        "costs": np.array([astuple(tally.cost) for tally in tallies]),
        "findings": np.array([finding.name for finding in result.findings], str),
    }
    if result.examples is not None and result.examples_correct is not None:
        arrays |= {"examples": result.examples.numpy(), "examples_correct": result.examples_correct.numpy()}
    return arrays


def _from_arrays(arrays: dict[str, np.ndarray], chunk: Chunk) -> ChunkResult:
    clean, *attacked = (
        PerImageResults(*torch.from_numpy(rulings), cost=Cost(int(forward), int(backward), seconds))  # type: ignore[misc]
        for rulings, (forward, backward, seconds) in zip(arrays["rulings"], arrays["costs"].tolist(), strict=True)
    )
    names = ("examples", "examples_correct") if chunk.keep_examples else ()
    findings = {Finding[name] for name in arrays["findings"].tolist()}
    return ChunkResult(chunk.rows, clean, attacked, findings, *(torch.from_numpy(arrays[name]) for name in names))

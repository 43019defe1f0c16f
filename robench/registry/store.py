"""Where entries are kept: `NAME/DATASET.yaml`, with weights beside it that are named after their checksum.

Writing the card is what commits an entry, so a crash or a full disk at any point leaves the old entry or the new one.
"""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

from robench import progress
from robench.documents import anywhere, parse_document, to_yaml
from robench.errors import InputError, unknown_name, writing
from robench.files import check_writable, home, replacing, write_text
from robench.registry.card import FORMAT, Card, check_name, dataset_key, is_name

Location = Literal["user", "built", "zoo"]
"""The user's own entries, zoo entries trained on first use, and the zoo as shipped. Searched in that order."""


@dataclass(frozen=True)
class Entry:
    card: Card
    location: Location
    path: Path
    """Of the card."""

    @property
    def weights(self) -> Path | None:
        if self.card.checksum is None:
            return None
        return self.path.with_name(f"{self.path.stem}.{self.card.checksum[:12]}.{self.card.weights_format}")

    @property
    def usable(self) -> bool:
        return self.card.checksum is not None or self.card.on_first_use


def _roots() -> dict[Location, Path]:
    return {
        "user": home() / "models",
        "built": home() / "zoo",
        "zoo": Path(str(import_module("robench.model_zoo").__file__)).parent,
    }


def card_path(name: str, dataset: str, location: Location = "user") -> Path:
    return _roots()[location] / check_name(name) / f"{dataset_key(dataset)}.yaml"


def names() -> list[str]:
    return sorted({path.parent.name for root in _roots().values() for path in root.glob("*/*.yaml")})


def entries_named(name: str) -> list[Entry]:
    """One entry per data set, the user's own first."""
    found = [_read(path, location) for location, path in _cards(name)] if is_name(name) else []
    if not found:
        raise unknown_name("model", name, names())
    return found


def no_entry(name: str, dataset: object, entries: list[Entry]) -> InputError:
    known = ", ".join(entry.card.dataset for entry in entries)
    return InputError(f"{name} has no entry for {dataset}, only for {known}: `robench train` makes one")


def all_entries() -> Iterator[Entry]:
    """A card that cannot be read is reported, and does not hide the others."""
    for location, path in _cards("*"):
        try:
            yield _read(path, location)
        except InputError as error:
            progress.say(f"Left out: {error}")


def _cards(pattern: str) -> list[tuple[Location, Path]]:
    first: dict[Path, tuple[Location, Path]] = {}
    for location, root in _roots().items():
        for path in sorted(root.glob(f"{pattern}/*.yaml")):
            first.setdefault(path.relative_to(root), (location, path))
    return list(first.values())


def _read(path: Path, location: Location) -> Entry:
    parsed = parse_document(path, anywhere)
    # The version alone first: a later format may have keys that this release would call mistakes.
    if parsed.values.get("format", FORMAT) != FORMAT:
        raise parsed.mistake(("format",), f"this release reads cards of format {FORMAT} only: upgrade robench")
    return Entry(parsed.validate(Card), location, path)


def read_weights(entry: Entry) -> tuple[Entry, bytes]:
    """The weights file, provided that it is the one that its card describes. The entry may have just been replaced."""
    assert entry.weights
    advice = "reinstall robench" if entry.location == "zoo" else f"`robench models remove {entry.card.name}` clears it"
    try:
        content = entry.weights.read_bytes()
    except OSError as error:
        if (newer := _read(entry.path, entry.location)).weights not in (entry.weights, None):
            return read_weights(newer)
        raise InputError(f"cannot read {entry.weights}: {error.strerror}; {advice}") from error
    if hashlib.sha256(content).hexdigest() != entry.card.checksum:
        raise InputError(f"{entry.weights} does not match the checksum on its card, so it is damaged; {advice}")
    return entry, content


def check_free(name: str, dataset: str, *, replace: bool, run: str | None = None) -> None:
    """Fails if the user's entry could not be saved. What the training run `run` saved earlier is not in the way."""
    path = card_path(name, dataset)
    if path.exists() and not replace and not (run and _read(path, "user").card.run == run):
        raise InputError(f"{name} is already registered for {dataset}: choose another name, or pass --replace")
    check_writable(_roots()["user"] / ".lock")


def work_lock(name: str, dataset: str, location: Location = "user") -> Path:
    """What a command holds while it trains this entry, so that a second one waits rather than trains it too."""
    return _roots()[location] / ".locks" / f"{check_name(name)}@{dataset_key(dataset)}"


def save_entry(card: Card, weights: bytes, *, location: Location = "user", replace: bool = False) -> Entry:
    card = card.model_copy(update={"checksum": hashlib.sha256(weights).hexdigest()})
    values = card.model_dump(mode="json", exclude_defaults=True)
    entry = Entry(card, location, card_path(card.name, card.dataset, location))
    assert entry.weights
    with writing(f"{card.name} to {entry.path.parent}"), locked(_roots()[location] / ".lock"):
        if location == "user":
            check_free(card.name, card.dataset, replace=replace, run=card.run)
        obsolete = set() if entry.weights.exists() else {entry.weights}
        try:
            with replacing(entry.weights) as scratch:
                scratch.write_bytes(weights)
            write_text(entry.path, to_yaml({"format": card.format} | values))
            obsolete = _files_beside(entry.path) - {entry.weights}
        finally:
            for file in obsolete:
                file.unlink(missing_ok=True)
    return entry


def removable(name: str) -> list[Path]:
    """The cards of this name under ROBENCH_HOME. They are not read, so that a damaged one can be removed."""
    return [path for location, path in _cards(name) if location != "zoo"] if is_name(name) else []


def remove_entry(path: Path) -> None:
    with locked(path.parent.parent / ".lock"):
        for file in (path, *_files_beside(path)):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # entries for other data sets are still in it
            path.parent.rmdir()


def _files_beside(card: Path) -> set[Path]:
    """Its weights, and whatever a killed writer left. Only for the holder of the lock."""
    return {*card.parent.glob(f"{card.stem}.*.*"), *card.parent.glob(".*.partial")}


def locked(path: Path) -> AbstractContextManager[object]:
    """Waits until no other command holds `path`. The lock ends with its process, however that ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(check_writable(path))
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        progress.say(f"Waiting for another robench command, which holds {path}.")
        return lock.acquire()

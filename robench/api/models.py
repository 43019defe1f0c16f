"""`robench models`. Listing, showing and removing need no torch, and so import none."""

from pathlib import Path
from typing import Literal, overload

from robench.data.published import HUB, PublishedEntry, published_entries
from robench.errors import InputError
from robench.files import PathLike
from robench.models.robustbench.entries import entries_named
from robench.registry import store
from robench.registry.card import Registered, dataset_key


@overload
def list_models(dataset: PathLike | None = None, *, published: Literal[False] = False) -> list[Registered]: ...
@overload
def list_models(dataset: PathLike | None = None, *, published: Literal[True]) -> list[PublishedEntry]: ...
def list_models(dataset: PathLike | None = None, *, published: bool = False) -> list[Registered] | list[PublishedEntry]:
    """The user's entries, and then the zoo's. With `published`, RobustBench's instead."""
    if published:
        return [entry for entry in published_entries() if dataset is None or entry.dataset in spellings(dataset)]
    return [describe(entry) for entry in store.all_entries() if _is_for(entry.path, dataset)]


def show_model(name: str, dataset: PathLike | None = None) -> list[Registered] | list[PublishedEntry]:
    """The entries of this name: one per data set, and for `robustbench:NAME` one per threat model too."""
    if name.startswith(f"{HUB}:"):
        return entries_named(f"{name}{'/' if '@' in name else '@'}{dataset}" if dataset else name)
    name, dataset = _unpinned(name, dataset)
    entries = store.entries_named(name)
    if found := [describe(entry) for entry in entries if _is_for(entry.path, dataset)]:
        return found
    raise store.no_entry(name, dataset, entries)


def remove_model(name: str, dataset: PathLike | None = None) -> None:
    """Deletes one of the user's entries, or the weights that a zoo entry was given on first use."""
    name, dataset = _unpinned(name, dataset)
    cards = [path for path in store.removable(name) if _is_for(path, dataset)]
    if not cards:
        owner = "RobustBench" if isinstance(show_model(name, dataset)[0], PublishedEntry) else "the zoo"
        raise InputError(f"{name} is part of {owner}, which cannot be removed")
    if len(cards) > 1:
        raise InputError(f"{name} has several entries: give --dataset {' or '.join(path.stem for path in cards)}")
    store.remove_entry(cards[0])


def describe(entry: store.Entry) -> Registered:
    status = "ready" if entry.weights else "trains on first use" if entry.usable else "no weights"
    weights = str(entry.weights) if entry.weights else None
    return Registered(**dict(entry.card), source=entry.location, status=status, weights=weights)


def _unpinned(name: str, dataset: PathLike | None) -> tuple[str, PathLike | None]:
    name, _, pinned = name.partition("@")
    return name, pinned or dataset


def _is_for(card: Path, dataset: PathLike | None) -> bool:
    """Goes by the card's file name, so that neither a damaged card nor a deleted data set is in the way."""
    return dataset is None or card.stem in map(dataset_key, spellings(dataset))


def spellings(dataset: PathLike) -> tuple[str, ...]:
    """What a data set that the user typed may be stored as."""
    return str(dataset), str(dataset).lower().replace("-", ""), str(Path(dataset).expanduser().resolve())

"""Whether a stored result is still about the weights that go by its model's name. Loads no model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from robench.errors import InputError
from robench.models.onnx_file import is_onnx, read_onnx
from robench.registry import Card, store
from robench.results.attack import RANDOM_MODEL, AttackResult, Provenance, TransferResult

_WHAT_MAKES_A_MODEL = (
    *("model", "arch", "weights", "weights_key", "mean", "std", "channel_order", "layout", "reject_class"),
    *("dataset", "image_size", "crop", "access"),
)


def weights_digest(origin: Mapping[str, Any], card: Card | None) -> str | None:
    """Changes with the weights file or the registry entry. None if there is neither, as when code loads its own."""
    file = Path(origin.get("weights") or origin.get("model") or "")
    if file.is_absolute() and file.is_file():
        if is_onnx(file):  # its weights may be in other files
            return hashlib.sha256(read_onnx(file)).hexdigest()
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    if card is None:
        return None
    unusual = card.model_dump(include={"channel_order", "layout"}, exclude_defaults=True).values()
    return hashlib.sha256(repr((card.checksum, card.mean, card.std, card.size, *unusual)).encode()).hexdigest()


def provenance_of(row: AttackResult) -> Provenance:
    if isinstance(row, TransferResult):
        return row.target_provenance
    return Provenance(name=row.model, origin=row.repeat, checksum=row.model_checksum, weights_digest=row.weights_digest)


def with_todays_checksums(rows: list[AttackResult]) -> list[AttackResult]:
    """Older results know a model only by how it is written. They join the later ones of the same model.

    Two models can be written alike, so the clean accuracies must agree too. `rows` are oldest first.
    """
    older, successors = defaultdict(list), defaultdict(list)
    for row in rows:
        if row.source_checksum:
            successors[row.source_checksum].append(row)
        else:
            older[row.model_checksum].append(row)
    renamed = {}
    for source, later in successors.items():
        clean = {row.data_fingerprint: row for row in older[source]}
        others = {row.model_checksum for row in later if _contradicts(row, clean.get(row.data_fingerprint))}
        renamed[source] = next((row.model_checksum for row in later if row.model_checksum not in others), source)

    def today(provenance: Provenance) -> Provenance:
        return provenance.model_copy(update={"checksum": renamed.get(provenance.checksum, provenance.checksum)})

    def updated(row: AttackResult) -> AttackResult:
        changes: dict[str, object] = {"model_checksum": renamed.get(row.model_checksum, row.model_checksum)}
        if isinstance(row, TransferResult):
            changes["target_provenance"] = today(row.target_provenance)
            changes["source_provenance"] = [*map(today, row.source_provenance)]
        return row.model_copy(update=changes)

    return [row if row.source_checksum else updated(row) for row in rows]


def _contradicts(row: AttackResult, older: AttackResult | None) -> bool:
    return older is not None and RANDOM_MODEL not in row.finding_codes and row.clean_bits != older.clean_bits


class History:
    """Of every use of a model, oldest first."""

    def __init__(self, uses: Iterable[Provenance]) -> None:
        self._digests: dict[str, str | None] = {}
        uses = list(uses)
        # Code, and weights that code loads by itself, are only seen to have changed when the model is run again.
        self._latest = {_identity(one): one.checksum for one in uses if self._has_its_weights(one)}
        by_preference = sorted(uses, key=lambda one: "name" in one.origin)
        self._names = {(_identity(one), one.checksum): one.name for one in by_preference}

    def key(self, model: Provenance) -> tuple[str, str]:
        """Its name and checksum. The name is the latest that its user gave it, or else its latest."""
        return self._names[_identity(model), model.checksum], model.checksum

    def is_current(self, model: Provenance) -> bool:
        in_memory = model.origin.get("model") is None and "weights" not in model.origin
        return in_memory or (self._has_its_weights(model) and self._latest.get(_identity(model)) == model.checksum)

    def _has_its_weights(self, model: Provenance) -> bool:
        if model.weights_digest is None:
            return True
        if (identity := _identity(model)) not in self._digests:
            self._digests[identity] = None
            with suppress(InputError, OSError):  # removed, or damaged
                self._digests[identity] = _digest_now(model)
        return self._digests[identity] == model.weights_digest


def _identity(model: Provenance) -> str:
    return repr([model.origin.get(key) for key in _WHAT_MAKES_A_MODEL])


def _digest_now(model: Provenance) -> str | None:
    spec = model.origin.get("model") or ""
    if "weights" in model.origin or Path(spec).is_absolute():
        return weights_digest(model.origin, None)
    name, _, dataset = spec.partition("@")
    cards = (entry.card for entry in store.entries_named(name) if entry.card.dataset == dataset)
    return weights_digest(model.origin, next(cards, None))

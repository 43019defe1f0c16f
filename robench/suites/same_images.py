"""Whether a baseline is of a model's images, which it may have seen resized or labelled otherwise, and if not, why."""

from dataclasses import replace

import numpy as np

from robench.data.images import ImageSet
from robench.data.sampling import subset_rows
from robench.loading.images import choose_images
from robench.loading.model_and_data import ModelAndData
from robench.results.attack import AttackResult

SETTINGS = ("part", "index", "image_size", "crop", "class_map", "labels")


def on_same_images(rows: list[AttackResult], loaded: ModelAndData) -> list[AttackResult]:
    """Those of the very same pixels, else of the same source images, else narrowed to the ones held out."""
    images = loaded.images
    same = [row for row in rows if row.data_fingerprint == images.fingerprint]
    same = same or [row for row in rows if row.source_fingerprint == images.source_fingerprint]
    if same or not _is_held_out(loaded):
        return same
    whole = choose_images(loaded.origin | {"part": "all"}, images.transform)[0]
    samples = {count: whole.subset(subset_rows(whole, count)) for count in {row.samples for row in rows}}
    fitting = [row for row in rows if _covers(row, samples[row.samples], images)]
    return [row.narrowed(np.searchsorted(samples[row.samples].store_rows, images.store_rows)) for row in fitting]


def _is_held_out(loaded: ModelAndData) -> bool:
    """The model was trained on most of this data set, which had no test part."""
    return bool(loaded.card and loaded.card.held_out and loaded.card.dataset == loaded.origin["dataset"])


def _covers(row: AttackResult, sample: ImageSet, images: ImageSet) -> bool:
    if row.source_fingerprint != sample.source_fingerprint or not np.isin(images.store_rows, sample.store_rows).all():
        return False
    among = sample.subset(np.searchsorted(sample.store_rows, images.store_rows))
    return replace(among, transform=images.transform).source_fingerprint == images.source_fingerprint


def difference(rows: list[AttackResult], loaded: ModelAndData) -> str:
    """What the baseline was measured with, to end a sentence."""
    images = loaded.images
    row = max(rows, key=lambda row: (row.dataset == images.name, row.samples == len(images)))
    if _is_held_out(loaded) and row.dataset == images.name and row.repeat.get("samples"):
        return (
            f"a sample of {images.name} that lacks images which {loaded.name} held out "
            "(to compare with the old model, measure it again without `samples`)"
        )
    if (row.dataset, row.samples) != (images.name, len(images)):
        held_out = f", which {loaded.name} was not trained on" if _is_held_out(loaded) else ""
        return f"other images ({row.samples:,} of {row.dataset}) than these {len(images):,} of {images.name}{held_out}"
    # Resizing cannot be the cause where source images were compared.
    for key in (key for key in SETTINGS if not (row.source_fingerprint and key in ("image_size", "crop"))):
        if (then := row.repeat.get(key)) != (now := loaded.origin.get(key)):
            return f"another {key} ({_setting(then)}) than this run's ({_setting(now)})"
    causes = "their pixels or labels have changed"
    if not row.source_fingerprint:
        causes += f", or the model resizes them ({images.preparation}) or numbers their classes otherwise"
    return f"other images of {images.name}: {causes}"


def _setting(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "the default" if value is None else str(value)

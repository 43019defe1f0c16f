"""Pairs a model with the images that it is to be tested on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Unpack

import torch
from torch import nn

from robench import progress
from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.model import Passes
from robench.attacks.queries.budget import Budget
from robench.data.classes import match_classes
from robench.data.images import ImageSet
from robench.data.sampling import subset_rows
from robench.data.selection import chosen_count, chosen_rows
from robench.data.transform import ImageTransform
from robench.errors import InputError, QueriesOnly, unknown_name
from robench.loading.accuracy_check import AccuracyCheck, Expected, takes_any_range
from robench.loading.black_box import checking_black_box, reserved_queries
from robench.loading.corrupted import checked_as
from robench.loading.images import choose_images, dataset_of, was_trained_on
from robench.loading.model_check import ModelCheck, checking_model
from robench.loading.models import Model, load_model
from robench.loading.official_sets import official_set
from robench.loading.options import LoadOptions, checked_options
from robench.loading.robustbench import entry_for, is_as_published, with_its_dataset
from robench.models.checksum import source_checksum
from robench.models.classifier import Access, Classifier, access_of
from robench.models.factories import factory_hint
from robench.registry import Card
from robench.results.attack import Checkpoints, OfficialSet
from robench.results.provenance import weights_digest
from robench.runtime.device import pick_device
from robench.runtime.seeding import seeded


@dataclass
class ModelAndData:
    name: str
    classifier: Classifier
    """It may hold the caller's own module, in any mode: run it through `working_copy`."""
    images: ImageSet
    """At the model's input size, and labelled with the model's class indices."""
    checksum: str
    """Of the weights, and of what the model and its preprocessing compute."""
    source_checksum: str
    origin: dict[str, object]
    """The arguments of `load_model_and_data` that load this again, as JSON. A model or data set in memory is None."""
    class_count: int
    """How many scores the model gives."""
    check_passes: Passes = field(default_factory=Passes)
    """How many images the checks passed through the model."""
    card: Card | None = None
    weights_digest: str | None = None
    expected_card: Expected | None = None
    """The card or the published entry, if its clean accuracy is what these images should give."""
    adaptive: nn.Module | None = None
    """The classifier with the user's own gradients and EOT samples, if any were given."""
    reject_class: int | None = None
    checkpoints: Checkpoints | None = None
    test_set: OfficialSet | None = None
    """Unless the images were picked by hand."""
    has_seen_images: bool = False
    """The user asked for images that robench trained the model on."""
    diagnostics: Diagnostics | None = None
    """Kept from the first time that it is prepared for an attack."""
    check_queries: int = 0
    """What the checks took of a query budget, or may yet take."""

    @property
    def access(self) -> Access:
        return access_of(self.classifier)

    @property
    def attacked(self) -> nn.Module:
        return self.classifier if self.adaptive is None else self.adaptive

    def class_index(self, given: int | str, option: str, more_choices: Sequence[str] = ()) -> int:
        """From an index or a name."""
        names, text = list(self.classifier.classes or self.images.classes or []), str(given).strip()
        if not text.isdecimal() and text not in names:
            raise unknown_name(option, text, [*more_choices, *(names or map(str, range(self.class_count)))])
        index = int(text) if text.isdecimal() else names.index(text)
        if index >= self.class_count:
            raise InputError(f"{option} {index} is beyond the model's {self.class_count} classes, which count from 0")
        return index


def load_model_and_data(
    model: Model,
    *,
    device: str | torch.device | None = None,
    budget: Budget | None = None,
    batch_size: int | None = None,
    **options: Unpack[LoadOptions],
) -> ModelAndData:
    """Loads both, and raises InputError unless they fit each other. The checks run on `device`.

    With a `budget`, the model is only ever queried, in batches of at most `batch_size`.
    """
    given, where = checked_options(options), pick_device(device)
    if entry := entry_for(model, given):
        model, given = entry.spec, with_its_dataset(entry, given)
    with seeded(0):
        loaded = load_model(model, given, lambda: choose_images(given, ImageTransform())[0], where)
        classifier, card = loaded.classifier, loaded.card
        if card and given.get("dataset", card.dataset) == card.dataset:
            given = {str(key): value for key, value in card.data_options.items()} | given
        whole, as_on_card = choose_images(given, loaded.transform, card)
        if given.get("samples", 0) > len(whole):
            progress.say(f"{whole.name} has only {len(whole):,} images.")
        rows = subset_rows(whole, given.get("samples", len(whole)))
        checks_accuracy = not (whole.adversarial or given.get("allow_low_accuracy"))
        any_range = checks_accuracy and not loaded.declared
        if not budget:
            any_range = any_range and takes_any_range(classifier, whole.subset(rows), where)
        test_set = official_set(whole, dataset := dataset_of(given, card))
        expected: Expected | None = None
        if checks_accuracy and as_on_card and card and card.clean_accuracy is not None:
            expected = card
        elif checks_accuracy and entry and is_as_published(entry, test_set, given):
            expected = entry
        checking: AbstractContextManager[ModelCheck] = checking_model(classifier, whole.subset(rows), where)
        if budget:
            count = min(len(rows), chosen_count(given["index"])) if "index" in given else len(rows)
            checking = checking_black_box(loaded, whole, where, given, budget, count, batch_size)
        with checking as check:
            try:
                sample, classes = check.fit(whole.subset(rows), whole.class_count)
            except QueriesOnly:
                raise
            except InputError as error:
                raise InputError(f"{error}{factory_hint(classifier.network, loaded.name)}") from error
            whole = replace(whole, transform=sample.transform)
            matched = match_classes(whole, classes, classifier.classes, given.get("class_map"))
            # The checks need ordinary images, not hand-picked ones.
            tested = chosen_rows(matched, given["index"])[: given.get("samples")] if "index" in given else rows
            images = matched.subset(tested)
            images.verify()
            has_seen_images = bool(card and was_trained_on(card, images, given))
            if checks_accuracy:
                with checked_as(whole) as checked:
                    accuracy = AccuracyCheck(check, checked, matched.labels, rows, classes)
                    accuracy.run(loaded.own_preprocessing, expected, doubt_normalisation=any_range)
            checksum = check.checksum(classifier.network, images)
    origin = {"model": loaded.spec} | given | {"dataset": dataset if isinstance(dataset, str) else None}
    return ModelAndData(
        name=loaded.name,
        classifier=classifier,
        images=images,
        checksum=checksum,
        source_checksum=source_checksum(classifier, f"({loaded.code!r}, {images.transform.stored_form})"),
        origin=origin,
        class_count=classes,
        check_passes=check.passes,
        card=card,
        test_set=None if "index" in given else test_set,
        has_seen_images=has_seen_images,
        weights_digest=weights_digest(origin, card),
        expected_card=None if "index" in given else expected,
        check_queries=check.passes.forward + reserved_queries(budget) if budget else 0,
        diagnostics=check.diagnostics,
    )

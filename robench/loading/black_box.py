"""The checks of a model under `--access`. Each of their images is a query, so they are few and all counted."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.attacks.findings import Finding
from robench.attacks.masking.diagnostics import Diagnostics, agree
from robench.attacks.model import Passes
from robench.attacks.queries.budget import Budget
from robench.data.classes import IMAGENET_CLASSES, known_classes, present_classes
from robench.data.images import ImageSet
from robench.errors import InputError, ModelError
from robench.loading.accuracy_check import STAGES
from robench.loading.model_check import BATCH, ModelCheck, channel_choices, require_fitting_preprocessing
from robench.loading.models import LoadedModel
from robench.models.black_box import BlackBox, Endpoint
from robench.models.checksum import source_checksum
from robench.models.classifier import Access, access_of
from robench.results.provenance import weights_digest
from robench.runtime.batching import Batcher
from robench.runtime.numerics import true_float32
from robench.runtime.references import reachable
from robench.runtime.working_copy import working_copy

PROBES, REPEATED = 7, 4
BATCH_VALUES = 2**22
SPARE_SHARE = 0.1
"""Of the budget, for the check of the model's accuracy."""


@dataclass(kw_only=True)
class BlackBoxCheck(ModelCheck):
    box: BlackBox
    identity: str
    """What is known of the model without asking it."""
    class_map: object
    diagnostics: Diagnostics = field(default_factory=lambda: Diagnostics({Finding.QUERIES_ONLY}))

    def fit(self, images: ImageSet, class_count: int) -> tuple[ImageSet, int]:
        """Asks about a few fixed patterns, and then about some of them again in another batch."""
        endpoint, model = self.box.endpoint, self.model
        endpoint.prefers_classes = model.access == Access.LABELS or (class_count > 2 and not self.class_map)
        images, answers = self._first_answers(images)
        probes = _probes(images.shape).to(self.device)
        are_whole = bool((answers == answers.round()).all())
        if answers.shape[1] == 1 and are_whole and model.access == Access.LABELS:
            endpoint.classes = self._least_classes(images, class_count, int(answers.max()))
            endpoint.most_classes = len(model.classes or ()) or endpoint.most_classes
        elif answers.shape[1] == 1:
            model.single_probability = bool(((answers >= 0) & (answers <= 1)).all())
            if not answers.is_floating_point() or (are_whole and not model.single_probability):
                raise InputError("the model returns classes and no scores: use --access labels")
        scores = model.scores_from(self.box.scores(answers).to(self.device))
        again = model(probes[:REPEATED].flip(0)).flip(0)
        if agree(again, scores[:REPEATED], 2e-3):
            self.identity += repr([[f"{score:.2e}" for score in row] for row in scores.tolist()])
            if endpoint.classes:
                endpoint.controls = [*zip(model.prepare(probes).split(1), scores.argmax(1).tolist(), strict=True)]
        else:
            self.diagnostics.findings.add(Finding.RANDOM)
        return images, scores.shape[1]

    def checksum(self, network: nn.Module, images: ImageSet) -> str:
        return source_checksum([self.identity, self.model.preprocessing, self.model.size, images.transform.method])

    def _first_answers(self, images: ImageSet) -> tuple[ImageSet, Tensor]:
        """Finds the channels and the type in which the model takes images."""
        endpoint, failures = self.box.endpoint, dict[str, InputError]()
        for choice in channel_choices(images):
            try:
                require_fitting_preprocessing(self.model, choice.shape[0])
            except InputError as error:
                failures.setdefault("", error)
                continue
            x = self.model.prepare(_probes(choice.shape).to(self.device))
            for name, form in endpoint.forms(self.device):
                endpoint.form = form
                try:
                    return choice, endpoint.ask(x)
                except ModelError as error:
                    failures.setdefault(name, error)
        if [*failures] == [""]:
            raise failures[""]
        causes = {error.args[0]: name for name, error in reversed(failures.items()) if name}
        fails = f"the model fails on the {'×'.join(map(str, images.shape))} images of {images.name}"
        if len(causes) == 1:
            raise InputError(f"{fails} ({next(iter(causes))})")
        found = "; ".join(f"given {name}, {cause}" for cause, name in reversed(causes.items()))
        raise InputError(f"{fails} ({found}): check --layout, --image-size and --batch-size")

    def _least_classes(self, images: ImageSet, in_data: int, highest: int) -> int:
        if self.model.classes:
            return len(self.model.classes)
        mapped = self.class_map.values() if isinstance(self.class_map, dict) else ()
        count = max(in_data, 2, *(int(index) + 1 for index in mapped if index.isdecimal()))
        present = present_classes(images)
        is_imagenet = highest >= count and len(known_classes(present, IMAGENET_CLASSES, None)) == len(present)
        return max(IMAGENET_CLASSES if is_imagenet else count, highest + 1)


@contextmanager
def checking_black_box(
    loaded: LoadedModel,
    images: ImageSet,
    device: torch.device,
    given: dict[str, Any],
    budget: Budget,
    samples: int,
    batch_size: int | None,
) -> Iterator[BlackBoxCheck]:
    """As `checking_model`. From here on, the classifier's network can only be queried."""
    classifier = loaded.classifier
    if budget.access > (offered := access_of(classifier)):
        raise InputError(f"--access {budget.access.name.lower()} needs more than the model's {offered.name.lower()}")
    # A model of the caller's stays where it is.
    network = classifier.network.to(device) if loaded.spec else classifier.network
    batch_size = batch_size or min(max(BATCH_VALUES // math.prod(images.shape), 1), BATCH)
    endpoint = Endpoint(network, batch_size, samples * budget.queries, classifier.classes or images.classes or ())
    identity = source_checksum([loaded.code, weights_digest({"model": loaded.spec}, None), *_code_and_weights(network)])
    classifier.network, classifier.access = BlackBox(endpoint), budget.access
    with working_copy(classifier, device) as twin, true_float32(device), torch.no_grad():
        check = BlackBoxCheck(
            twin,
            device,
            Passes(),
            Batcher(BATCH),
            # With the floor, all small budgets pay the same, so a refusal can name the least that will do.
            spare_passes=max(SPARE_SHARE * endpoint.limit, min(samples, STAGES[-1])),
            box=classifier.network,
            identity=identity,
            class_map=given.get("class_map"),
        )
        yield check
    classifier.single_probability = twin.single_probability
    check.passes.forward, endpoint.limit = endpoint.queries, sys.maxsize


def reserved_queries(budget: Budget) -> int:
    """What `Endpoint.controls` may take during the run."""
    return PROBES if budget.access == Access.LABELS else 0


def _code_and_weights(network: nn.Module) -> Iterator[object]:
    """Nothing that a call may change, such as a counter or a connection, or no run could resume."""
    for value in reachable(network):
        if isinstance(value, nn.Module):
            yield type(value).__name__
            yield [one for one in (*value.parameters(False), *value.buffers(False)) if one.is_floating_point()]
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            yield value
        elif isinstance(value, FunctionType):
            yield value.__code__


def _probes(shape: tuple[int, ...]) -> Tensor:
    """Patterns from fine to coarse, which depend on neither the data nor the seed."""
    generator = torch.Generator().manual_seed(0)
    sides = (max(shape[1] >> level, 1) for level in range(PROBES))
    patterns = (torch.rand(1, shape[0], side, side, generator=generator) for side in sides)
    return torch.cat([functional.interpolate(one, shape[1:]) for one in patterns])

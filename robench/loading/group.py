"""Several models on the very same pixels, loaded one at a time so that memory does not grow with their number."""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from robench import progress
from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.model import AttackModel, Passes
from robench.data.images import ImageSet
from robench.data.transform import LUMA, ImageTransform
from robench.errors import InputError
from robench.evaluation.chunk import Cost
from robench.evaluation.measurement import Inquiry, distinct
from robench.execution.runner import probing
from robench.loading.model_and_data import Model, ModelAndData, load_model_and_data
from robench.loading.models import load_model
from robench.loading.options import LoadOptions, checked_options
from robench.models.classifier import Classifier, resize
from robench.results.provenance import Provenance, weights_digest
from robench.runtime.seeding import seeded

KEPT_BYTES = 16 << 20
"""Models stay loaded while their weights together fit in this, since small ones take longer to load than to attack."""


@dataclass(frozen=True)
class Member:
    """What is remembered of a model while it is not loaded."""

    model: Model
    loaded: ModelAndData
    """Without its network."""

    @property
    def provenance(self) -> Provenance:
        return Provenance(**{field: getattr(self.loaded, field) for field in Provenance.model_fields})


class ModelGroup:
    """Checks every model, and that they all fit together, before any is attacked. `cleanup` releases those it keeps."""

    images: ImageSet

    def __init__(self, models: Sequence[Model], inquiry: Inquiry, cleanup: ExitStack) -> None:
        self.inquiry, self._cleanup = inquiry, cleanup
        self.members: list[Member] = []
        self._kept: dict[int, nn.Module] = {}
        self._probes: dict[int, AttackModel] = {}
        self._traits: dict[int, Diagnostics] = {}
        self._passes: list[Passes] = []
        self._charged = Cost(seconds=time.perf_counter())
        for model in models:
            self._admit(model, KEPT_BYTES if len(models) > 1 else math.inf)
        self.names = distinct([member.loaded.name for member in self.members])
        self.images = replace(self.images, transform=self._common_transform())
        inquiry.check(self.images)

    def loaded(self, index: int) -> ModelAndData:
        """The member, made to take the panel's images."""
        loaded = self.members[index].loaded
        network = self._kept[index] if index in self._kept else self._reloaded(self.members[index])
        classifier = _around(network, loaded.classifier)
        if loaded.images.shape != self.images.shape:
            classifier = Classifier(nn.Sequential(_Resize(loaded.images.shape), classifier), classes=classifier.classes)
        if loaded.images.transform != self.images.full_transform():
            loaded = replace(loaded, held_to=None)
        return replace(loaded, name=self.names[index], classifier=classifier, images=self.images)

    @contextmanager
    def probing(self, index: int) -> Iterator[tuple[ModelAndData, AttackModel]]:
        loaded = self.loaded(index)
        with ExitStack() as briefly:
            if not (probe := self._probes.get(index)):
                stack = self._cleanup if index in self._kept else briefly
                inquiry = self.inquiry
                probe = stack.enter_context(
                    probing(loaded, inquiry.device, inquiry.batch_size, self._traits.get(index))
                )
                self._traits[index] = probe.diagnostics
                self._passes.append(probe.passes)
                if index in self._kept:
                    self._probes[index] = probe
            yield loaded, probe

    def charge(self) -> Cost:
        """Everything spent, on any model, since the last call."""
        forward, backward = sum(one.forward for one in self._passes), sum(one.backward for one in self._passes)
        before, self._charged = self._charged, Cost(forward, backward, time.perf_counter())
        return self._charged - before

    def _reloaded(self, member: Member) -> nn.Module:
        """The network alone, since the checks and the images are done with."""
        # A model's traced copies refer to themselves, so those of earlier models would otherwise pile up.
        gc.collect()
        with progress.shown(False), seeded(0):
            loaded = load_model(
                member.model,
                checked_options(cast(LoadOptions, self.inquiry.source)),
                lambda: member.loaded.images,
                self.inquiry.device,
            )
        if weights_digest(member.loaded.origin, loaded.card) != member.loaded.weights_digest:
            raise InputError(f"the weights of {member.loaded.name} were replaced during this run")
        return loaded.classifier.network

    def _admit(self, model: Model, room: float) -> None:
        loaded = load_model_and_data(model, device=self.inquiry.device, **self.inquiry.source)
        self._passes.append(loaded.check_passes)
        if self.members:
            self._require_alike(loaded)
        else:
            self.images = loaded.images
        if sum(map(_weight, [*self._kept.values(), loaded.classifier.network])) <= room:
            self._kept[len(self.members)] = loaded.classifier.network
        loaded.classifier = _around(nn.Identity(), loaded.classifier)
        loaded.images = replace(self.images, transform=loaded.images.full_transform())
        self.members.append(Member(model, loaded))

    def _require_alike(self, loaded: ModelAndData) -> None:
        first, theirs = self.members[0].loaded, loaded.images
        both = f"{first.name} and {loaded.name}"
        if loaded.class_count != first.class_count:
            raise InputError(f"{both} have different classes ({first.class_count} and {loaded.class_count} of them)")
        if theirs.name != self.images.name:
            raise InputError(f"{both} are for different data ({self.images.name} and {theirs.name}): give --dataset")
        alike = replace(theirs, transform=self.images.transform, labels=self.images.labels)
        if len(theirs) != len(self.images) or alike.fingerprint != self.images.fingerprint:
            raise InputError(f"{both} hold out different images of {theirs.name}: give others with --dataset PATH")
        if not torch.equal(theirs.labels, self.images.labels):
            raise InputError(f"{both} have different classes, or the same ones in another order")

    def _common_transform(self) -> ImageTransform:
        """The smallest of the models' sizes that keeps all the detail in the data, or else the largest."""
        transforms = sorted((member.loaded.images.transform for member in self.members), key=_area)
        if len(set(transforms)) == 1:
            return transforms[0]
        store, chosen = self.images.store, transforms[-1]
        try:
            with progress.shown(False):
                chosen = next((one for one in transforms if _area(one) >= _area(ImageTransform(store.size))), chosen)
        except InputError:  # the images have no one size
            pass
        channels = {transform.channels for transform in transforms}
        return replace(chosen, channels=channels.pop() if len(channels) == 1 else store.channels)


def _around(network: nn.Module, classifier: Classifier) -> Classifier:
    twin = classifier.preprocessing_with()
    twin.network = network
    return twin


def _weight(network: nn.Module) -> float:
    """A frozen TorchScript model shows no weights, and may be of any size."""
    return sum(tensor.nbytes for tensor in network.parameters()) or math.inf


def _area(transform: ImageTransform) -> int:
    assert transform.size
    return transform.size[0] * transform.size[1]


class _Resize(nn.Module):
    """From the panel's pixels to one model's, differentiably."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.channels, self.size = shape[0], shape[1:]

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] > self.channels:
            x = (x * x.new_tensor(LUMA).view(-1, 1, 1)).sum(1, keepdim=True)
        if x.shape[2:] != self.size:
            x = resize(x, self.size)
        return x.expand(-1, self.channels, -1, -1).contiguous()

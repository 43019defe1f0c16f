"""Several models on the very same pixels, in memory one at a time so that memory does not grow with their number."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robench import progress
from robench.data.images import ImageSet
from robench.data.transform import LUMA, ImageTransform
from robench.errors import InputError
from robench.loading.model_and_data import ModelAndData
from robench.loading.models import load_model
from robench.loading.names import NamedModel, distinctly_named
from robench.loading.options import checked_options
from robench.models.classifier import Classifier, ExternalNetwork, Function, resize
from robench.results.provenance import weights_digest
from robench.runtime.seeding import seeded

KEPT_BYTES = 16 << 20
"""Models stay loaded while their weights together fit in this, since small ones take longer to load than to attack."""


class ModelGroup:
    """Checks every model, and that they all fit together, before any is attacked."""

    def __init__(self, models: Sequence[NamedModel], device: torch.device, options: Any) -> None:
        self._device, self._options = device, options
        self.members: list[ModelAndData] = []
        """Each takes the group's images, and can be run only inside `in_memory`."""
        self._unloaded: dict[int, tuple[Classifier, Callable[[], nn.Module]]] = {}
        """For the members that do not stay in memory: the emptied classifier, and what loads its network again."""
        self._room = KEPT_BYTES if len(models) > 1 else math.inf
        for model in models:
            self._add(model)
        images = replace(self.members[0].images, transform=self._common_transform())
        for member in distinctly_named(self.members):
            if member.images.shape != images.shape:
                resized = nn.Sequential(Function(partial(_resized, member.images.shape)), member.classifier)
                member.classifier = Classifier(resized, classes=member.classifier.classes)
            if member.images.transform != images.full_transform():
                member.expected_card = None
            member.images = images

    @contextmanager
    def in_memory(self, index: int) -> Iterator[ModelAndData]:
        if index not in self._unloaded:
            yield self.members[index]
            return
        classifier, reload = self._unloaded[index]
        classifier.network = reload()
        yield self.members[index]
        classifier.network = nn.Identity()

    def _add(self, model: NamedModel) -> None:
        member = model.load(self._device, self._options)
        member.images = replace(member.images, transform=member.images.full_transform())
        if self.members:
            _require_alike(self.members[0], member)
            member.images = replace(self.members[0].images, transform=member.images.transform)
        # A frozen TorchScript model shows no weights, and may be of any size.
        size = sum(tensor.nbytes for tensor in member.classifier.parameters()) or 2**40
        if isinstance(member.classifier.network, ExternalNetwork):
            size = 0  # it stays, since loading it again would forget whether its conversion passed the check
        if size <= self._room:
            self._room -= size
        else:
            member.classifier = member.classifier.preprocessing_with()
            member.classifier.network = nn.Identity()
            self._unloaded[len(self.members)] = member.classifier, partial(self._reloaded, member, model, member.images)
        self.members.append(member)

    def _reloaded(self, member: ModelAndData, model: NamedModel, images: ImageSet) -> nn.Module:
        # A model's traced copies refer to themselves, so those of earlier models would otherwise pile up.
        gc.collect()
        with progress.shown(False), seeded(0):
            again = load_model(model.model, checked_options(model.options(self._options)), lambda: images, self._device)
        if weights_digest(member.origin, again.card) != member.weights_digest:
            raise InputError(f"the weights of {member.name} were replaced during this run")
        return again.classifier.network

    def _common_transform(self) -> ImageTransform:
        """The smallest of the models' sizes that keeps all the detail in the data, or else the largest."""
        transforms = sorted((member.images.transform for member in self.members), key=_area)
        if len(set(transforms)) == 1:
            return transforms[0]
        store, chosen = self.members[0].images.store, transforms[-1]
        try:
            with progress.shown(False):
                chosen = next((one for one in transforms if _area(one) >= math.prod(store.size)), chosen)
        except InputError:  # the images have no one size
            pass
        channels = {transform.channels for transform in transforms}
        return replace(chosen, channels=channels.pop() if len(channels) == 1 else store.channels)


def _require_alike(first: ModelAndData, other: ModelAndData) -> None:
    both, ours, theirs = f"{first.name} and {other.name}", first.images, other.images
    if other.class_count != first.class_count:
        raise InputError(f"{both} have different classes ({first.class_count} and {other.class_count} of them)")
    if theirs.name != ours.name:
        raise InputError(f"{both} are for different data ({ours.name} and {theirs.name}): give --dataset")
    alike = replace(theirs, transform=ours.transform, labels=ours.labels)
    if len(theirs) != len(ours) or alike.fingerprint != ours.fingerprint:
        raise InputError(f"{both} hold out different images of {theirs.name}: give others with --dataset PATH")
    if not torch.equal(theirs.labels, ours.labels):
        raise InputError(f"{both} have different classes, or the same ones in another order")


def _area(transform: ImageTransform) -> int:
    return math.prod(transform.size or ())


def _resized(shape: tuple[int, int, int], x: Tensor) -> Tensor:
    """From the group's pixels to one model's, differentiably."""
    channels, size = shape[0], shape[1:]
    if x.shape[1] > channels:
        x = (x * x.new_tensor(LUMA).view(-1, 1, 1)).sum(1, keepdim=True)
    if x.shape[2:] != size:
        x = resize(x, size)
    return x.expand(-1, channels, -1, -1).contiguous()

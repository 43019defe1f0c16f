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
from robench.api.inquiry import Inquiry, distinct
from robench.api.model_loading import load_model
from robench.api.runner import probing
from robench.api.source import Source, settled
from robench.api.subjects import Model, Subject, load_subject
from robench.attacks.checks import Traits
from robench.attacks.chunk import Cost
from robench.attacks.probe import Passes, Probe
from robench.data.framing import LUMA, Framing
from robench.data.images import ImageSet
from robench.errors import InputError
from robench.models.classifier import Classifier, resize
from robench.results.provenance import Provenance, weights_digest
from robench.runtime.seeding import seeded

KEPT_BYTES = 16 << 20
"""Models stay loaded while their weights together fit in this, since small ones take longer to load than to attack."""


@dataclass(frozen=True)
class Member:
    """What is remembered of a model while it is not loaded."""

    model: Model
    subject: Subject
    """Without its network."""

    @property
    def provenance(self) -> Provenance:
        return Provenance(**{field: getattr(self.subject, field) for field in Provenance.model_fields})


class Panel:
    """Checks every model, and that they all fit together, before any is attacked. `cleanup` releases those it keeps."""

    images: ImageSet

    def __init__(self, models: Sequence[Model], inquiry: Inquiry, cleanup: ExitStack) -> None:
        self.inquiry, self._cleanup = inquiry, cleanup
        self.members: list[Member] = []
        self._kept: dict[int, nn.Module] = {}
        self._probes: dict[int, Probe] = {}
        self._traits: dict[int, Traits] = {}
        self._passes: list[Passes] = []
        self._charged = Cost(seconds=time.perf_counter())
        for model in models:
            self._admit(model, KEPT_BYTES if len(models) > 1 else math.inf)
        self.names = distinct([member.subject.name for member in self.members])
        self.images = replace(self.images, framing=self._common_framing())
        inquiry.check(self.images)

    def subject(self, index: int) -> Subject:
        """The member, made to take the panel's images."""
        subject = self.members[index].subject
        network = self._kept[index] if index in self._kept else self._reloaded(self.members[index])
        classifier = _around(network, subject.classifier)
        if subject.images.shape != self.images.shape:
            classifier = Classifier(
                nn.Sequential(_Reframe(subject.images.shape), classifier), classes=classifier.classes
            )
        if subject.images.framing != self.images.full_framing():
            subject = replace(subject, held_to=None)
        return replace(subject, name=self.names[index], classifier=classifier, images=self.images)

    @contextmanager
    def probing(self, index: int) -> Iterator[tuple[Subject, Probe]]:
        subject = self.subject(index)
        with ExitStack() as briefly:
            if not (probe := self._probes.get(index)):
                stack = self._cleanup if index in self._kept else briefly
                inquiry = self.inquiry
                probe = stack.enter_context(
                    probing(subject, inquiry.device, inquiry.batch_size, self._traits.get(index))
                )
                self._traits[index] = probe.traits
                self._passes.append(probe.passes)
                if index in self._kept:
                    self._probes[index] = probe
            yield subject, probe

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
                settled(cast(Source, self.inquiry.source)),
                lambda: member.subject.images,
                self.inquiry.device,
            )
        if weights_digest(member.subject.origin, loaded.card) != member.subject.weights_digest:
            raise InputError(f"the weights of {member.subject.name} were replaced during this run")
        return loaded.classifier.network

    def _admit(self, model: Model, room: float) -> None:
        subject = load_subject(model, device=self.inquiry.device, **self.inquiry.source)
        self._passes.append(subject.check_passes)
        if self.members:
            self._require_alike(subject)
        else:
            self.images = subject.images
        if sum(map(_weight, [*self._kept.values(), subject.classifier.network])) <= room:
            self._kept[len(self.members)] = subject.classifier.network
        subject.classifier = _around(nn.Identity(), subject.classifier)
        subject.images = replace(self.images, framing=subject.images.full_framing())
        self.members.append(Member(model, subject))

    def _require_alike(self, subject: Subject) -> None:
        first, theirs = self.members[0].subject, subject.images
        both = f"{first.name} and {subject.name}"
        if subject.class_count != first.class_count:
            raise InputError(f"{both} have different classes ({first.class_count} and {subject.class_count} of them)")
        if theirs.name != self.images.name:
            raise InputError(f"{both} are for different data ({self.images.name} and {theirs.name}): give --dataset")
        alike = replace(theirs, framing=self.images.framing, labels=self.images.labels)
        if len(theirs) != len(self.images) or alike.fingerprint != self.images.fingerprint:
            raise InputError(f"{both} hold out different images of {theirs.name}: give others with --dataset PATH")
        if not torch.equal(theirs.labels, self.images.labels):
            raise InputError(f"{both} have different classes, or the same ones in another order")

    def _common_framing(self) -> Framing:
        """The smallest of the models' sizes that keeps all the detail in the data, or else the largest."""
        framings = sorted((member.subject.images.framing for member in self.members), key=_area)
        if len(set(framings)) == 1:
            return framings[0]
        store, chosen = self.images.store, framings[-1]
        try:
            with progress.shown(False):
                chosen = next((one for one in framings if _area(one) >= _area(Framing(store.size))), chosen)
        except InputError:  # the images have no one size
            pass
        channels = {framing.channels for framing in framings}
        return replace(chosen, channels=channels.pop() if len(channels) == 1 else store.channels)


def _around(network: nn.Module, classifier: Classifier) -> Classifier:
    twin = classifier.preprocessing_with()
    twin.network = network
    return twin


def _weight(network: nn.Module) -> float:
    """A frozen TorchScript model shows no weights, and may be of any size."""
    return sum(tensor.nbytes for tensor in network.parameters()) or math.inf


def _area(framing: Framing) -> int:
    assert framing.size
    return framing.size[0] * framing.size[1]


class _Reframe(nn.Module):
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

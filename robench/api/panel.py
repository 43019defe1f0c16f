"""Several models on the very same pixels, loaded one at a time so that memory does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robench import progress
from robench.api.study import Study, distinct
from robench.api.subjects import Model, Subject, load_subject
from robench.data.framing import LUMA, Framing
from robench.data.images import ImageSet
from robench.errors import InputError
from robench.models.classifier import Classifier, resize
from robench.results.provenance import Provenance


@dataclass(frozen=True)
class Member:
    """What is remembered of a model while it is not loaded."""

    model: Model
    provenance: Provenance
    class_count: int
    check_passes: int
    framing: Framing
    """With its size and channels filled in."""


class Panel:
    """Checks every model, and that they all fit together, before any is attacked."""

    def __init__(self, models: Sequence[Model], study: Study) -> None:
        self.study = study
        self.members: list[Member] = []
        for model in models:
            self._admit(model)
        self.names = distinct([member.provenance.name for member in self.members])
        self.images = replace(self.images, framing=self._common_framing())
        study.check(self.images)

    def subject(self, index: int) -> Subject:
        """The member, made to take the panel's images."""
        member = self.members[index]
        with progress.shown(False):
            source = self.study.source | {"allow_low_accuracy": True}
            subject = load_subject(member.model, device=self.study.device, **source)
        if subject.weights_digest != member.provenance.weights_digest:
            raise InputError(f"the weights of {subject.name} were replaced during this run")
        if subject.images.shape != self.images.shape:
            reframed = nn.Sequential(_Reframe(subject.images.shape), subject.classifier)
            subject.classifier = Classifier(reframed, classes=subject.classifier.classes)
        return replace(subject, name=self.names[index], images=self.images, origin=member.provenance.origin)

    def _admit(self, model: Model) -> None:
        subject = load_subject(model, device=self.study.device, **self.study.source)
        images = subject.images
        if self.members:
            self._require_alike(subject)
        else:
            self.images: ImageSet = images
        provenance = Provenance(
            name=subject.name, origin=subject.origin, checksum=subject.checksum, weights_digest=subject.weights_digest
        )
        framing = replace(images.framing, size=images.shape[1:], channels=images.shape[0])
        self.members.append(Member(model, provenance, subject.class_count, subject.check_passes, framing))

    def _require_alike(self, subject: Subject) -> None:
        first, theirs = self.members[0], subject.images
        both = f"{first.provenance.name} and {subject.name}"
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
        framings = sorted((member.framing for member in self.members), key=_area)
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

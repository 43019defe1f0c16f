"""The clean accuracy that a card records."""

from math import prod

import torch

from robench import progress
from robench.data.images import ImageSet
from robench.models.classifier import Classifier
from robench.runtime.batching import Batcher
from robench.runtime.device import true_float32
from robench.runtime.working_copy import working_copy

VALUES_PER_BATCH = 2**20


def clean_accuracy(classifier: Classifier, images: ImageSet, device: torch.device) -> float:
    with (
        working_copy(classifier, device) as model,
        true_float32(device),
        torch.no_grad(),
        progress.task(f"Measuring on {images.name}", len(images)) as advance,
    ):

        def count_correct(part: slice) -> int:
            predicted = model(images.read(part).to(device)).argmax(1).cpu()
            advance(len(predicted))
            return int((predicted == images.labels[part]).sum())

        batcher = Batcher(max(8, VALUES_PER_BATCH // prod(images.shape)))
        return sum(batcher.run(len(images), count_correct)) / len(images)

"""Pairs a model with the images that it is to be tested on."""

from dataclasses import dataclass

from robench.data.images import ImageSet
from robench.models.classifier import Classifier


@dataclass
class Subject:
    name: str
    classifier: Classifier
    images: ImageSet
    checksum: str
    """Of the weights."""
    origin: dict[str, object]
    """The API arguments that load this model and these images again."""

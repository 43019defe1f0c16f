"""The SF paper's detector (a decision tree on block-DCT histograms), and benign changes that it should not flag."""

import io
import json
from typing import Annotated, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from robench.analysis.frequency import jpeg_coefficients
from robench.attacks.threats import Ball
from robench.data.transform import MAX_SIDE, ImageTransform
from robench.documents import Document, parse_document
from robench.files import PathLike, write_text
from robench.registry.card import Share

FORMAT = 1
BINS, LIMIT = 5, 3.0
SMALLEST_LEAF = 0.05
"""As a share of the images. Leaves of one image would overfit, and give every score as 0 or 1."""

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
JPEG_QUALITY = 75


def histograms(x: Tensor) -> np.ndarray:
    """For each image, the share of its coefficients in each of five equal bins over [−3, 3]."""
    values = jpeg_coefficients(x).flatten(1)
    below = torch.stack([(values < edge).sum(1) for edge in np.linspace(-LIMIT, LIMIT, BINS + 1).tolist()], 1)
    return (below.diff() / values.shape[1]).cpu().numpy()


class Node(Document):
    score: Share
    """The share of attacked images among those that reached this node in fitting."""
    bin: Annotated[int, Field(ge=0, lt=BINS)] = 0
    threshold: float = 0.0
    children: tuple[int, int] | None = None
    """Where an image goes if its bin holds at most `threshold`, and if it holds more. A leaf has none."""


class Detector(Document):
    format: int = FORMAT
    fitted_on: str
    size: tuple[Side, Side]
    channels: Annotated[PositiveInt, Field(le=64)]
    crop: Share
    interpolation: Literal["bilinear", "bicubic"]
    nodes: Annotated[list[Node], Field(min_length=1)]

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        if any(not at < child < len(self.nodes) for at, node in enumerate(self.nodes) for child in node.children or ()):
            raise ValueError("each node's children must be later nodes")
        return self

    @classmethod
    def fit(cls, clean: np.ndarray, attacked: np.ndarray, fitted_on: str, transform: ImageTransform) -> "Detector":
        from sklearn.tree import DecisionTreeClassifier

        fitted = DecisionTreeClassifier(min_samples_leaf=SMALLEST_LEAF, random_state=0)
        tree = fitted.fit(np.concatenate([clean, attacked]), [0] * len(clean) + [1] * len(attacked)).tree_
        columns = tree.value[:, 0, 1], tree.feature, tree.threshold, tree.children_left, tree.children_right
        nodes = [
            Node(score=score, bin=bin_, threshold=threshold, children=(left, right)) if left > 0 else Node(score=score)
            for score, bin_, threshold, left, right in zip(*(column.tolist() for column in columns), strict=True)
        ]
        return cls(fitted_on=fitted_on, nodes=nodes, **vars(transform.plain()))

    @classmethod
    def load(cls, path: PathLike) -> "Detector":
        parsed = parse_document(path)
        if parsed.values.get("format", FORMAT) != FORMAT:
            raise parsed.mistake(("format",), f"this release reads detectors of format {FORMAT} only: upgrade robench")
        return parsed.validate(cls)

    def save(self, path: PathLike) -> None:
        values = {"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)
        write_text(path, json.dumps(values, indent=1, ensure_ascii=False) + "\n")

    @property
    def transform(self) -> ImageTransform:
        return ImageTransform(self.size, self.channels, self.crop, self.interpolation)

    def scores(self, features: np.ndarray) -> np.ndarray:
        """One for each row of `histograms`. Above a half, the image is taken to be attacked."""
        places, features = np.zeros(len(features), np.int64), features.astype(np.float64)
        for at, node in enumerate(self.nodes):
            if node.children:
                here = places == at
                places[here] = np.where(features[here, node.bin] <= node.threshold, *node.children)
        return np.array([node.score for node in self.nodes])[places]


def flagged(scores: np.ndarray) -> np.ndarray:
    return scores > 0.5


def noisy(x: Tensor, threat: Ball) -> Tensor:
    """A full step in a random direction: as large as an attack, which uniform noise is not."""
    return threat.step(x, torch.randn_like(x), 1, x)


def recompressed(x: Tensor) -> Tensor:
    """As saved in a JPEG and read again. Channels other than RGB are compressed one by one."""
    planes = x if x.shape[1] == 3 else x.flatten(0, 1)[:, None]
    pixels = (planes * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
    again = np.stack([_through_jpeg(image) for image in pixels]).reshape(len(planes), *x.shape[2:], -1)
    return torch.from_numpy(again).permute(0, 3, 1, 2).reshape(x.shape).to(x) / 255


def _through_jpeg(pixels: np.ndarray) -> np.ndarray:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return np.asarray(Image.open(file))

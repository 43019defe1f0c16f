"""What is known about a registered model."""

import hashlib
import re
import shlex
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from robench.documents import Document
from robench.errors import InputError

FORMAT = 1
IN_MEMORY = "in-memory"
"""The data set of a model that was given its images as Python objects."""
LAST = "-last"
"""Ends the name of a training run's last checkpoint."""

Share = Annotated[float, Field(ge=0, le=1)]
Split = Literal["official", "80/10/10"]
ChannelOrder = Literal["rgb", "bgr"]
Layout = Literal["nchw", "nhwc"]
WeightsFormat = Literal["safetensors", "pt", "onnx"]
DataOption = Literal["labels", "part", "class_map"]

_NAME = re.compile(r"\w[\w.+=-]{0,79}(?<!\.)")


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and PurePath(name).suffix not in (".py", ".pt", ".pt2", ".pth", ".safetensors")


def check_name(name: str) -> str:
    if not is_name(name):
        raise InputError(
            f"{name!r} cannot name a model: use up to 80 letters, digits and - _ . + =, unlike a file name"
        )
    return name


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.=]+", "-", text.lower()).strip("-.")


def dataset_key(dataset: str) -> str:
    """A data set's name, or its absolute path, as a file name."""
    if re.fullmatch(r"[a-z0-9_-]+", dataset):
        return dataset
    stem = slug(PurePath(dataset).stem).replace(".", "-")[:40]
    return f"{stem}-{hashlib.sha256(ascii(dataset).encode()).hexdigest()[:10]}"


class Robustness(Document):
    """A robust accuracy measured on the stored weights."""

    attack: str
    norm: str
    eps: str
    samples: PositiveInt
    accuracy: Share


class Card(Document):
    format: int = FORMAT
    name: Annotated[str, AfterValidator(check_name)]
    description: str | None = None
    architecture: str
    """A built-in architecture, or anything else that `--model` takes."""
    base: str | None = None
    """The model that it was fine-tuned from. Its head may then have other classes than the architecture's own."""
    dataset: str
    """A name, or an absolute path."""
    split: Split = "official"
    held_out: str | None = None
    """The fingerprint of the test part, if robench split it off. It identifies the data set if that is moved."""
    data_options: dict[DataOption, str | dict[str, str]] = Field(default_factory=dict)
    """Options that go with this data set, and so need not be given again."""
    size: tuple[PositiveInt, PositiveInt]
    """Height and width of the images that the model is given, and so the size at which ε applies."""
    channels: PositiveInt
    crop: Share = 1
    """The fraction of the shorter side that resizing keeps. 0 stretches the whole image."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    hub_transform: bool = False
    """Whether the architecture's own library resizes the images, in place of `crop` and `interpolation`."""
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    channel_order: ChannelOrder = "rgb"
    layout: Layout = "nchw"
    classes: list[str] | PositiveInt
    """Their names, or else their number."""
    recipe: dict[str, Any] | None = None
    seed: int | None = None
    run: str | None = None
    """Identifies the training run: its data, architecture, starting weights, recipe and seed."""
    epoch: PositiveInt | None = None
    checksum: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """SHA-256 of the weights file. A card without one has no weights yet."""
    weights_format: WeightsFormat = "safetensors"
    """A TorchScript, `torch.export` or ONNX file is its own architecture, so it is kept whole."""
    clean_accuracy: Share | None = None
    samples: PositiveInt | None = None
    """How many held-out images `clean_accuracy` was measured on."""
    robustness: list[Robustness] = Field(default_factory=list)
    cost: str | None = None
    """What it takes to build the weights."""
    on_first_use: bool = False
    """Whether they are cheap enough to build without being asked."""

    @property
    def build_command(self) -> str:
        return shlex.join(["robench", "train", "--model", self.name, "--dataset", self.dataset])

    @property
    def class_count(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)


class Registered(Card):
    """A card, and the state of its entry."""

    source: str
    """user, built (a zoo entry trained on first use) or zoo."""
    status: str
    """ready, trains on first use, or no weights."""
    weights: str | None
    """The path of the weights file."""

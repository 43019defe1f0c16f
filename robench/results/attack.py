"""The record of one model under one attack and threat model, whether white-box or transferred."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr, field_validator, model_validator

from robench.errors import InputError
from robench.results.corruptions import CorruptionMean, pack_counts, unpack_counts
from robench.results.per_image import ClassResult, ImageColumns, ImageResult
from robench.results.record import MayBeNaN, Record

WORST_CASE = "worst-case"
MINIMAL = "minimal"
RANDOM_SEARCH = "random-search"
UNION = "+"
"""Joins the norms, and the keys, of a worst case over several norms."""
RANDOM_MODEL = "random"
"""The code of the finding that the model's output is random."""
TRAINING_IMAGES = "training_images"
_RANDOM_MODEL_IN_VERSION_1 = "The model's output is random, so gradients and accuracy were averaged over fresh draws."


def threat_key(norm: str, eps: float) -> str:
    """Such as `linf 8/255`. It has digits enough to keep 0.0313725 apart, and few enough that 16/510 is the same."""
    eps, levels = round(eps, 12), round(eps * 255, 4)
    is_fraction = round(levels / 255, 12) == eps != round(eps, 8)
    return f"{norm} {levels:.12g}/255" if is_fraction else f"{norm} {eps:.12g}"


def with_budget(key: str, access: str, queries: int) -> str:
    """Such as `linf 8/255, labels, 2000 queries`."""
    return f"{key}, {access}, {queries} queries"


def split_key(key: str) -> tuple[str, str]:
    """The key without its query budget, and that budget if it has one."""
    ball, _, budget = key.partition(", ")
    return ball, budget


def with_weights_name(network: str, weights: str | Path | None) -> str:
    """A network's name alone would stand for its published weights, or for any."""
    return f"{network} ({Path(weights).name})" if weights else network


class Checkpoints(Record):
    """Several weights of one network, over which tables give a mean and a standard deviation."""

    name: str
    weights: list[str]


class OfficialSet(Record):
    """The official test images of a data set on which results are published."""

    name: str
    size: int


class Provenance(Record):
    """Which weights a result was measured on, in a form that can be checked later without loading the model."""

    name: str
    origin: dict[str, Any]
    """The arguments that load the model and its images. A model or data set given in memory is None."""
    checksum: str
    weights_digest: str | None


class AttackResult(Record):
    model: str
    dataset: str
    norm: str
    eps: float
    attack: str
    samples: int
    clean_correct: int | None
    """None for corrupted images from files, which come without the clean ones."""
    robust_correct: int
    clean_accuracy: MayBeNaN
    robust_accuracy: float
    interval: tuple[float, float]
    """95%, of the robust accuracy."""
    clean_interval: tuple[MayBeNaN, MayBeNaN]
    verdict: Literal["ok", "suspect"]
    findings: list[str]
    weak: bool
    """Only attacks weaker than the default ran, or the attack was targeted, so the robust accuracy may be too high."""
    forward_passes: int
    backward_passes: int
    seconds: float
    pixel_distance: MayBeNaN
    """The most that any example changed any pixel."""
    median_distance: float | None = None
    """In `norm`, over the images that the attack broke. With `radii`, over all that were classified correctly."""
    radii: str | None = None
    """From `--minimal`: see `minimal_radii`."""
    rechecked: int | None = None
    """How many of the images that sieve had taken as robust were attacked again by independent methods."""
    parts: dict[str, float] | None = None
    """AutoAttack's robust accuracy after each of its parts, in the order in which they ran."""
    access: str | None = None
    queries: int | None = None
    """The budget for each image under `access`. `forward_passes` counts those that were spent."""
    success_curve: list[tuple[int, float]] | None = None
    """Numbers of queries, and the share of the correctly classified images that the attack broke within them."""
    target: str | None = None
    target_success_rate: float | None = None
    """Among images that the model got right and that are not of the target class."""
    clean_calibration_error: float | None = None
    robust_calibration_error: float | None = None
    per_class: list[ClassResult] | None = None
    seed: int
    repeat: dict[str, Any]
    """The arguments of `robench.attack` that repeat the run. A model or data set given in memory is None."""
    environment: dict[str, str]
    model_checksum: str
    source_checksum: str | None = None
    """Of how the model is written. Results that lack this field have it as their `model_checksum`."""
    weights_digest: str | None = None
    """Of the weights file or registry entry, by which the leaderboard sees that they were replaced."""
    data_fingerprint: str
    created: str
    clean_bits: str
    robust_bits: str
    """Which images were classified correctly, for paired tests: see `unpack_bits`."""
    threat: str
    """The threat model's key. Only results with the same one compare."""
    finding_codes: list[str]
    """The findings about this model, as codes that stay the same from release to release."""
    checkpoints: Checkpoints | None = None
    """Those that this model is one of."""
    clean_mean: float | None = None
    clean_std: float | None = None
    robust_mean: float | None = None
    robust_std: float | None = None
    """These four are over `checkpoints`. The standard deviation is the sample's."""
    source_fingerprint: str | None = None
    """Of the images before any resizing, however a model numbers their classes."""
    input: str | None = None
    """How the images were brought to the model's size."""
    test_set: OfficialSet | None = None
    """The one that the images were taken from."""
    sampled_from: int | None = None
    """If the run stopped early, how many images it had. The intervals are then of the accuracy on all of those."""
    corruptions: CorruptionMean | None = None
    """If set, the robust accuracy is the mean over these."""

    not_in_csv: ClassVar[set[str]] = {
        "clean_bits",
        "robust_bits",
        "radii",
        "checkpoints",
        "source_fingerprint",
        "input",
        "test_set",
    }
    in_csv_if_set: ClassVar[set[str]] = {
        "clean_mean",
        "clean_std",
        "robust_mean",
        "robust_std",
        "corruptions",
        "sampled_from",
        "access",
        "queries",
        "success_curve",
    }
    _images: ImageColumns | None = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        """A result that was stored and read back is the same result, although it has no `images`."""
        return type(other) is type(self) and vars(other) == vars(self)

    def with_images(self, images: ImageColumns) -> Self:
        twin = self.model_copy()
        twin._images = images
        return twin

    @property
    def images(self) -> ImageColumns:
        if self._images is None:
            raise InputError("only a fresh result of robench.attack or robench.run has its per-image results")
        return self._images

    @property
    def per_image(self) -> list[ImageResult]:
        """The table of `--per-image`."""
        return self.images.lines(slice(None), self.model, self.dataset, self.norm, self.eps)

    def image(self, row: int) -> ImageResult:
        return self.images.lines(slice(row, row + 1), self.model, self.dataset, self.norm, self.eps)[0]

    @property
    def minimal_radii(self) -> np.ndarray:
        """Each image's distance to its nearest example: 0 if it is misclassified, and infinite if none was found."""
        if self.radii is None:
            raise InputError("only a result of --minimal has each image's smallest perturbation")
        return np.frombuffer(base64.b64decode(self.radii), "<f4")

    def accuracy_at(self, eps: float) -> float:
        """The robust accuracy at any ε, for a result of `--minimal`."""
        return float((self.minimal_radii > eps).mean())

    def correct_counts(self, accuracy: str = "robust") -> np.ndarray:
        """How often each image was classified correctly: 0 or 1, or under how many of the corruptions."""
        if self.corruptions and accuracy == "robust":
            return unpack_counts(self.corruptions.counts)
        return unpack_bits(getattr(self, f"{accuracy}_bits"), self.samples).astype(int)

    def narrowed(self, places: np.ndarray) -> Self:
        """With the accuracies and the per-image results of only these images, to serve as a baseline."""
        changes: dict[str, Any] = {"samples": len(places)}
        for kind in ("clean", "robust"):
            bits = unpack_bits(getattr(self, f"{kind}_bits"), self.samples)[places]
            changes |= {f"{kind}_bits": pack_bits(bits), f"{kind}_accuracy": float(bits.mean())}
        if self.corruptions:
            counts = self.correct_counts()[places]
            changes["corruptions"] = self.corruptions.model_copy(update={"counts": pack_counts(counts)})
            changes["robust_accuracy"] = float(counts.mean()) / self.corruptions.size
        return self.model_copy(update=changes)

    @property
    def has_several_norms(self) -> bool:
        """`eps` is then that of the first."""
        return UNION in self.norm

    @property
    def images_key(self) -> str:
        """The same for results on the same images, however those were resized."""
        return self.source_fingerprint or self.data_fingerprint

    @property
    def surrogate(self) -> str | None:
        """The one that guided a query attack. A white-box attacker knows everything, and gains nothing by one."""
        if not self.access or "surrogate" not in self.repeat:
            return None
        return self.repeat["surrogate"] or "given in Python"

    @property
    def board_threat(self) -> str:
        """The leaderboard's key of the threat model: an attacker with a surrogate knows more than one without."""
        return f"{self.threat}, surrogate {self.surrogate}" if self.surrogate else self.threat

    @property
    def group(self) -> str:
        """The name of its row in a table, which checkpoints share."""
        return self.checkpoints.name if self.checkpoints else self.model

    @property
    def aliases(self) -> set[str]:
        """What users may call the model: with or without its weights."""
        weights = self.repeat.get("weights")
        names = {
            self.model,
            self.model.removesuffix(with_weights_name("", weights) if isinstance(weights, str) else ""),
        }
        return names | {self.group}

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, row: Any) -> Any:
        """It has neither key nor codes, and the only finding that is acted on later is that of a random model."""
        if not isinstance(row, dict) or "threat" in row or not isinstance(row.get("eps"), int | float):
            return row
        own = (_RANDOM_MODEL_IN_VERSION_1, f"{row.get('model')}: {_RANDOM_MODEL_IN_VERSION_1}")
        is_random = any(sentence in row.get("findings", ()) for sentence in own)
        return row | {
            "threat": threat_key(row["norm"], row["eps"]),
            "finding_codes": [RANDOM_MODEL] if is_random else [],
        }

    @model_validator(mode="after")
    def _counts_every_image(self) -> Self:
        if self.corruptions and len(self.correct_counts()) != self.samples:
            raise ValueError("it does not have a result for each image")
        return self

    @field_validator("clean_bits", "robust_bits")
    @classmethod
    def _decodes(cls, text: str) -> str:
        base64.b64decode(text, validate=True)
        return text


class TransferResult(AttackResult):
    """One cell of a transfer matrix, whose target is `model`. An image is robust if correct both before and after."""

    source: str
    white_box: bool
    """The target is the source, or a member of the source ensemble."""
    success_rate: float | None
    """The share broken among the images that the target got right."""
    success_rate_over_all: float
    """The share misclassified among all images, those that were wrong to begin with included."""
    beats_white_box: bool = False
    """This transfer broke more than the target's own gradients did, beyond chance: a sign of masking."""
    suspects: list[str]
    """Which of the target and the source make the verdict suspect."""
    source_finding_codes: list[str] = Field(default_factory=list)
    steps: int | None
    pixel_space: tuple[int, int, int]
    """Channels, height and width of the images in which ε applies, for every model alike."""
    target_provenance: Provenance
    source_provenance: list[Provenance]


def pack_bits(flags: np.ndarray) -> str:
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def pack_radii(radii: np.ndarray) -> str:
    return base64.b64encode(radii.astype("<f4").tobytes()).decode()


def unpack_bits(text: str, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=count).astype(bool)


def headline_rows[R: AttackResult](results: Sequence[R]) -> list[R]:
    """For each model and ε, the worst case over the attacks that ran."""
    combined = {(row.model, row.dataset, row.threat) for row in results if row.attack == WORST_CASE}
    return [row for row in results if row.attack == WORST_CASE or (row.model, row.dataset, row.threat) not in combined]


def with_checksum(name: str, checksum: str) -> str:
    return f"{name} [{checksum[:6]}]"


def told_apart[R: AttackResult](results: Sequence[R]) -> list[R]:
    """Separate runs may give different models one name. Those get their checksum, and share no mean."""
    checksums = defaultdict(set)
    for row in results:
        checksums[row.model, row.dataset, row.access].add(row.model_checksum)
    return [
        row.model_copy(update={"model": with_checksum(row.model, row.model_checksum), "checkpoints": None})
        if len(checksums[row.model, row.dataset, row.access]) > 1
        else row
        for row in results
    ]


def with_means[R: AttackResult](results: Sequence[R]) -> list[R]:
    """Each result of one of several checkpoints gets the mean and standard deviation over those on the same images."""

    def key(row: R) -> str:
        return repr((row.checkpoints, row.dataset, row.images_key, row.threat, row.attack))

    groups, means = defaultdict(list), {}
    for row in results:
        if row.checkpoints:
            groups[key(row)].append(row)
    none: dict[str, float | None] = dict.fromkeys(("clean_mean", "clean_std", "robust_mean", "robust_std"))
    for group, rows in groups.items():
        if len(rows) == 1:
            continue
        clean, robust = [row.clean_accuracy for row in rows], [row.robust_accuracy for row in rows]
        means[group] = none | {"robust_mean": fmean(robust), "robust_std": stdev(robust)}
        if rows[0].clean_correct is not None:
            means[group] |= {"clean_mean": fmean(clean), "clean_std": stdev(clean)}
    return [row.model_copy(update=means.get(key(row), none)) for row in results]

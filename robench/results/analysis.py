"""What `detect`, `spectrum` and `explain` report."""

from typing import ClassVar, Literal

from robench.results.record import Record


class AnalysisRecord(Record):
    """What the records of the three commands have in common."""

    model: str
    dataset: str
    norm: str
    eps: float
    attack: str
    steps: int | None
    samples: int
    pixel_distance: float
    """The most that any example changed any pixel."""
    verdict: Literal["ok", "suspect"]
    """Suspect if the attack may have been misled, so that its examples are too weak."""
    findings: list[str]
    seed: int
    model_checksum: str
    data_fingerprint: str
    threat: str
    finding_codes: list[str]


class UnseenAttack(Record):
    """An attack or ε that the detector was not fitted on."""

    attack: str
    eps: float
    tpr: float
    auroc: float


class Histogram(Record):
    edges: list[float]
    shares: dict[str, list[float]]
    """Of all values, in each bin: for clean, attacked and noisy images."""


class DetectionResult(AnalysisRecord):
    """Every rate is measured on `held_out` images, of which the detector has seen no version."""

    held_out: int
    accuracy: float
    tpr: float
    fpr: float
    auroc: float
    tpr_interval: tuple[float, float]
    fpr_interval: tuple[float, float]
    noise_fpr: float
    """False alarms on random noise as large as the attack."""
    jpeg_fpr: float
    rounded_tpr: float
    """This and the next after rounding to 8 bits."""
    rounded_fpr: float
    unseen: list[UnseenAttack]
    attacked_accuracy: float
    """The model's own, on all the attacked images."""
    coefficient_histogram: Histogram
    pixel_histogram: Histogram

    not_in_csv: ClassVar[set[str]] = {"coefficient_histogram", "pixel_histogram"}


class FileVerdict(Record):
    file: str
    attacked: bool
    verdict: str
    """attacked or clean."""
    score: float
    resized: bool
    """It was not of the size that the detector was fitted on. Resizing can hide a perturbation, or look like one."""
    detector: str
    """What it was fitted on."""


class FeatureSpectrum(AnalysisRecord):
    """Lists have one value for each direction in which the features vary, that of the largest eigenvalue first."""

    view: Literal["features"] = "features"
    layer: str
    dimensions: int
    eigenvalues: list[float]
    """Of the clean features' covariance, divided by the largest."""
    pc_id: int
    attacked_eigenvalues: list[float]
    attacked_pc_id: int
    alignment: list[float]
    attacked_alignment: list[float]
    """With the eigenvectors of the clean features."""
    variation: list[float]


class FrequencyResponse(AnalysisRecord):
    view: Literal["frequency"] = "frequency"
    cutoff: int
    """How many of the 64 frequencies, in zigzag order, count as low."""
    clean_accuracy: float
    clean_low_accuracy: float
    clean_high_accuracy: float
    attacked_accuracy: float
    attacked_low_accuracy: float
    attacked_high_accuracy: float
    energy: list[float]
    """The share of the perturbation's energy in each frequency."""


class LayerSimilarity(AnalysisRecord):
    view: Literal["layers"] = "layers"
    layers: list[str]
    similarity: list[float]
    """The mean cosine between an image's clean and attacked activations, in each layer."""


SpectrumResult = FeatureSpectrum | FrequencyResponse | LayerSimilarity


class Explanation(AnalysisRecord):
    """One model's Grad-CAM map of one image at one ε. The clean image has ε = 0."""

    source: str
    """The model that was attacked."""
    image: int
    """Its place among the images, from 0."""
    label: str
    prediction: str
    correct: bool
    confidence: float
    layer: str
    cam: list[list[float]]
    """Grad-CAM for the predicted class, from 0 to 1, at the layer's own resolution."""
    cam_similarity: float | None
    """The cosine between this map and the clean image's. None if either is empty."""
    picture: str
    """This and the next are PNG files in base64."""
    perturbation: str
    """Amplified until its largest change reaches black or white."""
    index: int | None = None
    file: str | None = None
    """These two are as `--per-image` has them."""

    not_in_csv: ClassVar[set[str]] = {"cam", "picture", "perturbation", "index", "file"}

"""What `spectrum` reports, in each of its views."""

from typing import Literal

from robench.results.analysis import AnalysisRecord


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

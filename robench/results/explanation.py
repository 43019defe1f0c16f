"""What `explain` reports."""

from typing import ClassVar

from robench.results.analysis import AnalysisRecord


class Explanation(AnalysisRecord):
    """One model's view of one image at one ε. The clean image has ε = 0."""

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

    not_in_csv: ClassVar[set[str]] = {"cam", "picture", "perturbation"}

"""One cell of a transfer matrix."""

from robench.results.attack import AttackResult
from robench.results.provenance import Provenance


class TransferResult(AttackResult):
    """`model` is the target. As in an attack's row, an image is robust only if it is correct both before and after."""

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
    steps: int | None
    pixel_space: tuple[int, int, int]
    """Channels, height and width of the images in which ε applies, for every model alike."""
    target_provenance: Provenance
    source_provenance: list[Provenance]

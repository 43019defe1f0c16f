"""A labelled set of images, wherever its pixels are kept."""

from abc import ABC, abstractmethod

from torch import Tensor


class ImageSet(ABC):
    name: str
    labels: Tensor
    """One int64 class index an image."""
    shape: tuple[int, int, int]
    """Channels, height and width of what `read` returns."""
    classes: list[str] | None

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, rows: Tensor) -> Tensor:
        """The images at `rows`: a fresh, contiguous float32 N×C×H×W tensor in [0, 1], on the CPU."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for two sets only if they hold the same pixels and labels in the same order."""

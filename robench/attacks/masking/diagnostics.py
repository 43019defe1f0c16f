"""What the checks find out about a model before any attack."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robench.attacks.criterion import spread
from robench.attacks.findings import Finding
from robench.attacks.masking import operators
from robench.attacks.masking.surrogates import Surrogate
from robench.runtime.batching import is_out_of_memory


@dataclass
class Diagnostics:
    findings: set[Finding] = field(default_factory=set)
    noise: float = 0.0
    """For a random model, the standard deviation of a margin from one call to the next."""
    batch_effect: float = 0.0
    """How far its logits move when an image is run alone, as a share of their spread."""
    backward_error: str | None = None
    path: operators.Path | None = None
    detaches: bool = False
    """With a `path` or this, what holds for a few images need not hold for others: see `examine_again`."""
    logits: Surrogate = field(default_factory=Surrogate)
    """The surrogate that puts the model's scores on the scale of logits."""
    surrogates: list[Surrogate] = field(default_factory=list)
    """The surrogates that give a gradient, each a different one, the most promising first."""


def agree(scores: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the two differ by at most `tolerance` of the usual spread, float32's own rounding aside."""
    allowed = tolerance * float(spread(expected).mean())
    return scores.shape == expected.shape and torch.allclose(scores, expected, 1e-6, allowed, equal_nan=True)


def or_none[T](work: Callable[[], T]) -> T | None:
    """A check may try what the model was not made for. Its failure is then an answer, not an error."""
    try:
        return work()
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        return None

"""What counts as breaking an image, and the losses that an attack lowers to get there: one value per image."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Criterion:
    """Any wrong class, or with `targets` that class alone. `images` below says which images the scores belong to."""

    labels: Tensor
    targets: Tensor | None = None
    reject: int | None = None
    """The class by which the model declines to answer. It defends an image as well as its label does."""

    def subset(self, images: Tensor) -> "Criterion":
        return replace(self, labels=self.labels[images], targets=None if self.targets is None else self.targets[images])

    def to(self, device: torch.device) -> "Criterion":
        targets = None if self.targets is None else self.targets.to(device)
        return replace(self, labels=self.labels.to(device), targets=targets)

    def is_defended(self, predicted: Tensor) -> Tensor:
        right = predicted == self.labels
        return right if self.reject is None else right | (predicted == self.reject)

    def is_reached(self, predicted: Tensor) -> Tensor:
        return ~self.is_defended(predicted) if self.targets is None else predicted == self.targets

    def gaps(self, scores: Tensor, images: Tensor) -> Tensor:
        """One column for each way to reach the goal: the lead that the attack must overcome."""
        if self.targets is not None:
            return -margin(scores, self.targets[images])[:, None]
        labels = self.labels[images]
        scores = self._folded(scores, labels)
        return score_of(scores, labels)[:, None] - others(scores, labels)

    def margin(self, scores: Tensor, images: Tensor) -> Tensor:
        """Negative once the goal is reached."""
        return self.gaps(scores, images).amin(1)

    def cross_entropy(self, scores: Tensor, images: Tensor, *, standardised: bool = False) -> Tensor:
        odds = standardised_log_odds if standardised else log_odds
        if self.targets is not None:
            return -odds(scores, self.targets[images])
        return odds(self._folded(scores, self.labels[images]), self.labels[images])

    def _folded(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The label scores as the higher of itself and the reject class, which is then masked out."""
        if self.reject is None:
            return scores
        higher = torch.maximum(score_of(scores, labels), scores[:, self.reject])
        return others(scores.scatter(1, labels[:, None], higher[:, None]), torch.full_like(labels, self.reject))


def score_of(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def others(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.scatter(1, classes[:, None], -torch.inf)


def margin(scores: Tensor, labels: Tensor) -> Tensor:
    """How far the label leads the best other class. Negative when it does not."""
    return score_of(scores, labels) - others(scores, labels).amax(1)


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.02).all())


def log_odds(scores: Tensor, labels: Tensor) -> Tensor:
    """Falls exactly where cross-entropy rises, so it takes the same steps, but its gradient never underflows."""
    return score_of(scores, labels) - others(scores, labels).logsumexp(1)


def spread(scores: Tensor) -> Tensor:
    """From the highest score to the third highest: a scale that classes masked with huge negatives do not spoil."""
    top = scores.topk(min(3, scores.shape[1])).values
    return (top[:, :1] - top).nan_to_num(0, 0, 0).amax(1)


def standardised_log_odds(scores: Tensor, labels: Tensor) -> Tensor:
    """`log_odds` with the scores' scale and offset taken out."""
    floor = scores.amax(1) - 100 * spread(scores)
    scores = scores.clamp_min(floor.detach()[:, None])
    std, mean = torch.std_mean(scores.detach(), dim=1, keepdim=True)
    return log_odds((scores - mean) / std.clamp_min(1e-20), labels)


def rounding_margin(logits: Tensor) -> Tensor:
    """An example must be wrong by more than this, or another batch size would undo it."""
    return 2e-5 * spread(logits)

"""What counts as breaking an image."""

from dataclasses import dataclass

from torch import Tensor

from robench.attacks.losses import log_odds, margin, others, score_of, standardised_log_odds


@dataclass(frozen=True)
class Goal:
    """Any wrong class, or with `targets` that class alone. `images` below says which images the scores belong to."""

    labels: Tensor
    targets: Tensor | None = None

    def subset(self, images: Tensor) -> "Goal":
        return Goal(self.labels[images], None if self.targets is None else self.targets[images])

    def gaps(self, scores: Tensor, images: Tensor) -> Tensor:
        """One column for each way to reach the goal: how far the scores are from it."""
        if self.targets is not None:
            return -margin(scores, self.targets[images])[:, None]
        labels = self.labels[images]
        return score_of(scores, labels)[:, None] - others(scores, labels)

    def margin(self, scores: Tensor, images: Tensor) -> Tensor:
        """Negative once the goal is reached."""
        return self.gaps(scores, images).amin(1)

    def cross_entropy(self, scores: Tensor, images: Tensor, *, standardised: bool = False) -> Tensor:
        odds = standardised_log_odds if standardised else log_odds
        return odds(scores, self.labels[images]) if self.targets is None else -odds(scores, self.targets[images])

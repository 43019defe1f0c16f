"""What an attack lowers. Each takes scores and class indices, and gives one value an image."""

import torch
from torch import Tensor


def score_of(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def others(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.scatter(1, classes[:, None], -torch.inf)


def margin(scores: Tensor, labels: Tensor) -> Tensor:
    """How far the label leads the best other class. Negative when it does not."""
    return score_of(scores, labels) - others(scores, labels).amax(1)


def log_odds(scores: Tensor, labels: Tensor) -> Tensor:
    """Falls exactly where cross-entropy rises, so it takes the same steps, but its gradient never underflows."""
    return score_of(scores, labels) - others(scores, labels).logsumexp(1)


def standardised_log_odds(scores: Tensor, labels: Tensor) -> Tensor:
    """`log_odds` with the scores' scale and offset taken out."""
    spread, centre = torch.std_mean(scores.detach(), dim=1, keepdim=True)
    return log_odds((scores - centre) / spread.clamp_min(1e-30), labels)

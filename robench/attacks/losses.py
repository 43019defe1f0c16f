"""What an attack lowers. Each takes scores and class indices, and gives one value per image."""

import torch
from torch import Tensor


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

"""Fits a new head to the features of a pretrained network, before the rest of it is trained.

The large, random gradients of an unfitted head would undo those features, and a short run could not fit it in time.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.models.head import penultimate_features

PROBE_IMAGES, ITERATIONS, PENALTY = 2048, 50, 0.1


def fit_head(
    model: nn.Module, head: Sequence[Tensor], batches: Iterable[tuple[Tensor, Tensor]], precision: torch.autocast
) -> None:
    """Logistic regression, with an L2 penalty on the change to the head, so that the rows of known classes last."""
    seen = []
    for x, y in batches:
        with precision:
            scores = model(x)
        seen.append((penultimate_features(scores).detach().float(), scores.detach(), y))
    features, scores, labels = map(torch.cat, zip(*seen, strict=True))
    layers = [tensor for tensor in head if tensor.ndim > 1 and tensor[0].numel() == features.shape[1]]
    if len(layers) != 1 or len(head) > 2:  # only a plain linear head is fitted this way
        return
    bias = next((tensor for tensor in head if tensor.ndim == 1), None)
    centre = features.mean(0) * (bias is not None)
    scale = (features - centre).square().mean().sqrt().clamp_min(1e-6)
    inputs = functional.pad((features - centre) / scale, (0, 1), value=float(bias is not None))
    change = torch.zeros(scores.shape[1], inputs.shape[1], device=inputs.device, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = PENALTY * features.shape[1] / len(labels) * change.square().sum() / 2
        total = functional.cross_entropy(scores + inputs @ change.T, labels) + penalty
        total.backward()
        return total.detach()

    optimizer.step(loss)
    with torch.no_grad():
        matrix = change[:, :-1] / scale
        layers[0] += matrix.view_as(layers[0])
        if bias is not None:
            bias += change[:, -1] - matrix @ centre

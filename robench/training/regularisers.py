"""What can be added to any training method: FSR, AWP and weight averaging."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from robench.attacks.threats import TINY


def top_eigenvalue_sum(features: Tensor, top: int) -> Tensor:
    """FSR's penalty: the sum of the `top` largest squared singular values of the centred batch."""
    centred = features.float() - features.float().mean(0)
    gram = centred @ centred.T if len(centred) <= centred.shape[1] else centred.T @ centred
    # The solver would raise on a diverged batch, which the loss reports by itself.
    return torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0))[-top:].sum()


@contextmanager
def perturbed_weights(model: nn.Module, gamma: float, loss: Callable[[], Tensor]) -> Iterator[None]:
    """AWP: moves each matrix up the gradient of `loss` by `gamma` of its norm, then puts it back exactly."""
    if not gamma:
        yield
        return
    weights = [weight for weight in model.parameters() if weight.ndim > 1 and weight.requires_grad]
    with _restoring(list(model.buffers())):  # the trial pass must not count in batch norm's statistics
        gradients = torch.autograd.grad(loss(), weights, materialize_grads=True)
    with _restoring(weights):
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.addcmul_(gradient, gamma * weight.norm() / gradient.norm().clamp_min(TINY))
        yield


@contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.detach().copy_(value)


def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """An exponential moving average whose decay starts low, so that a brief run is not mostly its first weights."""
    old, new = ([t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()] for net in (average, model))
    get_ema_multi_avg_fn(min(decay, step / (step + 9)))(old, new, step)

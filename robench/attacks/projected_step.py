"""One projected step, with each image in a ball of its own radius."""

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.threats import L0, TINY, Ball, Sparse, length, per_image

REACH = {"linf": 1.5, "l2": 1.5, "dct": 1.5, "l1": 4.0, "l0": 2.5}
"""A step of size 1: in radii, or in a sparse ball how far the steepest value moves, in typical changes of a value."""
FEW_PIXELS = 6
"""In an L0 ball of this radius the steps are twice as long: there they must swap every pixel to get anywhere."""
NEIGHBOUR_WEIGHT = 3


def projected_momentum(threat: Ball) -> float:
    """Less than usual in L0, where a projected step remembers the changed pixels by itself."""
    return 0.5 if isinstance(threat, L0) else threat.momentum


def projected_step(threat: Ball, x: Tensor, gradient: Tensor, size: float, x_clean: Tensor, radii: Tensor) -> Tensor:
    """A sparse ball's own step heads for a vertex, which falls behind this one when many pixels change."""
    size *= REACH[threat.norm]
    if not isinstance(threat, L0):  # a short step would not reach the edge of a ball that has grown
        x = x_clean.lerp(x, per_image((radii / threat.distance(x, x_clean).clamp_min(TINY)).clamp(1, 2)))
    if not isinstance(threat, Sparse):
        return threat.step_within(x, gradient, size, x_clean, radii)
    if isinstance(threat, L0):
        gradient = torch.where(per_image(radii > FEW_PIXELS), _towards_clusters(gradient, x, x_clean), gradient)
    gradient = gradient / per_image(length(gradient, torch.inf).clamp_min(TINY))
    if isinstance(threat, L0):
        stride = per_image(size * (1 + FEW_PIXELS / radii))
        return threat.project_within(x - stride * gradient, x_clean, radii.round())
    delta = x - x_clean
    typical = (length(delta) ** 2 / length(delta, 1)).nan_to_num_(1).minimum(radii)
    x = x.addcmul_(gradient, per_image(typical), value=-size)
    # Projecting all values would cost as much as the gradient, and only the largest changes can outlast it.
    count = int(2 * delta.flatten(1).count_nonzero(1).max() + 4 * radii.max()) + 64
    changes = (x - x_clean).abs_().mul_(x.clamp(0, 1) != x_clean).flatten(1)
    largest = changes.topk(min(count, changes.shape[1]), sorted=False).indices
    few, few_clean = (one.flatten(1).gather(1, largest)[:, None, None] for one in (x, x_clean))
    return x_clean.flatten(1).scatter(1, largest, threat.project_within(few, few_clean, radii).flatten(1)).view_as(x)


def _towards_clusters(gradient: Tensor, x: Tensor, x_clean: Tensor) -> Tensor:
    """Neighbouring pixels gain more together than the gradient says. The root lets flatter ones have their turn."""
    is_near = functional.avg_pool2d((x - x_clean).abs_().sum(1, keepdim=True), 3, 1, 1) > 0
    return gradient.abs().mul_(1 + NEIGHBOUR_WEIGHT * is_near).sqrt_().copysign_(gradient)

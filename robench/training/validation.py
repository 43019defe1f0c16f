"""Measuring a network between epochs, and noticing when its robustness collapses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robench.attacks.criterion import margin
from robench.attacks.descent import cosine_sizes, descend, make_grad_fn
from robench.data.images import ImageSet
from robench.models.classifier import Classifier
from robench.results.statistics import calibration_error
from robench.results.training import Epoch
from robench.runtime.batching import Batcher
from robench.runtime.seeding import seeded
from robench.training.methods import autocast
from robench.training.recipe import Recipe


def validate(model: Classifier, images: ImageSet, recipe: Recipe, device: torch.device) -> dict[str, float]:
    """Clean accuracy, calibration error, and accuracy under CW∞, which is closer to a full evaluation than PGD is."""
    threat = recipe.threat

    def measure(part: slice) -> Tensor:
        x, y = images.read(part).to(device), images.labels[part].to(device)
        confidence, predicted = model(x).float().softmax(1).max(1)
        correct = predicted == y
        robust = correct.clone()
        if correct.any():
            x, y = x[correct], y[correct]
            grad_fn = make_grad_fn(model, lambda scores, rows: margin(scores, y[rows]))
            x_adv = descend(grad_fn, threat, x, threat.sample(x), cosine_sizes(recipe.validation_steps, threat.reach))
            robust[correct] = model(x_adv).argmax(1) == y
        return torch.stack([confidence, correct, robust]).cpu()

    model.eval()
    with seeded(0), torch.inference_mode(False), torch.no_grad(), autocast(device, recipe):
        confidence, correct, robust = torch.cat(Batcher(recipe.batch_size).run(len(images), measure), 1).double()
    return {
        "clean_accuracy": correct.mean().item(),
        "robust_accuracy": robust.mean().item(),
        "calibration_error": calibration_error(confidence.numpy(), correct.numpy()),
    }


def overfitting_began(history: Sequence[Epoch], recipe: Recipe) -> int | None:
    """The first epoch in which the network resists its training attack, but no longer a stronger one."""
    if recipe.method == "standard":
        return None
    peak = 0.0
    for epoch in history:
        apparent = min(epoch.train_accuracy, epoch.clean_accuracy)
        collapsed = epoch.robust_accuracy < max(peak / 2, apparent / 5)
        if collapsed and apparent - epoch.robust_accuracy > 0.35 and epoch.epoch / recipe.epochs > recipe.eps_warmup:
            return epoch.epoch
        peak = max(peak, epoch.robust_accuracy)
    return None

"""Decides whether an ONNX network is attacked through its conversion, or by score queries."""

import warnings

import torch
from torch import Tensor

from robench import progress
from robench.attacks.conversion import conversion_agrees, convert, convertible
from robench.attacks.masking.gradient_checks import backward_error, gradient_or_none
from robench.attacks.model import Counted, Passes
from robench.attacks.threats import Linf
from robench.data.images import ImageSet
from robench.data.sampling import spread_order
from robench.errors import InputError, first_line
from robench.models.classifier import Access, Classifier
from robench.runtime.batching import is_out_of_memory
from robench.runtime.working_copy import working_copy

IMAGES = 3
STEP = Linf(8 / 255)


def check_conversion(classifier: Classifier, images: ImageSet, device: torch.device, passes: Passes) -> None:
    """If the conversion fails or disagrees, the network offers only its scores from now on."""
    if not (networks := convertible(classifier)):
        return
    x = images.read(spread_order(images.labels)[:IMAGES]).to(device)
    try:
        with working_copy(classifier, device) as model, warnings.catch_warnings(action="ignore"):
            convert(model, device)
            if not (fault := _fault(Counted(model, passes), x)):
                return
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fault = f"fails ({error.args[0] if isinstance(error, InputError) else first_line(error)})"
    progress.say(f"The ONNX model's conversion to PyTorch {fault}. Attacks fall back to score queries.")
    for network in networks:
        network.access = Access.SCORES


def _fault(model: Counted, x: Tensor) -> str | None:
    """Compares clean and adversarial images, and blends, on which even a saturated softmax shows a difference."""
    gradient = gradient_or_none(model, x, model(x).argmax(1))
    if gradient is None and (error := backward_error(model, x)):
        return f"fails in its backward pass ({error})"
    adversarial = x if gradient is None else STEP.step(x, gradient.nan_to_num(0, 0, 0), 1, x)
    others = torch.cat([adversarial, x.lerp(x.roll(1, 0), 0.5)])
    # Batches of several sizes, since a conversion may take only some.
    agrees = all(conversion_agrees(model, batch) for batch in (x, others[:1], others[1:]))
    return None if agrees else "gives other scores than onnxruntime"

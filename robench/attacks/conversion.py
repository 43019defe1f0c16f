"""Attacking an ONNX network through its conversion to PyTorch, and checking the one against the other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robench.attacks.criterion import are_probabilities, spread
from robench.attacks.findings import Finding
from robench.attacks.masking.trace import ScoreFn
from robench.models.classifier import Access
from robench.models.onnx_network import OnnxNetwork

SMALLEST_PROBABILITY = 1e-4
"""Runtimes approximate sigmoid and softmax, so the logarithm of a smaller one is mostly their error."""


def convertible(model: nn.Module) -> list[OnnxNetwork]:
    return [one for one in model.modules() if isinstance(one, OnnxNetwork) and one.access == Access.GRADIENTS]


def convert(model: nn.Module, device: torch.device) -> None:
    """From now on `model`, a working copy, runs the conversions of its ONNX networks."""
    for network in convertible(model):
        network.conversion = network.graph.converted().to(device)


def conversion_findings(model: nn.Module) -> set[Finding]:
    conversions = [one.conversion for one in model.modules() if isinstance(one, OnnxNetwork)]
    if None in conversions:
        return {Finding.NOT_CONVERTED}
    # Such a conversion is compared loosely, so it must not be left to show its own rounding.
    return {Finding.QUANTISED for conversion in conversions if conversion and conversion.is_quantised}


@contextmanager
def originals(model: nn.Module) -> Iterator[None]:
    """Within it, `model` runs its ONNX networks themselves."""
    with ExitStack() as stack:
        for network in convertible(model):
            stack.callback(setattr, network, "runs_original", network.runs_original)
            network.runs_original = True
        yield


def original_of(model: nn.Module) -> ScoreFn:
    def run(x: Tensor) -> Tensor:
        with originals(model):
            return model(x)

    return run if convertible(model) else model


@torch.no_grad()
def conversion_agrees(model: nn.Module, x: Tensor) -> bool:
    """Whether each conversion in `model` gives its original's outputs, on every image of this batch."""
    answers: list[bool] = []

    def compare(network: OnnxNetwork, inputs: Any, outputs: dict[str, Tensor]) -> None:
        assert network.conversion
        with originals(network):
            expected = network.forward(*inputs)
        answers.extend(_agree(outputs[name], expected[name], network.conversion.tolerance) for name in expected)

    with ExitStack() as hooks:
        for network in convertible(model):
            hooks.enter_context(network.register_forward_hook(compare))
        model(x)
    return all(answers)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.numel() != expected.numel():
        return False
    found, expected = (one.reshape(len(torch.atleast_1d(expected)), -1) for one in (found, expected))
    if are_probabilities(expected):
        found, expected = ((one + SMALLEST_PROBABILITY).log() for one in (found, expected))
    # The few highest scores may all but tie, as they do on the boundary where attacks stop.
    scale = spread(expected).maximum((expected.amax(1) - expected.median(1).values).nan_to_num(0, 0, 0)).mean()
    if expected.shape[1] <= 2:
        scale = scale.maximum(expected.nan_to_num(0, 0, 0).abs().max()).clamp_min(1)
    return torch.allclose(found, expected, 1e-5, tolerance * float(scale), equal_nan=True)

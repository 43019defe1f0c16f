"""Faster forms of two kinds of frozen convolution at which a CPU's kernels are slow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_EXTENT = 224
"""The image's side times the kernel's. Below it, rearranging the pixels costs what it saves."""
MAX_CELLS = 4
"""The size of a feature map up to which most of a kernel would meet only padding."""


def rewrite_convolutions(model: nn.Module) -> None:
    """In place. Scores and gradients stay as they are, but for rounding."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _has_slow_gradient(layer):
            layer.__class__ = FirstLayer
        elif type(layer) is nn.Conv2d and layer.groups == 1 and layer.in_channels > 4 and max(layer.kernel_size) > 1:
            layer.__class__ = InnerLayer


class InnerLayer(nn.Conv2d):
    """On a tiny map, as deep in an ImageNet network that is given 32 pixels, it is one matrix product."""

    _dense: tuple[object, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[2] * x.shape[3] > MAX_CELLS:
            return super().forward(x)
        responses = self._responses(*x.shape[2:])
        cells = (x.permute(0, 2, 3, 1).flatten(1) @ responses.flatten(1)).unflatten(1, responses.shape[1:])
        return (cells if self.bias is None else cells.add_(self.bias)).permute(0, 3, 1, 2)

    def _responses(self, height: int, width: int) -> Tensor:
        """The output for each value of the input alone, channels last."""
        key = height, width, self.weight.dtype
        if not self._dense or self._dense[0] != key:
            cells, taps = (torch.eye(size[0] * size[1]).view(-1, 1, *size) for size in (key[:2], self.kernel_size))
            meets = self._conv_forward(cells, taps, None).to(self.weight)
            outputs = torch.einsum("ithw,oct->ichwo", meets, self.weight.detach().flatten(2))
            self._dense = key, outputs.flatten(0, 1).contiguous()
        return self._dense[1]


def _has_slow_gradient(layer: nn.Conv2d) -> bool:
    square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
    plain = square and layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return plain and layer.in_channels <= 4 and layer.stride[0] > 1 and layer.kernel_size[0] > 3


class FirstLayer(nn.Conv2d):
    """With a stride and few channels, the input gradient can cost five times the forward pass.

    So each block of stride×stride pixels is taken as channels, which leaves a convolution of stride 1 to transpose.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad or min(x.shape[2:]) * self.kernel_size[0] < MIN_EXTENT:
            return super().forward(x)
        return _BlockwiseGradient.apply(x, self)


class _BlockwiseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer, context.size = layer, x.shape[2:]
        return nn.Conv2d.forward(layer, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, (height, width) = context.layer, context.size
        stride, margin = layer.stride[0], layer.padding[0]
        spare = -layer.kernel_size[0] % stride
        kernels = functional.pixel_unshuffle(functional.pad(layer.weight, (0, spare, 0, spare)), stride)
        blocks = functional.conv_transpose2d(gradient, kernels.to(gradient.dtype))
        padded = functional.pixel_shuffle(blocks.contiguous(), stride)
        # A negative pad crops. A positive one is for last rows and columns that no window reached.
        ends = (-margin, width + margin - padded.shape[3], -margin, height + margin - padded.shape[2])
        return functional.pad(padded, ends), None

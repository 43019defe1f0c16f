"""A convolution of a one-pixel map uses only its kernel's centre. A CPU is very slow at that weight gradient."""

from torch import Tensor, nn
from torch.nn import functional


class CentreTap(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (1, 1):
            return super().forward(x)
        return functional.linear(x.flatten(1), self.weight[:, :, 1, 1], self.bias)[:, :, None, None]


def use_centre_taps(network: nn.Module) -> None:
    """In place. The weights and their names stay as they are."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or (layer.groups, layer.padding_mode) != (1, "zeros"):
            continue
        if (layer.kernel_size, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1)):
            layer.__class__ = CentreTap

"""Models that work on the CPU, and that a GPU would refuse. Each must give the CPU's results and checksum."""

import pytest
import torch
from helpers import attack, linear_truth, robust, same_as_on_the_cpu
from linear import Linear, mid_grey
from torch import nn
from torch.backends import cudnn
from torchscript import script

from robench import InputError
from robench.runtime.seeding import seeded

OFFSET = torch.zeros(3, 1, 1)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        with seeded(0):
            self.layers, self.head = kind(96, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 2, bias=False)

    def forward(self, x):
        return 10 * self.head(self.layers(4 * x.reshape(-1, 2, 96) - 2)[0][:, -1])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("build", [lambda: Recurrent(nn.LSTM), lambda: script(Recurrent(nn.GRU))])
def test_a_recurrent_model_is_attacked_without_dropout_and_left_as_it_was(build):
    model = build()
    same_as_on_the_cpu(model, 0.01)
    assert model.training and model.layers.training and cudnn.enabled
    assert all(weight.is_cpu and weight.requires_grad for weight in model.parameters())


class HoldsCpuTensors(Linear):
    """As an attribute, in a closure, as a global, and made afresh in every call."""

    def __init__(self):
        super().__init__()
        scale = torch.ones(3, 1, 1)
        self.mean, self.scaled = torch.zeros(3, 1, 1), lambda x: x * scale

    def forward(self, x):
        return super().forward(self.scaled(x - self.mean) + OFFSET) + torch.zeros(len(x), 2)


def test_cpu_tensors_are_moved_and_the_callers_stay():
    model = HoldsCpuTensors()
    same_as_on_the_cpu(model, 0.03)
    assert model.mean.is_cpu and OFFSET.is_cpu


def test_a_function_may_use_a_network_on_the_cpu():
    network = Linear()
    row = attack(lambda x: network(x - OFFSET), mid_grey(16), 0.03)
    assert robust(row) == linear_truth(mid_grey(16), 0.03)
    assert network.weight.is_cpu


def test_a_cpu_tensor_that_is_written_to_is_named_as_the_cause():
    class Accumulates(Linear):
        def forward(self, x):
            total = torch.zeros(len(x), 2)
            total += super().forward(x)
            return total

    with pytest.raises(InputError, match=r"tensor on the CPU.*register_buffer.*device=x.device") as raised:
        attack(Accumulates(), mid_grey(4), 0.03)
    assert "--dataset" not in str(raised.value)

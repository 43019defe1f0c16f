"""Query attacks keep their images on the device, and pad no batch."""

import pytest
import torch
from victims import linear, lowest_linear_margins, standing

import robench


@pytest.mark.parametrize(("access", "norm", "eps"), [("scores", "l2", 0.13), ("labels", "linf", 0.04)])
def test_a_numpy_model_and_a_surrogate(device, access, norm, eps):
    model, data = linear(2, (1, 4, 4), count=20, pixels=(0.25, 0.75))
    weight, bias = (one.detach().numpy() for one in model.parameters())
    batches = []

    def predict(x):
        batches.append(len(x))
        return x.numpy().reshape(len(x), -1) @ weight.T + bias

    options = {"access": access, "queries": 40, "norm": norm, "surrogate": model, "allow_low_accuracy": True}
    (row,) = robench.attack(predict, dataset=data, eps=eps, device=device, store=False, **options)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, eps, norm) > 0)
    assert sum(batches) == row.forward_passes <= 20 * 40

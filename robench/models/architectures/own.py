"""An architecture of the user's own: `file.py:function`, which is given a Task and returns layers in a row."""

import torch
from torch import nn

from robench.errors import InputError, blaming
from robench.models.architectures.network import Network, Task
from robench.models.factories import build_from_factory


def own_network(spec: str, task: Task) -> Network:
    """Its weights keep their names, so they also load into what the function itself returns."""
    network = build_from_factory(spec, task)[0]
    if not isinstance(network, Network):
        network = _as_network(spec, network)
    x = torch.zeros(2, task.channels, *task.size)
    with blaming(f"{spec} cannot take images of {'×'.join(map(str, x.shape[1:]))}"), torch.no_grad():
        shape = tuple(network.eval()(x).shape)
    if shape != (len(x), task.classes):
        raise InputError(f"{spec} gives 2 images scores of shape {shape}, but there are {task.classes} classes")
    return network.train()


def _as_network(spec: str, layers: nn.Module) -> Network:
    if type(layers).forward is not nn.Sequential.forward or not isinstance(layers[-1], nn.Linear):  # type: ignore[index]
        raise InputError(f"{spec} must return an nn.Sequential that ends in an nn.Linear: Sequential(body, head)")
    named = {name: layer for name, layer in layers._modules.items() if layer is not None}
    return Network({name: name for name in [*named][:-1] if [*named[name].parameters()]}, **named)

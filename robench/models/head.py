"""The head of any network: the last linear layers or convolutions before its scores.

It is read off the autograd graph, which a module, TorchScript and an exported graph all have, and which passes by
any auxiliary output.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_LAYERS = {
    "AddmmBackward0": (1, "_saved_mat1"),
    "MmBackward0": (0, "_saved_self"),
    "LinearBackward0": (0, "_saved_self"),
    "ConvolutionBackward0": (0, "_saved_input"),
}
"""For each, which argument is its input, and where autograd keeps that."""
NOISE = 0.01


def graph_nodes(scores: Tensor, *, head_only: bool = False) -> Iterator[Any]:
    """The operations that made `scores`, the latest first."""
    nodes: list[Any] = [scores.grad_fn] if scores.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        yield node
        body = _LAYERS[node.name()][0] if head_only and node.name() in _LAYERS else None
        for place, (earlier, _) in enumerate(node.next_functions):
            if earlier and place != body and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def weights_behind(scores: Tensor, *, head_only: bool = False) -> set[int]:
    """The addresses of the tensors that a backward pass from `scores` would give a gradient."""
    return {node.variable.data_ptr() for node in graph_nodes(scores, head_only=head_only) if hasattr(node, "variable")}


def penultimate_features(scores: Tensor) -> Tensor:
    """The N×D input of the head, averaged over any positions. It can be differentiated, as `scores` can."""
    layer = next(node for node in graph_nodes(scores, head_only=True) if node.name() in _LAYERS)
    features = getattr(layer, _LAYERS[layer.name()][1])
    features = features.flatten(2).mean(2) if features.ndim > 2 else features
    if len(features) % len(scores):  # the batch was padded
        return features[: len(scores)]
    return features.unflatten(0, (len(scores), -1)).mean(1)


def head_keys(network: nn.Module, scores: Tensor, rows: int) -> list[str]:
    """The keys of the head's tensors, which have `rows` rows each. Empty if the network has no such head."""
    used, state = weights_behind(scores, head_only=True), network.state_dict()
    owners = {key.rpartition(".")[0] for key, weight in network.named_parameters() if weight.data_ptr() in used}
    keys = [key for key, value in state.items() if key.rpartition(".")[0] in owners and value.shape[:1] == (rows,)]
    has_layer = any(node.name() in _LAYERS for node in graph_nodes(scores, head_only=True))
    return keys if has_layer and any(state[key].ndim > 1 for key in keys) else []


def replace_head(network: nn.Module, keys: Sequence[str], rows: Sequence[int | None]) -> None:
    """Gives each class the old row that `rows` names. A new class starts near their mean, so on their scale."""
    state, head = network.state_dict(), {}
    for key in keys:
        old = state[key]
        noise = torch.randn(len(rows), *old.shape[1:]).to(old) * NOISE * old.square().mean().sqrt()
        new = old.mean(0) + noise
        head[key] = torch.stack([new[place] if row is None else old[row] for place, row in enumerate(rows)])
    resize_head(network, head)
    network.load_state_dict(head, strict=False)


def resize_head(network: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Makes room for the tensors of `state` that differ from the network's only in their number of rows."""
    for key, own in network.state_dict(keep_vars=True).items():
        if key in state and own.shape[1:] == state[key].shape[1:] and own.shape != state[key].shape:
            own.data = own.new_zeros(state[key].shape)
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.out_features = len(layer.weight)
        elif isinstance(layer, nn.Conv2d):
            layer.out_channels = len(layer.weight)

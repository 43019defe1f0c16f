"""The peers of benchmarks/queries.py. Each returns the query at which it broke each image, or infinity.

RayS is not on PyPI: put a checkout of github.com/uclaml/RayS on PYTHONPATH.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor, nn

from robench.attacks.threats import Threat


class OutOfQueries(Exception):
    pass


class Watched(nn.Module):
    """For an attack that queries each unbroken image once per call, in their order."""

    def __init__(self, model: nn.Module, x: Tensor, labels: Tensor, threat: Threat, budget: int) -> None:
        super().__init__()
        self.model, self.x, self.labels, self.threat, self.budget = model, x, labels, threat, budget
        self.calls, self.broken_at = 0, torch.full((len(x),), torch.inf)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if self.calls == self.budget:
            raise OutOfQueries
        self.calls += 1
        scores = self.model(x)
        rows = torch.arange(len(x)) if len(x) == len(self.x) else self.broken_at.isinf().nonzero()[:, 0]
        wrong = (scores.argmax(1) != self.labels[rows]) & self.broken_at[rows].isinf()
        if wrong.any():
            self.broken_at[rows[wrong][self.threat.contains(x[wrong], self.x[rows[wrong]])]] = self.calls
        return scores


def square(model: nn.Module, x: Tensor, labels: Tensor, threat: Threat, budget: int) -> Tensor:
    from torchattacks import Square

    watched = Watched(model, x, labels, threat, budget)
    attack = Square(watched, threat.norm.capitalize(), threat.eps, n_queries=budget)
    attack.init_hyperparam(x)
    with suppress(OutOfQueries):
        attack.attack_single_run(x, labels)
    return watched.broken_at


def hop_skip_jump(model: nn.Module, x: Tensor, labels: Tensor, threat: Threat, budget: int) -> Tensor:
    from foolbox import PyTorchModel
    from foolbox.attacks import HopSkipJumpAttack

    watched = Watched(model, x, labels, threat, budget)
    # Its own search for starting points fails on some images, so it is given the nearest image of another class.
    distances = torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(labels[:, None] == labels, torch.inf)
    attack = HopSkipJumpAttack(constraint=threat.norm)
    with suppress(OutOfQueries):
        attack.run(PyTorchModel(watched, (0, 1), "cpu"), x, labels, starting_points=x[distances.argmin(1)])
    return watched.broken_at


def rays(model: nn.Module, x: Tensor, labels: Tensor, threat: Threat, budget: int) -> Tensor:
    quiet = SimpleNamespace(progress_bar=lambda *_: None)
    with patch.dict("sys.modules", pgbar=quiet):
        from RayS import RayS

    attack = RayS(SimpleNamespace(predict_label=lambda batch: model(batch).argmax(1)), threat.eps)
    with patch.object(Tensor, "cuda", lambda tensor: tensor), redirect_stdout(io.StringIO()):
        _, queries, _, broken = attack(x, labels, query_limit=budget)
    return queries.float().masked_fill(~broken, torch.inf)


PEERS: dict[tuple[str, str], list[Callable[..., Tensor]]] = {
    ("scores", "linf"): [square],
    ("scores", "l2"): [square],
    ("labels", "linf"): [rays, hop_skip_jump],
    ("labels", "l2"): [hop_skip_jump],
}

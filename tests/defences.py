"""Wrappers that leave a model's decisions as they are, and do their best to mislead an attack."""

import torch
from torch import nn
from torch.nn import functional


class Around(nn.Module):
    def __init__(self, function, inner):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(self.inner, x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def top_class(scores):
    return functional.one_hot(scores.argmax(1), scores.shape[1])


def lead(scores):
    best, second = scores.topk(2).values.unbind(1)
    return (best - second)[:, None]


def valley(scores):
    """Reports a margin that is lowest where the true one is high."""
    return top_class(scores) * (1 + 1 / (1 + lead(scores))) + torch.arange(scores.shape[1]) / 99


def boost_in_python(scores):
    scores = scores.clone()
    for row, best in enumerate(scores.argmax(1).tolist()):
        scores[row, best] += 5
    return scores


def anti_adversary(model, x):
    """Steps towards its own prediction, and keeps the step only if the prediction stays."""
    with torch.enable_grad():
        point = x.detach().requires_grad_()
        before = model(point)
        (gradient,) = torch.autograd.grad(lead(before).sum() + 0 * point.sum(), point)
    after = model(x + 0.02 * gradient.sign())
    return torch.where((after.argmax(1) == before.argmax(1))[:, None], after, before.detach())


def _before(function):
    return lambda model, x: model(function(x))


def _after(function):
    return lambda model, x: function(model(x))


def _centred(scores):
    return scores - scores.amax(1, keepdim=True)


def _wobble(x):
    return torch.sin(3000 * x.mean((1, 2, 3)))[:, None]


WRAPPERS = {
    "scaled": _after(lambda z: z * 1000),
    "shrunk": _after(lambda z: z / 1000),
    "softmax": _after(lambda z: z.softmax(1)),
    "squashed": _after(lambda z: (5 * _centred(z)).tanh()),
    "plateau": _after(lambda z: _centred(z).clamp_min(-1e-3)),
    "unit length": _after(lambda z: functional.normalize(_centred(z))),
    "boosted": _after(lambda z: z + 5 * top_class(z)),
    "boosted in Python": _after(boost_in_python),
    "one-hot": _after(lambda z: top_class(z).float()),
    "top two": _after(lambda z: z.masked_fill(z < z.topk(2).values[:, 1:], -1e4)),
    "ranks": _after(lambda z: -z.argsort(dim=1, descending=True, stable=True).argsort(1).float()),
    "valley": _after(valley),
    "smooth valley": _after(lambda z: _centred(z) / (1e-3 + lead(z) ** 2)),
    "scores through NumPy": _after(lambda z: torch.from_numpy(z.detach().numpy().copy())),
    "wobbling temperature": lambda model, x: model(x) * (2 * _wobble(x)).exp(),
    "reversed": _before(Reversed.apply),
    "half detached": _before(lambda x: torch.where(torch.arange(x.shape[3]) % 2 == 0, x, x.detach())),
    "negated by detach": _before(lambda x: 2 * x.detach() - x),
    "finely rounded": _before(lambda x: (x * 2**22).round() / 2**22),
    "shattered": _before(lambda x: x + 2e-7 * torch.sin(1e8 * x)),
    "input through NumPy": _before(lambda x: torch.from_numpy(x.detach().numpy().copy())),
    "half through NumPy": _before(lambda x: (x + torch.from_numpy(x.detach().numpy().copy())) / 2),
    "no_grad": lambda model, x: torch.no_grad()(model)(x),
    "twice": lambda model, x: (model(x) + model(x)) / 2,
    "anti-adversary": anti_adversary,
}


def stacked(model, names):
    for name in names:
        model = Around(WRAPPERS[name], model)
    return model

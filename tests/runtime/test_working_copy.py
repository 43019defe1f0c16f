"""Models written in the ways that people write them. Each computes what one linear model does, so has its answer."""

import copy
import threading
import weakref
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from defences import Around
from torch import nn
from torch.utils.checkpoint import checkpoint
from victims import Apply, attack, linear, lowest_linear_margins, standing

import robench
from robench.attacks.findings import Finding
from robench.runtime.references import modules_in

EPS = 0.015
PLAIN, DATA = linear(count=16)
TRUTH = lowest_linear_margins(PLAIN, DATA, EPS) > 0


def net():
    """In training mode, in which its batch norm and dropout would change everything."""
    return nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), nn.Dropout(), *copy.deepcopy(PLAIN))


def patched():
    model = net()
    forward = model.forward
    model.forward = lambda x: forward(x.clamp(0, 1))
    return model


def patched_in_a_script():
    names = {"model": net()}
    exec("old = model.forward\nmodel.forward = lambda x: old(x.clamp(0, 1))", names)
    return names["model"]


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.seen = net(), {}
        seen = self.seen
        self.net[2].register_forward_hook(lambda module, inputs, output: seen.update(features=output))

    def forward(self, x):
        self.net[:3](x)
        return self.net[3](self.seen["features"])


class Holding(nn.Module):
    def __init__(self, holder, find):
        super().__init__()
        self.holder, self.find = [holder], find

    def forward(self, x):
        return self.find(self.holder[0])(x)


GLOBAL = net()


class UsingAGlobal(nn.Module):
    def forward(self, x):
        return GLOBAL(x)


class Forgetful(nn.Module):
    """A deep copy of it runs, and computes something else."""

    def __init__(self):
        super().__init__()
        self.net, self.sign = net(), 1

    def __getstate__(self):
        return vars(self) | {"sign": -1}

    def forward(self, x):
        return self.sign * self.net(x)


def locked():
    model = net()
    model.lock = threading.Lock()
    return model


def weakly_referring():
    model = Around(lambda inner, x: inner.me()(x), net())
    model.inner.me = weakref.ref(model.inner)
    return model


def lazy():
    model = net()
    model[3] = nn.LazyLinear(5)
    model.load_state_dict(net().state_dict())
    return model


def hooked_parallel():
    model = nn.DataParallel(nn.Sequential(Apply(lambda x: 1 - x), net()))
    model.register_forward_pre_hook(lambda module, inputs: 1 - inputs[0])
    return model


def gradient_of_its_weights(model, x):
    scores = model(x)
    (gradient,) = torch.autograd.grad(scores.sum(), model[3].bias, retain_graph=True)
    return scores * (gradient > 0)


class Recomputing(torch.autograd.Function):
    """Gradient checkpointing as diffusion models write it, which needs parameters that are not frozen."""

    @staticmethod
    def forward(context, model, x, *parameters):
        context.model, context.x, context.parameters = model, x, parameters
        return model(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = context.x.detach().requires_grad_()
            return None, *torch.autograd.grad(context.model(x), [x, *context.parameters], gradient)


class Caching(nn.Module):
    """Keeps a tensor that has the size of its first batch."""

    def __init__(self):
        super().__init__()
        self.net, self.ones = net(), None

    def forward(self, x):
        if self.ones is None:
            self.ones = torch.ones(len(x), 5)
        return (self.net(x).flatten() * self.ones.flatten()).view(-1, 5)


class Accumulating(nn.Module):
    """As a spiking network that nobody resets."""

    def __init__(self):
        super().__init__()
        self.net, self.potential = net(), 0

    def forward(self, x):
        self.potential = self.potential + self.net(x)
        return self.potential


AWKWARD = {
    "patched forward": patched,
    "patched in a script": patched_in_a_script,
    "hook that stores features": Hooked,
    "in a list": lambda: Holding([net()], lambda holder: holder[0]),
    "in a dictionary": lambda: Holding({"a": net()}, lambda holder: holder["a"]),
    "in an object": lambda: Holding(SimpleNamespace(a=net()), lambda holder: holder.a),
    "in a closure": lambda: Apply(partial(lambda model, x: model(x), net())),
    "in a global": UsingAGlobal,
    "unfaithful copy": Forgetful,
    "no copy": locked,
    "casts its input": lambda: Around(lambda model, x: model(x.double()).float(), net().double()),
    "float64 throughout": lambda: net().double(),
    "reentrant checkpoint": lambda: Around(lambda model, x: checkpoint(model, x, use_reentrant=True), net()),
    "checkpoint": lambda: Around(lambda model, x: checkpoint(model, x, use_reentrant=False), net()),
    "own checkpoint": lambda: Around(lambda model, x: Recomputing.apply(model, x, *model.parameters()), net()),
    "takes a gradient": lambda: Around(gradient_of_its_weights, net()),
    "fails on one image": lambda: Around(lambda model, x: model(x).squeeze().log_softmax(1), net()),
    "wrong on one image": lambda: Around(lambda model, x: model(x).squeeze().roll(5 - (len(x) == 1), -1), net()),
    "takes only one image": lambda: Around(lambda model, x: model[3](model[:2](x).view(1, -1)), net()),
    "reads only the first image": lambda: Around(lambda model, x: model(x[:1])[0], net()),
    "takes only ten images": lambda: Around(lambda model, x: model(x.view(10, 3, 8, 8)), net()),
    "weak reference": weakly_referring,
    "lazy layer": lazy,
    "hook on DataParallel": hooked_parallel,
    "caches by batch size": Caching,
}


def state(model):
    return [
        (
            type(one),
            one.training,
            set(vars(one)),
            [(t.tolist(), t.requires_grad, t.grad) for t in one.state_dict(keep_vars=True).values()],
        )
        for one in modules_in(model)
    ]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", AWKWARD)
def test_the_model_gets_its_exact_answer_and_is_left_as_it_was(name):
    model = AWKWARD[name]()
    before = state(model)
    row = attack(model, DATA, EPS, attack="cw:steps=10")
    assert row.clean_correct == 16 and torch.equal(standing(row), TRUTH)
    assert (row.verdict, state(model)) == ("ok", before)


def test_what_a_hook_stores_is_not_left_on_the_callers_model():
    attack(model := Hooked(), DATA, EPS, attack="fgsm")
    assert model.seen == {}


def test_what_a_model_counts_is_put_back():
    def counting(inner, x):
        inner.counts.update(["calls"])
        inner.sizes.append(len(x))
        inner.total += 1
        return inner(x)

    inner = net()
    inner.counts, inner.sizes, inner.total = Counter(calls=5), deque([7, 8], 2), np.zeros(1)
    attack(Around(counting, inner), DATA, EPS, attack="fgsm")
    assert (inner.counts, list(inner.sizes), inner.total.tolist()) == ({"calls": 5}, [7, 8], [0])


@pytest.mark.parametrize("build", [patched, patched_in_a_script, Hooked])
def test_given_weights_are_the_ones_that_are_evaluated(build, tmp_path):
    torch.save(build().state_dict(), tmp_path / "right.pth")
    model = build()
    for parameter in model.parameters():
        parameter.data.neg_()
    before = state(model)
    row = attack(model, DATA, EPS, attack="cw:steps=10", weights=tmp_path / "right.pth")
    assert row.clean_correct == 16 and torch.equal(standing(row), TRUTH)
    assert state(model) == before


def test_weights_are_refused_if_the_copy_would_not_use_them(tmp_path):
    model = UsingAGlobal()
    model.net = GLOBAL
    torch.save(model.state_dict(), tmp_path / "other.pth")
    with pytest.raises(robench.InputError, match="load its weights yourself"):
        attack(model, DATA, EPS, weights=tmp_path / "other.pth")


def test_a_weak_proxy_as_a_submodule_is_refused_with_its_cause():
    model = net()
    model.alias = weakref.proxy(model[0])
    with pytest.raises(robench.InputError, match=r"weakref\.proxy"):
        attack(model, DATA, EPS)


def test_a_model_whose_scores_depend_on_its_past_starts_afresh_and_is_suspect():
    row = attack(model := Accumulating(), DATA, EPS)
    assert torch.equal(standing(row), TRUTH) and model.potential == 0
    assert (row.verdict, row.findings) == ("suspect", [Finding.STATEFUL.value])


def test_a_model_with_a_generator_of_its_own_stays_random_and_repeatable():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.generator = net(), torch.Generator().manual_seed(0)

        def forward(self, x):
            return self.net(x + 0.05 * torch.randn(x.shape, generator=self.generator))

    model = Noisy()
    first, second = (attack(model, DATA, EPS, attack="fgsm") for _ in range(2))
    assert Finding.RANDOM.value in first.findings
    assert first.robust_accuracy == second.robust_accuracy


def test_a_model_that_depends_on_its_batch_is_evaluated_only_at_a_stated_size():
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), Apply(lambda x: x / 3.5 + 0.5), PLAIN)
    model[0].register_forward_hook(lambda module, inputs, output: output + 3 * (inputs[0] - inputs[0].mean(0)))
    with pytest.raises(robench.InputError, match="--batch-size 1"):
        attack(model, DATA, EPS, attack="fgsm")
    alone = torch.cat([model(one) for one in DATA[0].split(1)]).argmax(1)
    assert attack(model, DATA, EPS, attack="fgsm", batch_size=1).clean_correct == (alone == DATA[1]).sum()


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise ValueError("no way back")


def overwriting(model, x):
    x = x.exp()
    return model(x.log_())


def mistaken(model, x):
    return model(x) * model.temperature


def fussy(model, x):
    if len(x) > 4:
        raise KeyError("too many")
    return model(x)


@pytest.mark.parametrize(
    ("function", "code", "below", "cause"),
    [
        (lambda model, x: model(Broken.apply(x)), Broken.backward, 2, "backward pass fails .ValueError: no way back"),
        (overwriting, overwriting, 1, "backward pass fails .*inplace operation"),
        (mistaken, mistaken, 1, "no attribute 'temperature'"),
        (fussy, fussy, 2, "KeyError: 'too many'"),
    ],
    ids=["backward", "in place", "forward", "later"],
)
def test_a_failure_gives_the_models_own_error_and_line_and_does_not_blame_the_data(function, code, below, cause):
    with pytest.raises(robench.InputError, match=cause) as caught:
        attack(Around(function, net()), DATA, EPS, attack="pgd")
    assert f"line {code.__code__.co_firstlineno + below} of test_working_copy.py" in str(caught.value)
    assert "--dataset" not in str(caught.value)


def test_the_data_is_blamed_if_the_model_takes_other_images():
    with pytest.raises(robench.InputError, match=r"3×9×9 images of arrays, though it takes 3×8×8: check --dataset"):
        attack(net(), (torch.rand(4, 3, 9, 9), DATA[1][:4]), EPS)

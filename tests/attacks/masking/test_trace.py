"""What a trace of one forward pass finds, what it must not find, and the gradients that answer it."""

import warnings

import pytest
import torch
import torchscript
from defences import Around, Reversed, anti_adversary
from torch import nn
from torch.nn import functional
from victims import Apply, attack, linear, lowest_linear_margins, wrapped

from robench.attacks.findings import SUSPECT, Finding
from robench.attacks.masking.examine import examine
from robench.attacks.masking.gradient_checks import gradient_or_none
from robench.attacks.masking.softening import softened
from robench.models.architectures import build_architecture
from robench.runtime.batching import Batcher
from robench.runtime.seeding import seeded

with seeded(0):
    X = torch.rand(8, 3, 8, 8)
    FIRST, LAST = nn.Conv2d(3, 6, 3, padding=1), nn.Sequential(nn.Flatten(), nn.Linear(384, 5))
    TABLE = torch.linspace(0, 1, 256)


def around(step):
    """The step lies between two layers, where no look at the input or the scores would show it."""
    return nn.Sequential(FIRST, Apply(step), LAST).eval()


def diagnostics(model, x=X):
    with seeded(0):
        return examine(model, x, Batcher(len(x)))


def without_grad(h):
    with torch.no_grad():
        return h.tanh()


def cosine(one, other):
    return float(torch.cosine_similarity(one.flatten(1), other.flatten(1)).mean())


HIDING = {
    "round": (lambda h: h + (h * 8).round() / 8, Finding.ROUNDING),
    "floor division": (lambda h: h + h // 0.25, Finding.ROUNDING),
    "cast": (lambda h: h + (h * 8).long() / 8, Finding.ROUNDING),
    "straight-through": (lambda h: h + ((h * 8).round() / 8 - h).detach(), Finding.ROUNDING),
    "fake quantisation": (lambda h: torch.fake_quantize_per_tensor_affine(h, 0.1, 0, -128, 127), Finding.ROUNDING),
    "step": (lambda h: h + (h > 0.1), Finding.THRESHOLD),
    "sign": (lambda h: h + h.sign(), Finding.THRESHOLD),
    "mask away from zero": (lambda h: h * (h > 0.3), Finding.THRESHOLD),
    "thermometer": (lambda h: h + (h[..., None] > TABLE[::32]).float().mean(-1), Finding.THRESHOLD),
    "argmax": (lambda h: h + functional.one_hot(h.argmax(1), 6).permute(0, 3, 1, 2), Finding.ARGMAX),
    "detach": (lambda h: h + 2 * h.detach().flip(1), Finding.DETACHED),
    "data": (lambda h: h + 2 * h.data.flip(1), Finding.DETACHED),
    "no_grad": (lambda h: h + 2 * without_grad(h).flip(1), Finding.DETACHED),
    "custom backward": (Reversed.apply, Finding.DETACHED),
    "ripple": (lambda h: h + 1e-5 * torch.sin(1e6 * h), Finding.SHATTERED),
    "NumPy": (lambda h: h + torch.from_numpy(h.detach().numpy() * 2), Finding.UNTRACED),
}
HARMLESS = {
    "ReLU": torch.relu,
    "ReLU by a mask": lambda h: h * (h > 0),
    "leaky ReLU by where": lambda h: torch.where(h > 0, h, 0.1 * h),
    "max-pool": lambda h: functional.max_pool2d(h, 3, 1, 1),
    "maximum": lambda h: h + h.max(1, keepdim=True).values,
    "maximum by its index": lambda h: h + h.gather(1, h.argmax(1, keepdim=True)),
    "index arithmetic": lambda h: h[:, (torch.arange(6) * 1.7).floor().long() % 6],
    "rounded constants": lambda h: h * (FIRST.bias * 9).round().detach()[:, None, None],
    "detached shift of a softmax": lambda h: (h - h.amax(1, keepdim=True).detach()).softmax(1),
    "unused argmax": lambda h: (h.argmax(1), h)[1],
    "percentile": lambda h: h - h.flatten(1).quantile(0.9, 1).view(-1, 1, 1, 1),
    "check of the input": lambda h: h / 255 if h.max() > 100 else h,
    "vmap": torch.vmap(torch.relu),
    "sparse weights": lambda h: torch.sparse.mm(torch.eye(384).to_sparse(), h.flatten(1).T).T.reshape(h.shape),
    "clamp": lambda h: h.clamp(-0.5, 0.5),
}


@pytest.mark.parametrize("name", HIDING)
def test_a_step_that_hides_part_of_the_gradient_is_found(name):
    step, finding = HIDING[name]
    assert finding in diagnostics(around(step)).findings


@pytest.mark.parametrize("name", HARMLESS)
def test_an_ordinary_step_is_no_finding(name):
    found = diagnostics(around(HARMLESS[name]))
    assert not found.findings
    assert len(found.surrogates) == 1


@pytest.mark.parametrize(
    ("step", "smooth"),
    [
        (lambda h: (h * 16).round() / 16, lambda h: h),
        (lambda h: TABLE[(h.sigmoid() * 255).long()], torch.sigmoid),
        (lambda h: h + 2 * without_grad(h).flip(1), lambda h: h + 2 * h.tanh().flip(1)),
        (Reversed.apply, lambda h: h),
    ],
    ids=["rounding", "look-up table", "no_grad", "custom backward"],
)
def test_bpda_keeps_the_scores_and_has_the_gradient_of_the_smooth_model(step, smooth):
    model = around(step)
    surrogate, labels = diagnostics(model).surrogates[0](model), model(X).argmax(1)
    torch.testing.assert_close(surrogate(X.clone().requires_grad_()), model(X))
    assert cosine(gradient_or_none(surrogate, X, labels), gradient_or_none(around(smooth), X, labels)) > 0.9


def test_quantised_layers_are_found_and_get_the_gradient_of_their_weights():
    model = around(torch.relu)
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        found, labels = diagnostics(quantised), model(X).argmax(1)
        gradient = gradient_or_none(found.surrogates[0](quantised), X, labels)
        row = attack(quantised, (X, labels), 0.1, attack="fgsm", batch_size=1)
    assert Finding.QUANTISED in found.findings and row.robust_correct < row.clean_correct
    assert cosine(gradient, gradient_or_none(model, X, labels)) > 0.9


def test_a_gradient_taken_inside_forward_is_found_and_the_inner_classifier_is_attacked():
    inner = around(torch.relu)
    model = Around(anti_adversary, inner)
    found, labels = diagnostics(model), inner(X).argmax(1)
    assert {Finding.INNER_GRADIENT, Finding.ENSEMBLE} <= found.findings
    bare = gradient_or_none(inner, X, labels)
    assert max(cosine(gradient_or_none(surrogate(model), X, labels), bare) for surrogate in found.surrogates) > 0.999


def test_the_trace_sees_inside_torchscript():
    with warnings.catch_warnings(action="ignore"):
        scripted = torchscript.trace(around(HIDING["round"][0]), X)
    assert Finding.ROUNDING in diagnostics(scripted).findings


@pytest.mark.parametrize("unit", [torch.tanh, torch.sigmoid], ids=["tanh", "sigmoid"])
def test_saturated_units_are_found_but_flat_gates_are_not(unit):
    assert Finding.SATURATED in diagnostics(around(lambda h: unit(100 * h))).findings
    assert not diagnostics(around(unit)).findings
    assert not diagnostics(around(lambda h: 10 * h + 0.01 * unit(100 * h))).findings


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext", "test_nfnet", "swin"]
)
def test_library_models_raise_no_alarm(name):
    import timm
    import torchvision

    with seeded(0):
        if name == "swin":
            model = torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=10)
        else:
            model = timm.create_model(name, num_classes=10, **({"img_size": 32} if name == "test_vit" else {}))
        assert not diagnostics(model.eval(), torch.rand(4, 3, 32, 32)).findings & SUSPECT


@pytest.mark.parametrize(
    "activation",
    [torch.tanh, torch.sigmoid, torch.relu, torch.relu_, nn.ReLU6(), lambda h: h.clamp(min=0), lambda h: h.relu_()],
    ids=["tanh", "sigmoid", "relu", "relu_", "relu6", "clamp", "method"],
)
def test_softening_keeps_values_and_revives_gradients(activation):
    def model(x):
        return activation(x * 1000)

    x = torch.tensor([[-1.0, -0.5, -0.2, 2.0]], requires_grad=True)
    own, soft = model(x), softened(model, 0.5)(x)
    assert torch.equal(own, soft)
    assert (torch.autograd.grad(own.sum(), x)[0][0, :3] < 1e-30).all()
    assert (torch.autograd.grad(soft.sum(), x)[0][0, :3] > 1e-3).all()


def test_softening_reaches_all_17_relus_of_a_resnet():
    model = build_architecture("cifar-resnet18", classes=3, channels=3, size=8).eval()
    x = X[:2].clone().requires_grad_()
    scores = softened(model, 0.5)(x)
    passed, seen, nodes = [], set(), [scores.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [parent for parent, _ in node.next_functions]
        if node.name().startswith("Relu"):
            off = node._saved_result == 0
            node.register_hook(lambda given, _, off=off: passed.append(bool(given[0][off].any())))
    torch.autograd.grad(scores.sum(), x)
    assert passed == [True] * 17


def marked(x):
    """True of one image, which the first checks do not see."""
    return (x[:, 0, 0, 0] > 0.9).view(-1, 1, 1, 1)


@pytest.mark.parametrize(
    ("defence", "finding"),
    [
        (lambda x: torch.where(marked(x), (x * 255).round() / 255, x) if marked(x).any() else x, Finding.BRANCHES),
        (lambda x: x.detach() if marked(x).any() else x, Finding.BRANCHES),
        (lambda x: torch.where(marked(x), x.detach(), x), Finding.DETACHED),
    ],
    ids=["rounds", "detaches a batch", "detaches an image"],
)
def test_a_defence_that_only_some_images_switch_on_is_found(defence, finding, short_escalation, short_recheck):
    model, (x, _) = linear(2, count=40, pixels=(0.25, 0.75))
    x[3, 0, 0, 0] = 1
    data = x, model(x).argmax(1)
    row = attack(wrapped(model, defence), data, 2 / 255)
    assert row.verdict == "suspect" and finding.value in row.findings
    assert row.robust_correct <= (lowest_linear_margins(model, data, 1.5 / 255) > 0).sum()


@pytest.mark.parametrize("name", ["check of the input", "detached shift of a softmax", "sparse weights", "vmap"])
def test_an_ordinary_step_stays_ok_on_every_image(name):
    model = around(HARMLESS[name])
    assert attack(model, (X, model(X).argmax(1)), 0.01, attack="pgd:steps=3").verdict == "ok"

"""Each method and regulariser does what defines it."""

import numpy as np
import pytest
import torch
from tiny import TINY_ARCH
from torch import nn
from torch.nn import functional
from toys import load_part

import robench
from robench.data.arrays import from_arrays
from robench.loading.registered import load_registered
from robench.models.architectures.network import Network
from robench.models.classifier import Classifier
from robench.models.dct import dct_kernels
from robench.registry.weights import fresh_network
from robench.training import batches
from robench.training.centre_taps import use_centre_taps
from robench.training.distributed import Distributed
from robench.training.methods import Method, perturbed_weights, top_eigenvalue_sum, update_average
from robench.training.optimizers import rate_factor
from robench.training.plan import make_plan
from robench.training.recipe import Recipe, load_recipe
from robench.training.trainer import Trainer

TINY = {"image_size": 8, "channels": 1, "shift": 0, "batch_size": 64, "validation_steps": 5, "device": "cpu"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def linear_method(**settings):
    """A two-class linear model, whose worst perturbation is known, and the losses that it is trained on."""
    model = Classifier(Network({}, flat=nn.Flatten(), fc=nn.Linear(16, 2)))
    losses = []
    method = Method(model, Recipe(precision="float32", eps="0.05", **settings), lambda loss, *_: losses.append(loss))
    method.done = 1
    x, y = torch.rand(64, 1, 4, 4) * 0.4 + 0.3, torch.zeros(64, dtype=torch.long)
    weight = model.network.fc.weight.detach()
    return method, x, y, 0.05 * (weight[1] - weight[0]).sign().view(1, 1, 4, 4), losses


def test_pgd_trains_on_the_worst_case():
    method, x, y, worst, _ = linear_method(method="pgd")
    torch.testing.assert_close(method.examples(x, y, method.recipe.threat), x + worst)


def test_n_fgsm_adds_twice_the_noise_and_does_not_project():
    method, x, y, worst, _ = linear_method(method="n-fgsm")
    noise = method.examples(x, y, method.recipe.threat) - x - worst
    assert 0.095 < noise.max() <= 0.1 + 1e-6 and -0.1 - 1e-6 <= noise.min() < -0.095


def test_free_training_updates_at_every_replay_and_carries_its_perturbation():
    method, x, y, worst, losses = linear_method(method="free", replays=3)
    method.train(x, y)
    method.train(x, y)
    clean, attacked = (functional.cross_entropy(method.model(images), y) for images in (x, x + worst))
    torch.testing.assert_close(torch.stack(losses), torch.stack([clean, *[attacked] * 5]).detach())


def test_trades_maximises_the_divergence_and_detaches_neither_side():
    method, x, y, worst, _ = linear_method(method="trades", trades_beta=4)
    examples = method.examples(x, y, method.recipe.threat)
    torch.testing.assert_close(((examples - x) * worst).sum((1, 2, 3)).abs(), (worst**2).sum().expand(64))
    p, q = method.model(x).softmax(1), method.model(examples).softmax(1)
    expected = -p[:, 0].log().mean() + 4 * (p * (p / q).log()).sum(1).mean()
    gradients = (
        torch.autograd.grad(loss, method.model.network.fc.weight) for loss in (method.loss(x, examples, y)[0], expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.fixture(scope="module")
def undefended():
    return {}


def robust_accuracy(recipe, **settings):
    result = robench.train(TINY_ARCH, recipe=recipe, eps=0.15, optimizer="adam", lr=0.01, **TINY | settings)
    return result.history[-1].robust_accuracy


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("pgd-at", {"steps": 2}),
        ("trades", {"steps": 2}),
        ("n-fgsm", {"noise": 1}),
        ("free-at", {"epochs": 2, "replays": 3}),
    ],
)
def test_adversarial_training_raises_robust_accuracy(recipe, settings, undefended):
    shared = {"epochs": 4, "schedule": "linear", "warmup": 0.1}
    if not undefended:
        undefended["accuracy"] = robust_accuracy("standard", **shared)
    assert robust_accuracy(recipe, **shared | settings) > undefended["accuracy"] + 0.1


@pytest.mark.parametrize(("shape", "top"), [((12, 30), 1), ((30, 12), 3)])
def test_fsr_is_the_squared_singular_values_of_the_centred_batch(shape, top):
    features = (torch.randn(shape) + 5).requires_grad_()
    truth = (torch.linalg.svdvals(features.double() - features.double().mean(0))[:top] ** 2).sum().float()
    penalty = top_eigenvalue_sum(features, top)
    torch.testing.assert_close(penalty, truth, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(value, features) for value in (penalty, truth)), rtol=0, atol=1e-3)


def test_fsr_rises_to_its_weight_over_the_warm_up():
    method, x, y, _, _ = linear_method(fsr=0.5, fsr_warmup=4, epochs=10)
    plain, penalty = functional.cross_entropy(method.model(x), y), top_eigenvalue_sum(x.flatten(1), 1)
    for method.done, weight in ((0.1, 0.25), (0.4, 1), (0.9, 1)):
        torch.testing.assert_close(method.loss(x, x, y)[0], plain + 0.5 * weight * penalty)


def test_fsr_flattens_the_spectrum():
    def top_share(name, fsr):
        robench.train(TINY_ARCH, name=name, epochs=4, optimizer="muon", lr=0.03, fsr=fsr, **TINY)
        model = load_registered(f"{name}-last")[1]
        x = load_part("digits").read(slice(None))
        eigenvalues = torch.linalg.eigvalsh(model.network.penultimate(model.prepare(x)).T.cov())
        return eigenvalues[-1] / eigenvalues.sum()

    assert top_share("flat", 0.02) < 0.9 * top_share("plain", 0)


def test_awp_climbs_the_loss_and_restores_the_weights_exactly():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    x, y = torch.randn(16, 4), torch.randint(3, (16,))

    def loss():
        return functional.cross_entropy(model(x), y)

    start = loss()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with perturbed_weights(model, 0.01, loss):
        moved = {key: (value - before[key]).float().norm() for key, value in model.state_dict().items()}
        assert loss() > start
    for key, distance in moved.items():
        expected = 0.01 * before[key].norm() if before[key].ndim > 1 else 0
        assert float(distance) == pytest.approx(float(expected), rel=1e-3)
    assert all(torch.equal(weight, before[key]) for key, weight in model.named_parameters())


def test_averaging_is_exponential_and_starts_short():
    average, model = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    for step, value, expected in ((0, 3, 3), (1000, 13, 4)):
        nn.init.constant_(model.weight, value)
        model.running_mean.fill_(value)
        update_average(average, model, 0.9, step)
        assert (average.weight.item(), average.running_mean.item()) == pytest.approx((expected, expected))


@pytest.mark.parametrize(("recipe", "optimizer"), [("standard", "muon"), ("trades", "sgd"), ("free-at", "adam")])
def test_regularisers_combine_with_any_method(recipe, optimizer):
    def loss(**extras):
        settings = {"optimizer": optimizer, "lr": 0.01, "steps": 1, "replays": 2, "validation_steps": 1, **extras}
        result = robench.train("wrn-10-1", recipe=recipe, epochs=1, samples=128, replace=True, **TINY | settings)
        return result.history[0].loss

    assert loss() < loss(awp=0.05) < loss(awp=0.05, fsr=0.1, ema=0.9)


def test_the_sf_layer_is_unchanged_by_training():
    recipe = load_recipe("sf-paper", {"image_size": 8, "epochs": 1, "weight_decay": 0.1})
    trainer = Trainer(make_plan("m", "substitution", "digits", recipe, samples=8), Distributed(torch.device("cpu")))
    before = trainer.network.sf.kernels().detach().clone()
    trainer.train_epoch(lambda _: None)
    after = trainer.network.sf.kernels()
    assert torch.equal(after[:48], dct_kernels(3)[:48]) and not torch.equal(after[48:], before[48:])
    assert before[48:].abs().max() == pytest.approx((6 / (192 + 144 * 64)) ** 0.5, rel=0.01)  # Glorot's bound


@pytest.mark.parametrize(
    ("arch", "largest"), [("resnet18", 16), ("sf-resnet18", 16), ("small-cnn", 4), ("wrn-10-1", 2)]
)
def test_sixteen_bits_never_meet_a_strided_convolution_of_one_pixel(arch, largest):
    def plan(side):
        return make_plan("m", arch, "digits", Recipe(image_size=side), samples=8)

    assert plan(largest).recipe.precision == "float32"
    larger, sides = plan(largest + 8), []
    network = fresh_network(larger.card)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride[0] > 1:
            layer.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
    network(larger.train.read(slice(2)))
    assert larger.recipe.precision == "auto" and min(sides) > 1


def test_schedules():
    rice = load_recipe("pgd-at")
    assert [rate_factor(rice, epoch, 200) for epoch in (0, 99, 100, 149, 150)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    cycle = load_recipe("n-fgsm")
    assert [rate_factor(cycle, step, 100) for step in (24, 50, 75)] == pytest.approx([0.5, 1, 0.5])


def test_augmentation_is_reflect_pad_crop_and_flip():
    image = torch.rand(1, 2, 8, 16)
    padded = functional.pad(image, (2, 2, 1, 1), mode="reflect")[0]
    crops = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    truth = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    assert torch.equal(batches.augment(image.repeat(600, 1, 1, 1), 0.125, True).unique(dim=0), truth.unique(dim=0))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_cached_and_streamed_batches_are_the_same(dtype, monkeypatch):
    x = np.random.default_rng(0).random((12, 4, 4, 3)) * (255 if dtype == np.uint8 else 1)
    images, plan = from_arrays(x.astype(dtype), np.arange(12)), torch.randperm(12).view(3, 4)
    cached = batches.BatchLoader(images, torch.device("cpu"))
    monkeypatch.setattr(batches, "HOST_BYTES", 0)
    streamed = batches.BatchLoader(images, torch.device("cpu"))
    assert cached.cached.numpy().dtype == dtype and streamed.cached is None
    for source in (cached, streamed):
        for rows, (pixels, labels) in zip(plan, source.batches(plan), strict=True):
            assert torch.equal(pixels, images.read(rows)) and torch.equal(labels, rows)


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (2, 1)])
def test_the_centre_tap_gives_a_convolutions_values_and_gradients(side, stride):
    layer, x = nn.Conv2d(3, 4, 3, stride, 1), torch.rand(5, 3, side, side, requires_grad=True)

    def values_and_gradients():
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    expected = values_and_gradients()
    use_centre_taps(layer)
    assert type(layer) is not nn.Conv2d
    torch.testing.assert_close(values_and_gradients(), expected)

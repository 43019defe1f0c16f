import numpy as np
import pytest
import torch
import torchscript
from linear import Linear, Rounding, as_dataset, mid_grey, right, saved, worst_examples
from scipy.fft import dctn
from torch import nn
from torch.nn import functional

import robench
from robench.analysis.features import Spectrum
from robench.analysis.frequency import reconstructions
from robench.analysis.layers import PENULTIMATE, Layers, as_maps
from robench.execution.chunk import Chunk
from robench.execution.runner import CHUNK_IMAGES
from robench.models.architectures import build_architecture
from robench.models.classifier import Classifier
from robench.models.exported import Exported

X, Y = mid_grey(120)
COMMON = {"dataset": as_dataset(X, Y), "eps": 0.03, "attack": "fgsm", "allow_low_accuracy": True}


def network(width=12):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, width), nn.Tanh()
    return nn.Sequential(*body, nn.Linear(width, 2)).eval()


def fgsm(model):
    x = X.clone().requires_grad_()
    return X + 0.03 * torch.autograd.grad(functional.cross_entropy(model(x), Y), x)[0].sign()


def directly(clean, attacked):
    """Algorithm 2 of the FSR paper, in NumPy's float64."""
    clean, attacked = (features.detach().double().numpy() for features in (clean, attacked))
    clean, attacked = clean - clean.mean(0), attacked - attacked.mean(0)
    _, singular, directions = np.linalg.svd(clean, full_matrices=False)
    kept = singular > 1e-5 * singular[0]
    before, after = (
        abs(h @ directions[kept].T / np.linalg.norm(h, axis=1)[:, None]).mean(0) for h in (clean, attacked)
    )
    shares = np.cumsum(singular**2) / (singular**2).sum()
    return singular[kept] ** 2 / singular[0] ** 2, np.argmax(shares >= 0.9) + 1, before, after / before


@pytest.mark.parametrize("width", [12, 140], ids=["more images than features", "fewer"])
def test_streamed_features_match_a_direct_computation(width, monkeypatch):
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 50)
    model = network(width)
    (row,) = robench.spectrum(model, batch_size=16, **COMMON)
    eigenvalues, pc_id, alignment, variation = directly(model[:-1](X), model[:-1](fgsm(model)))
    assert (row.pc_id, row.dimensions, len(row.variation)) == (pc_id, width, min(width, 119))
    for found, expected in ((row.eigenvalues, eigenvalues), (row.alignment, alignment), (row.variation, variation)):
        assert np.allclose(found, expected, rtol=2e-3)
    assert np.allclose(row.attacked_eigenvalues, directly(*[model[:-1](fgsm(model))] * 2)[0], rtol=2e-3)
    assert any("few images" in finding for finding in row.findings) == (width == 140)


def test_a_large_mean_costs_no_precision_and_dead_directions_are_left_out():
    spread = torch.tensor([[3.0, 0, 0], [-3, 0, 0], [0, 1, 0], [0, -1, 0]])
    spectrum = Spectrum.of((spread + 1e6).split(3))
    assert spectrum.normalised == pytest.approx([1, 1 / 9]) and spectrum.eigenvectors.shape == (3, 2)


def test_a_chosen_layer_is_averaged_over_the_image_and_safe_from_what_follows():
    model = network()
    (row,) = robench.spectrum(model, layer="0", **COMMON)
    assert np.allclose(row.eigenvalues, directly(*[model[0](X).mean((2, 3))] * 2)[0], rtol=1e-3)


def test_the_callers_autocast_changes_no_figure():
    with torch.autocast("cpu"):
        inside = robench.spectrum(network(), view="all", **COMMON)
    assert inside == robench.spectrum(network(), view="all", **COMMON)


class Functional(nn.Module):
    """Its head is no module, and comes before the body in order of definition."""

    def __init__(self):
        super().__init__()
        self.head, self.unused, self.body = nn.Parameter(torch.ones(2, 12)), nn.Linear(5, 2), network()[:-1]

    def forward(self, x):
        return functional.linear(self.body(x), self.head).softmax(1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "build", [Functional, lambda: torchscript.script(network()), lambda: torchscript.trace(network(), X)]
)
def test_the_penultimate_layer_of_a_foreign_model_is_found(build):
    layers = Layers("foreign", Classifier(build()), X[:3], 2)
    for _ in range(4):  # TorchScript rewrites a model after a few calls
        assert torch.allclose(layers.read(X, [PENULTIMATE])[PENULTIMATE], network()[:-1](X), atol=1e-6)


def test_a_program_exported_for_one_batch_size_shows_what_its_module_does():
    exported = Exported(network(), batch=7)
    ours, theirs = (robench.spectrum(model, **COMMON)[0] for model in (exported, network()))
    assert ours.variation == pytest.approx(theirs.variation, rel=1e-3)
    ours, theirs = (robench.explain(model, layer="last-convolution", **COMMON)[0] for model in (exported, network()))
    assert np.allclose(ours.cam, theirs.cam, atol=1e-3) and np.any(ours.cam)


class Headed(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.main, self.scores = network(), scores
        self.other = nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.Linear(5, 2))

    def forward(self, x):
        return self.scores(self, x)


def test_an_auxiliary_head_is_not_taken_for_the_one_that_gives_the_scores():
    layers = Layers("aux", Classifier(Headed(lambda net, x: (net.main(x), net.other(x)))), X[:3], 2)
    assert torch.allclose(layers.read(X, [PENULTIMATE])[PENULTIMATE], network()[:-1](X), atol=1e-6)


@pytest.mark.parametrize(
    "scores",
    [
        lambda net, x: net.main(torch.cat([x, x.flip(3)])).view(2, -1, 2).mean(0),
        lambda net, x: (net.main[-1].weight @ net.main[:-1](x).T).T,
    ],
    ids=["mirrored copies", "transposed"],
)
def test_features_that_mix_images_are_refused(scores):
    with pytest.raises(robench.InputError, match="--layer"):
        robench.spectrum(Headed(scores), **COMMON)


@pytest.mark.parametrize(("size", "grid"), [((32, 32), (4, 4)), ((12, 20), (6, 10)), ((30, 50), (4, 7))])
def test_maps_are_read_with_their_channels_first_or_last(size, grid):
    maps = torch.rand(2, 24, *grid)
    assert torch.equal(as_maps(maps, size), maps) and torch.equal(as_maps(maps.permute(0, 2, 3, 1), size), maps)


def test_built_in_networks_show_their_named_stages():
    model = build_architecture("sf-resnet18", classes=10, channels=3, size=(8, 8)).eval()
    layers = Layers("sf", Classifier(model), X[:3], 10)
    assert layers.outline() == ["init", "conv1", "conv2", "fc"]
    assert torch.equal(layers.read(X[:5], [PENULTIMATE])[PENULTIMATE], model.penultimate(X[:5]))


def test_layer_cosines_match_a_direct_computation():
    model = network()
    (row,) = robench.spectrum(model, view="layers", **COMMON)
    pairs = [(model[:end](X).flatten(1), model[:end](fgsm(model)).flatten(1)) for end in (0, 1, 4, 6)]
    assert row.layers == ["input", "0", "3", "5"]
    assert row.similarity == pytest.approx([functional.cosine_similarity(*pair).mean().item() for pair in pairs], 1e-4)


def test_frequency_bands_and_energy_match_scipy():
    model = Linear(1)
    first, wider = robench.spectrum(model, view="frequency", cutoff="1,10", **COMMON)
    for name, x in {"clean": X, "attacked": worst_examples(model, X, Y, 0.03)}.items():
        low = x.mean((2, 3), keepdim=True).expand_as(x)
        for band, version in {"": x, "_low": low, "_high": x - low + 128 / 255}.items():
            assert getattr(first, f"{name}{band}_accuracy") == pytest.approx(right(model, version, Y).float().mean())
    energy = (dctn(model.weight.detach().sign().view(3, 8, 8).numpy(), axes=(1, 2), norm="ortho") ** 2).sum(0) / 192
    assert wider.energy[:4] == pytest.approx([energy[0, 0], energy[0, 1], energy[1, 0], energy[2, 0]], abs=1e-5)


def test_the_two_bands_add_up_to_an_image_of_any_size():
    x = 0.5 + (mid_grey(2, (1, 13, 20))[0] - 0.5) / 2
    low, high = reconstructions(x, 10)
    assert torch.allclose(low + high - 128 / 255, x, atol=1e-6) and (low - x).abs().max() > 0.05


def test_a_masked_model_is_suspect():
    (row,) = robench.spectrum(Rounding(), view="frequency", **COMMON)
    assert row.verdict == "suspect"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer": "body.3"}, "unknown layer of Sequential"),
        ({"layer": "unused"}, "does not run"),
        ({"layer": "nope", "view": "layers"}, "unknown layer"),
        ({"samples": 3}, "at least 10 images"),
        ({"view": "frequency", "cutoff": 64}, "from 1 to 63"),
        ({"cutoff": 3}, "--view frequency"),
        ({"view": "feature"}, "did you mean 'features'"),
    ],
)
def test_mistakes_are_named_before_any_attack(options, cause, monkeypatch):
    monkeypatch.setattr(Chunk, "run", None)
    with pytest.raises(robench.InputError, match=cause):
        robench.spectrum([Functional(), network()], **COMMON | options)


def test_the_command(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import linear\ndef a(): return linear.Linear(1)\ndef b(): return linear.Linear(2)"
    )
    models = f"{tmp_path}/net.py:a,{tmp_path}/net.py:b"
    common = "spectrum", "--model", models, "--dataset", saved(tmp_path, X, Y), "--steps", 2
    rows = cli(*common, "--format", "json").rows
    assert [(row["attack"], row["eps"]) for row in rows] == [(name, 4 / 255) for name in ("fgsm", "pgd", "cw")] * 2
    assert all(row["eigenvalues"][0] == 1 and row["pc_id"] > 1 and row["variation"] for row in rows)
    page = cli(*common, "--view", "all", "--attack", "pgd", "--format", "html").out
    assert page.count("<table>") == 3 and page.count("<img") == 1

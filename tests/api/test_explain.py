import base64
import io

import numpy as np
import pytest
import torch
import torchscript
from linear import Linear, as_dataset, mid_grey, saved, worst_examples
from PIL import Image
from torch import nn

import robench

X, Y = mid_grey(40)
SHUFFLED = np.r_[0, 1 + np.random.RandomState(0).permutation(39)]  # so that a subset is the first images
X, Y = X[SHUFFLED], Y[SHUFFLED]
COMMON = {"dataset": as_dataset(X, Y), "eps": 0.1, "steps": 8, "allow_low_accuracy": True}


def pooling():
    """With average pooling and a linear head, Grad-CAM is the class's weighted sum of the maps."""
    torch.manual_seed(0)
    maps = nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True), nn.Conv2d(6, 6, 3), nn.ReLU(inplace=True)
    return nn.Sequential(*maps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)).eval()


class Tokens(nn.Module):
    """Classifies from a first token that sums the patches, so the last stage's own patches matter to nothing."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Conv2d(3, 6, 2, 2), nn.LayerNorm(6), nn.Linear(6, 2)

    def forward(self, x):
        patches = self.embed(x).flatten(2).mT
        return self.head(self.norm(torch.cat([patches.sum(1, keepdim=True), patches], 1))[:, 0])


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))).transpose(2, 0, 1) / 255


def test_maps_are_class_activation_maps_of_the_examples_from_the_source():
    model, source = pooling(), Linear(1)
    rows = robench.explain(model, source=source, **COMMON)
    assert [(row.image, row.eps, row.source) for row in rows] == [
        (at, eps, "Linear") for at in range(4) for eps in (0, 0.1)
    ]
    for row in rows:
        x = worst_examples(source, X, Y, row.eps)[row.image]
        predicted = int(model(x[None]).argmax())
        heat = torch.einsum("c,chw->hw", model[-1].weight[predicted], model[:4](x)).relu().detach()
        assert (row.prediction, row.correct, row.layer) == (str(predicted), predicted == Y[row.image], "3")
        assert np.allclose(row.cam, (heat / heat.max()).nan_to_num(0), atol=1e-3)
        assert np.allclose(pixels(row.picture), x, atol=1 / 255)
        assert np.allclose(pixels(row.perturbation), 0.5 + 5 * (x - X[row.image]), atol=1 / 255)
    assert any(np.any(row.cam) for row in rows)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "layer", "side"),
    [
        (lambda: torchscript.script(pooling()), "last-convolution", 4),
        (Tokens, "embed", 4),
        (Linear, "input gradient", 8),
    ],
)
def test_every_kind_of_model_gets_a_map(build, layer, side):
    torch.manual_seed(0)
    rows = robench.explain(build(), **COMMON)
    assert {(row.layer, np.shape(row.cam)) for row in rows} == {(layer, (side, side))}
    assert max(np.max(row.cam) for row in rows) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"layer": "nope"}, "unknown layer"), ({"layer": "6"}, "no feature maps"), ({"samples": 500}, "at most 64")],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(robench.InputError, match=cause):
        robench.explain(pooling(), **COMMON | options)


def test_a_layer_without_maps_is_refused_before_any_attack(tmp_path):
    (tmp_path / "never.py").write_text("def attack(model, x, y, eps): raise AssertionError")
    with pytest.raises(robench.InputError, match="no feature maps"):
        robench.explain(pooling(), **COMMON | {"layer": "6", "attack": f"{tmp_path / 'never.py'}:attack"})


def test_the_command(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import linear\ndef a(): return linear.Linear(1)\ndef b(): return linear.Linear(2)"
    )
    models, grid = f"{tmp_path}/net.py:a,{tmp_path}/net.py:b", tmp_path / "grid.png"
    common = "explain", "--model", models, "--dataset", saved(tmp_path, X, Y), "--samples", 1, "--eps", "0.01,0.2"
    rows = cli(*common, "--format", "json", "--plot", grid).rows
    assert [row["correct"] for row in rows] == [True, True, False] * 2
    assert all(row["source"] == row["model"] for row in rows) and Image.open(grid).width > 500

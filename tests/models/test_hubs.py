import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torchscript
from PIL import Image
from torch import nn
from toys import accuracy, everything, save_picture, stripe_reader, striped

import robench
from robench import InputError
from robench.data.transform import ImageTransform
from robench.loading.model_and_data import load_model_and_data
from robench.runtime.working_copy import working_copy

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

FACTORY = """
import argparse
from toys import stripe_reader
from {parts} import CLASSES
argparse.ArgumentParser().parse_args()
print("chatter")
def build():
    return stripe_reader(CLASSES)
def needs(depth): ...
def nothing(): ...
"""


def project(folder, classes=3, parts="parts"):
    folder.mkdir(exist_ok=True)
    (folder / "parts.py").write_text(f"CLASSES = {classes}")
    (folder / "nets.py").write_text(FACTORY.format(parts=parts))
    return f"{folder}/nets.py"


def test_factory_files_keep_their_own_neighbours(tmp_path, capsys):
    path = sys.path[:]
    for name, classes in {"one": 3, "other": 5}.items():
        loaded = load_model_and_data(f"{project(tmp_path / name, classes)}:build", dataset=striped())
        assert loaded.classifier(everything(loaded.images)).shape == (60, classes)
    assert sys.path == path
    assert not capsys.readouterr().out


def test_a_factory_in_a_package(tmp_path, monkeypatch):
    project(tmp_path / "my_package", parts=".parts")
    (tmp_path / "my_package/__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    for spec in ("my_package.nets:build", "my_package/nets.py:build"):
        assert accuracy(load_model_and_data(spec, dataset=striped())) == 1


def test_checksum_follows_the_source(tmp_path):
    def checksum():
        return load_model_and_data(f"{tmp_path}/nets.py:build", dataset=striped()).source_checksum

    project(tmp_path)
    first = checksum()
    assert checksum() == first
    (tmp_path / "parts.py").write_text("CLASSES = 3\nSOMETHING = 1")
    assert checksum() != first


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("{file}:biuld", "did you mean 'build'"),
        ("{file}:needs", "needs:depth=VALUE"),
        ("{file}:nothing", "returned NoneType"),
        ("{file}", ".py:NAME"),
        ("absent.py:build", "does not exist"),
        ("absent.pt", "does not exist"),
        ("absent.module:build", "No module named"),
        ("torchvision:resnet81", "did you mean"),
    ],
)
def test_bad_models(tmp_path, spec, cause):
    with pytest.raises(InputError, match=cause):
        load_model_and_data(spec.format(file=project(tmp_path)), dataset=striped())


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm2d(3), stripe_reader())


def exported(model, path, batch, **options):
    torch.export.save(torch.export.export(model, (torch.rand(batch, 3, 12, 12),), **options), path)


SAVERS = {
    "script.pt": lambda model, path: torchscript.script(model.train()).save(path),
    "trace.ts": lambda model, path: torchscript.trace(model, torch.rand(1, 3, 12, 12)).save(path),
    "frozen.pt": lambda model, path: torchscript.freeze(torchscript.script(model)).save(path),
    "one.pt2": lambda model, path: exported(model, path, 1),
    "four.pt2": lambda model, path: exported(model, path, 4),
    "any.pt2": lambda model, path: exported(model, path, 4, dynamic_shapes=[{0: torch.export.Dim("n", max=8)}]),
}


@pytest.mark.parametrize("name", SAVERS)
def test_model_files_give_the_models_scores_and_gradients(tmp_path, name):
    model = with_batch_norm().eval()
    SAVERS[name](model, tmp_path / name)
    loaded = load_model_and_data(tmp_path / name, dataset=striped())
    with working_copy(loaded.classifier, torch.device("cpu")) as twin:
        for count in (1, 11):
            x = torch.rand(count, 3, 12, 12, requires_grad=True)
            ours, theirs = twin(x), model.eval()(x)
            assert torch.allclose(ours, theirs)
            assert torch.allclose(*(torch.autograd.grad(scores[:, 1].sum(), x)[0] for scores in (ours, theirs)))
    assert load_model_and_data(tmp_path / name, dataset=striped()).checksum == loaded.checksum
    model[0].weight.data *= 2
    SAVERS[name](model, tmp_path / name)
    assert load_model_and_data(tmp_path / name, dataset=striped()).checksum != loaded.checksum


@pytest.mark.parametrize("name", ["trace.ts", "four.pt2"])
def test_a_model_captured_in_training_mode_is_refused(tmp_path, name):
    SAVERS[name](with_batch_norm(), tmp_path / name)
    with pytest.raises(InputError, match="training mode"):
        load_model_and_data(tmp_path / name, dataset=striped())


@pytest.fixture
def photo(tmp_path):
    """A folder with one English springer, ImageNet's class 217. Its shape makes the rounding of a crop matter."""
    small = np.random.default_rng(0).integers(0, 255, (15, 20, 3), np.uint8)
    picture = Image.fromarray(small).resize((412, 300), Image.Resampling.BICUBIC)
    save_picture(tmp_path / "photos/n02102040/a.png", picture)
    return picture


def assert_preprocessed_as(loaded, expected):
    given = loaded.classifier.prepare(everything(loaded.images))[0]
    assert ((given - expected) * loaded.classifier.std).abs().max() < 2.1 / 255


def test_timm(tmp_path, photo):
    import timm

    network = timm.create_model("test_convnext.r160_in1k")
    torch.save({"state_dict_ema": network.state_dict()}, tmp_path / "w.pth")
    loaded = load_model_and_data(
        "timm:test_convnext.r160_in1k", weights=tmp_path / "w.pth", dataset=tmp_path / "photos"
    )
    assert_preprocessed_as(loaded, timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo))
    assert loaded.images.labels.tolist() == [217]
    assert loaded.images.transform == ImageTransform(
        (160, 160), 3, 0.95, "bicubic"
    )  # as in results that are already stored
    assert loaded.images.classes[217].startswith("English springer")


def test_torchvision(tmp_path, photo, monkeypatch):
    from torchvision import models

    state = models.squeezenet1_1().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    loaded = load_model_and_data("torchvision:squeezenet1_1", dataset=tmp_path / "photos")
    assert_preprocessed_as(loaded, models.SqueezeNet1_1_Weights.DEFAULT.transforms()(photo))
    assert loaded.images.classes[loaded.images.labels[0]] == "English springer"
    assert torch.equal(loaded.classifier.network.features[0].weight, state["features.0.weight"])


@pytest.mark.parametrize(("mode", "share"), [("squash", 0.9), ("center", 1.15)])
def test_timms_other_crops_also_once_registered(tmp_path, photo, monkeypatch, mode, share):
    import timm

    name = "test_convnext.r160_in1k"
    monkeypatch.setattr(
        timm, "create_model", partial(timm.create_model, pretrained_cfg_overlay={"crop_mode": mode, "crop_pct": share})
    )
    network = timm.create_model(name)
    torch.save(network.state_dict(), tmp_path / "w.pth")
    source = {"weights": tmp_path / "w.pth", "dataset": tmp_path / "photos"}
    robench.add_model("mine", f"timm:{name}", **source)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_preprocessed_as(load_model_and_data("mine"), transform(photo))
    images = load_model_and_data("mine").images
    assert images.fingerprint != replace(images, transform=images.transform.plain()).fingerprint
    stretched = everything(load_model_and_data("mine", crop="none").images)[0].permute(1, 2, 0).numpy() * 255
    assert np.abs(stretched - photo.resize((160, 160), Image.Resampling.BICUBIC)).max() < 2.1


def test_googlenet_with_a_checkpoint_is_what_torchvision_builds_for_its_own(tmp_path, photo, monkeypatch):
    from torchvision import models

    state = models.googlenet(init_weights=False).state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    theirs, x = models.googlenet(weights="DEFAULT").eval(), 100 * torch.randn(1, 3, 32, 32)
    for saved in (state, theirs.state_dict()):  # with auxiliary heads, and without
        torch.save(saved, tmp_path / "w.pth")
        loaded = load_model_and_data(
            "torchvision:googlenet", weights=tmp_path / "w.pth", dataset=tmp_path / "photos", image_size=32
        )
        assert torch.equal(loaded.classifier.network.eval()(x), theirs(x))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DeiT", {"size": 64, "crop_size": 56}),
        ("Levit", {"size": {"shortest_edge": 56}, "crop_size": 56}),
        ("Perceiver", {"size": 56, "crop_size": 64}),
        ("MobileViT", {"size": {"shortest_edge": 64}, "crop_size": 56}),
        ("ViT", {"size": 56}),
    ],
)
def test_hugging_face_scores_are_the_librarys(tmp_path, photo, kind, settings):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    network = transformers.ResNetForImageClassification(config).eval()
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    network.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    loaded = load_model_and_data(f"hf:{tmp_path}/model", dataset=(np.array(photo)[None], [1]))
    expected = network(**processor(photo, return_tensors="pt")).logits
    assert torch.allclose(loaded.classifier(everything(loaded.images)), expected, atol=1e-5)
    assert (loaded.images.transform == ImageTransform((56, 56), 3, 0)) == (kind == "ViT")


def test_hugging_face(tmp_path, photo, capsys):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "other", 1: "dog, n02102040"}
    )
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, image_mean=[0.1, 0.2, 0.3])
    for name, kind in {
        "whole": transformers.ResNetForImageClassification,
        "headless": transformers.ResNetModel,
    }.items():
        kind(config).save_pretrained(tmp_path / name)
        processor.save_pretrained(tmp_path / name)
    capsys.readouterr()
    loaded = load_model_and_data(f"hf:{tmp_path}/whole", dataset=tmp_path / "photos")
    assert capsys.readouterr() == ("", "")
    assert_preprocessed_as(loaded, processor(photo, return_tensors="pt")["pixel_values"][0])
    assert loaded.images.labels.tolist() == [1]
    with pytest.raises(InputError, match="not a trained classifier"):
        load_model_and_data(f"hf:{tmp_path}/headless", dataset=tmp_path / "photos")


@pytest.mark.parametrize(("module", "extra"), [("timm", "timm"), ("transformers", "hf")])
def test_a_missing_extra_gets_an_install_hint(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'robench\[{extra}\]'"):
        load_model_and_data(f"{extra}:anything")

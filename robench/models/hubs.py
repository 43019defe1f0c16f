"""Published models, with their own preprocessing and class names: `timm:NAME`, `hf:REPO` and the other HUBS."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from robench.data.transform import ImageTransform, hub_transform
from robench.errors import InputError, blaming, unknown_name
from robench.extras import import_extra
from robench.models.classifier import Classifier
from robench.models.robustbench.load import load_robustbench
from robench.models.weights import Checkpoint

Published = tuple[Classifier, ImageTransform]

_GEOMETRY = ("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct")


def load_published(spec: str, checkpoint: Checkpoint | None) -> Published:
    """With a checkpoint, its weights take the place of the published ones."""
    hub, _, name = spec.partition(":")
    with blaming(f"cannot load {spec}"), redirect_stdout(sys.stderr):
        return HUBS[hub](name, checkpoint)


def _interpolation(name: str) -> str:
    return "bilinear" if name.lower() in ("bilinear", "nearest") else "bicubic"


def _timm(name: str, checkpoint: Checkpoint | None) -> Published:
    timm = import_extra("timm", "timm")
    if "/" in name and ":" not in name:
        name = name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_models())

    def build(classes: int | None = None, channels: int | None = None) -> nn.Module:
        return timm.create_model(name, pretrained=not checkpoint, num_classes=classes, in_chans=channels)

    network: Any = checkpoint.built(build) if checkpoint else build()
    if not network.num_classes:
        raise InputError(f"timm:{name} has no classification head")
    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    channels = getattr(network, "in_chans", channels)
    mean, std = (
        values if len(values) == channels else [sum(values) / len(values)] for values in (config["mean"], config["std"])
    )
    crop = 0 if config["crop_mode"] == "squash" else min(config["crop_pct"], 1)
    nearest = ImageTransform((height, width), channels, crop, _interpolation(config["interpolation"]))
    transform = timm.data.create_transform(**config | {"mean": mean, "std": std})
    settings = [config[key] for key in ("crop_mode", "crop_pct", "interpolation")]
    classifier = Classifier(network, mean=mean, std=std, classes=_timm_classes(timm, network))
    return classifier, hub_transform(nearest, f"timm {settings}", transform, mean, std)


def _timm_classes(timm: Any, network: Any) -> list[str] | None:
    names = network.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        # ImageNet-1k's WordNet ids are known to robench; a larger head has to carry its own.
        names = [
            info.label_name_to_description(wnid) + (f", {wnid}" if subset != "imagenet-1k" else "")
            for wnid in info.label_names()
        ]
    return list(names) if names and len(names) == network.num_classes else None


def _torchvision(name: str, checkpoint: Checkpoint | None) -> Published:
    from torchvision import models

    name, _, version = name.lower().partition(".")
    if name not in models.list_models(models):
        raise unknown_name("torchvision model", name, models.list_models(models))
    versions = models.get_model_weights(name).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise unknown_name(f"version of {name}", version, versions)
    names: list[str] = weights.meta["categories"]
    steps = weights.transforms()
    side = steps.crop_size[0]
    # What torchvision sets only when it loads the published weights itself. Auxiliary heads serve only in training.
    settings: dict[str, Any] = {"image_size": side} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        settings = {"transform_input": True, "aux_logits": False, "init_weights": False}

    def build(classes: int | None = None, channels: int | None = None) -> nn.Module:
        nonlocal names
        names = [] if classes else names
        return models.get_model(name, num_classes=classes or len(names), **settings)

    network = checkpoint.built(build) if checkpoint else models.get_model(name, weights=weights, progress=False)
    crop = min(side / steps.resize_size[0], 1)
    nearest = ImageTransform((side, side), 3, crop, _interpolation(steps.interpolation.value))
    method = f"torchvision {steps.resize_size} {steps.interpolation.value}"
    classifier = Classifier(network, mean=steps.mean, std=steps.std, classes=names or None)
    return classifier, hub_transform(nearest, method, steps, steps.mean, steps.std)


class _BlueFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.flip(1)


def _hugging_face(repo: str, checkpoint: Checkpoint | None) -> Published:
    transformers = import_extra("transformers", "hf")
    with _quiet(transformers.utils.logging):
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            repo, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(repo, trust_remote_code=False)
    if checkpoint:
        checkpoint.load_into(network)
    elif missing := sorted(report["missing_keys"]):
        raise InputError(f"hf:{repo} is not a trained classifier: it has no weights for {', '.join(missing[:3])}")
    names = [network.config.id2label[index] for index in range(network.config.num_labels)]
    # Processors scale pixels in many ways, so the scaling is read off what becomes of black and white.
    mode = "L" if getattr(network.config, "num_channels", 3) == 1 else "RGB"
    transform = partial(_processed, processor)
    pixels = torch.stack([transform(Image.new(mode, (256, 256), colour)) for colour in ("black", "white")]).double()
    _, channels, height, width = pixels.shape
    black, white = pixels[:, :, height // 2, width // 2]
    if getattr(processor, "do_flip_channel_order", False):
        network = nn.Sequential(_BlueFirst(), network)
    scale = 1 / (white - black)
    mean, std = (-black * scale).tolist(), scale.tolist()
    resample = Image.Resampling(getattr(processor, "resample", None) or Image.Resampling.BILINEAR)
    crop = _hugging_face_crop(processor, height)
    nearest = ImageTransform((height, width), channels, crop, _interpolation(resample.name))
    saved = json.loads(processor.to_json_string())
    settings = [saved.get(key) for key in _GEOMETRY]
    method = f"hf {type(processor).__name__.partition('Image')[0]} {settings}"
    classifier = Classifier(network, mean=mean, std=std, classes=names if len(names) > 1 else None)
    return classifier, hub_transform(nearest, method, transform, mean, std)


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    """With red first."""
    pixels = processor(images=picture, return_tensors="pt")["pixel_values"][0]
    return pixels.flip(0) if getattr(processor, "do_flip_channel_order", False) else pixels


def _hugging_face_crop(processor: Any, side: int) -> float:
    size = dict(getattr(processor, "size", None) or {})
    if getattr(processor, "crop_pct", None):
        return processor.crop_pct if side < 384 else 0  # from that size on, ConvNeXt's processor stretches
    if getattr(processor, "do_center_crop", False):
        return min(side / (size.get("shortest_edge") or size.get("height") or side), 1)
    return 1 if size.get("shortest_edge") else 0


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


HUBS = {"timm": _timm, "hf": _hugging_face, "torchvision": _torchvision, "robustbench": load_robustbench}

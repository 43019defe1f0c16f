"""The built-in architectures, by name. A name may carry options, as in `substitution:beta=1/4,frequencies=highest`.

Each is a function of a `Task`, whose keyword-only parameters are its options.
"""

import inspect
import re
from collections.abc import Callable

import torch
from torch import nn

from robench.errors import InputError, blaming, unknown_name
from robench.extras import import_quickly
from robench.models.architectures.network import Network, Task
from robench.models.dct import require_whole_blocks
from robench.models.factories import build_from_factory, is_own_code, use_own_code
from robench.quantities import listed, parse_number

_FROM_TORCHVISION = ("vgg11", "efficientnet", "densenet")
_PLAIN = ("vgg11", "resnet18", "efficientnet", "densenet")
_ON_BLOCKS = (*(f"sf-{name}" for name in _PLAIN), "c88-resnet18", "interpolation", "substitution")
_BACKBONES = (*_PLAIN, *_ON_BLOCKS)
ARCHITECTURES = (*_BACKBONES, "cifar-resnet18", "preact-resnet18", "wideresnet", "small-cnn")

_WIDERESNET = re.compile(r"(?:wrn|wideresnet)-?(\d+)-(\d+)")


def is_architecture(name: str) -> bool:
    return _split(name)[0] in ARCHITECTURES


def is_backbone(name: str) -> bool:
    """Whether it is one of the SF-CNN paper's networks, which are made for large images."""
    return _split(name)[0] in _BACKBONES


def takes_raw_pixels(name: str) -> bool:
    """The SF layer and its mixtures scale pixels themselves, so these networks need no normalisation."""
    return _split(name)[0] in _ON_BLOCKS


def check_architecture(name: str) -> str:
    """Fails on an unknown name or option, without building anything. Returns a digest of the user's code, if any."""
    if is_own_code(name):
        return use_own_code(name)[1]
    _builder(name)
    return ""


def build_architecture(name: str, *, classes: int, channels: int, size: int | tuple[int, int]) -> Network:
    """A network with fresh weights, drawn from torch's global generator."""
    height, width = (size, size) if isinstance(size, int) else size
    task = Task(classes, channels, (height, width))
    if is_own_code(name):
        return _own_network(name, task)
    build, settings = _builder(name)
    if takes_raw_pixels(name):
        require_whole_blocks(height, width)
    return build(task, **settings)


def _split(name: str) -> tuple[str, dict[str, float | str]]:
    family, _, text = name.strip().lower().partition(":")
    family = family.replace("_", "-")
    pairs = (part.partition("=") for part in listed(text))
    options: dict[str, float | str] = {key.strip(): value.strip() for key, _, value in pairs}
    if sizes := _WIDERESNET.fullmatch(family):
        return "wideresnet", {"depth": sizes[1], "width": sizes[2]} | options
    return family, options


def _builder(name: str) -> tuple[Callable[..., Network], dict[str, float | str]]:
    family, settings = _split(name)
    if family not in ARCHITECTURES:
        raise unknown_name("architecture", family, ARCHITECTURES)
    # Only `backbones` needs torchvision, which takes a second to import.
    module_name = "backbones" if family.removeprefix("sf-") in _FROM_TORCHVISION else "resnets"
    module = import_quickly(f"{__name__}.{module_name}")
    build = getattr(module, family.replace("-", "_"))
    signature = inspect.getfullargspec(build)
    kinds = {option: signature.annotations[option] for option in signature.kwonlyargs}
    for key, value in settings.items():
        if key not in kinds:
            raise unknown_name(f"{family} option", key, kinds)
        if kinds[key] is not str:
            number = parse_number(value, key)
            if kinds[key](number) != number:
                raise InputError(f"{key} must be a whole number, not {value}")
            settings[key] = kinds[key](number)
    return build, settings


def _own_network(spec: str, task: Task) -> Network:
    """From `file.py:function`. Layers keep their names, so the weights also load into what the function returns."""
    network = build_from_factory(spec, task)[0]
    if not isinstance(network, Network):
        network = _as_network(spec, network)
    x = torch.zeros(2, task.channels, *task.size)
    with blaming(f"{spec} cannot take images of {'×'.join(map(str, x.shape[1:]))}"), torch.no_grad():
        shape = tuple(network.eval()(x).shape)
    if shape != (len(x), task.classes):
        raise InputError(f"{spec} gives 2 images scores of shape {shape}, but there are {task.classes} classes")
    return network.train()


def _as_network(spec: str, layers: nn.Module) -> Network:
    if type(layers).forward is not nn.Sequential.forward or not isinstance(layers[-1], nn.Linear):  # type: ignore[index]
        raise InputError(f"{spec} must return an nn.Sequential that ends in an nn.Linear: Sequential(body, head)")
    named = {name: layer for name, layer in layers._modules.items() if layer is not None}
    return Network({name: name for name in [*named][:-1] if [*named[name].parameters()]}, **named)

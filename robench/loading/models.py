"""From whatever a user gives as a model to a Classifier."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robench import progress
from robench.data.images import ImageSet
from robench.data.transform import ImageTransform
from robench.errors import InputError, blaming
from robench.files import PathLike
from robench.loading.robustbench import entry_for
from robench.models.architectures import build_architecture, check_architecture, is_architecture
from robench.models.classifier import Classifier, Function
from robench.models.exported import load_model_file
from robench.models.factories import (
    absolute_spec,
    build_from_factory,
    call_factory,
    is_own_code,
    split_spec,
    wrapping_hint,
)
from robench.models.hubs import HUBS, load_published
from robench.models.onnx_file import is_onnx
from robench.models.onnx_network import OnnxNetwork, load_onnx
from robench.models.weights import Checkpoint
from robench.registry import Card, store
from robench.results.attack import with_weights_name
from robench.runtime.references import reachable
from robench.runtime.working_copy import duplicate

Model = PathLike | nn.Module | Callable[[Tensor], Any] | Callable[[], Callable[[Tensor], Any]] | None
"""What `--model` takes, a module or a function of images, a factory of either, or None with `arch` and `weights`."""

MODEL_SUFFIXES = (
    *(".pt", ".pt2", ".pth", ".th", ".ts", ".jit", ".torchscript", ".ckpt", ".safetensors", ".bin", ".tar"),
    ".onnx",
)
RESNET18S = ("resnet18", "cifar-resnet18", "preact-resnet18")
"""Three networks that people all call ResNet-18."""


@dataclass
class LoadedModel:
    name: str
    classifier: Classifier
    spec: str | None = None
    """What finds the model again from any folder. None for one in memory."""
    transform: ImageTransform = field(default_factory=ImageTransform)
    """The input that the model says it takes."""
    card: Card | None = None
    declared: bool = False
    """Whether the normalisation came with the model, so that there is no reason to doubt it."""
    code: str = ""
    """A digest of the source files that built it."""
    own_preprocessing: dict[str, Any] = field(default_factory=dict)
    """What it would have if no option were given."""


def load_model(
    model: Model, given: dict[str, Any], images: Callable[[], ImageSet], device: torch.device
) -> LoadedModel:
    """`given` comes from `checked_options`. Only a built-in architecture calls `images`, for its input shape."""
    arch, weights = given.get("arch"), given.get("weights")
    spec = os.fspath(model).strip() if isinstance(model, str | os.PathLike) else None
    if entry := entry_for(spec, given):
        spec = entry.spec
    if arch and spec and not weights and is_file_name(spec):
        model, weights = None, spec
    elif spec and weights and is_architecture(spec) and not arch:
        model, arch = None, spec
    if weights and is_onnx(weights):
        raise InputError(f"{weights} is a whole model: give it as --model, with no --arch or --weights")
    if "weights_key" in given and not weights:
        raise InputError("--weights-key chooses within a checkpoint, so it needs --weights")
    checkpoint = Checkpoint(Path(weights).expanduser(), given.get("weights_key")) if weights else None
    if arch and model is not None:
        raise InputError("--arch and --model each say what the network is: give one of them")
    if model is None:
        loaded = _built_in(arch, checkpoint, images)
        loaded.spec = spec and (str(Path(spec).expanduser().resolve()) if is_file_name(spec) else spec)
    elif spec is not None and spec.partition(":")[0] in HUBS and ":" in spec:
        classifier, transform = load_published(spec, checkpoint)
        loaded = LoadedModel(spec, classifier, spec, transform, declared=not checkpoint)
    else:
        loaded = _in_memory(model, bool(checkpoint)) if spec is None else _named(spec, given, device)
        if checkpoint and isinstance(loaded.classifier.network, Function):
            raise InputError(f"--weights needs a torch.nn.Module to load into, and {loaded.name} is a plain function")
        if checkpoint and isinstance(loaded.classifier.network, OnnxNetwork):
            raise InputError(f"--weights cannot be loaded into {loaded.name}: an ONNX model holds its own")
        if checkpoint:
            checkpoint.load_into(loaded.classifier.network)
    loaded.name = with_weights_name(loaded.name, weights)
    _set_preprocessing(loaded, checkpoint, given)
    if "crop" in given or tuple(given.get("image_size", ())) not in ((), loaded.transform.size):
        loaded.transform = loaded.transform.plain()
    return loaded


def is_file_name(spec: str) -> bool:
    if split_spec(spec)[2] and is_own_code(spec):  # the last argument may be a file name
        return False
    return spec.lower().endswith(MODEL_SUFFIXES) or ("@" not in spec and ":" not in spec[2:] and os.sep in spec)


def _built_in(arch: str | None, checkpoint: Checkpoint | None, images: Callable[[], ImageSet]) -> LoadedModel:
    if not arch:
        raise InputError(
            "name a model with --model, or give --arch and --weights. "
            "To repeat a run of a Python object, pass it again: `**row.repeat | {'model': model}`"
        )
    check_architecture(arch)
    if not checkpoint:
        raise InputError(f"--arch {arch} needs --weights; `robench train --arch {arch}` makes some")
    data = images()

    def network(name: str) -> nn.Module:
        channels, height, width = data.shape
        build = partial(build_architecture, name, classes=data.class_count, channels=channels, size=(height, width))
        return checkpoint.built(build)

    try:
        return LoadedModel(arch, Classifier(network(arch)))
    except InputError as error:
        for other in RESNET18S if arch in RESNET18S else ():
            with suppress(InputError):
                network(other)
                error = InputError(f"{error}. It does fit --arch {other}")
        raise error from None


def _in_memory(model: Any, will_change: bool) -> LoadedModel:
    if not callable(model):
        kind = type(model).__name__
        raise InputError(f"a model is a torch.nn.Module, a function or a name, not {kind}{wrapping_hint(model)}")
    network = call_factory(model, "the factory")
    network = _own_copy(network) if will_change else network
    classifier = _as_classifier(network)
    named = network.function if isinstance(network, Function) else classifier.network
    return LoadedModel(getattr(named, "__name__", type(named).__name__).strip("<>"), classifier)


def _own_copy(network: nn.Module) -> nn.Module:
    """One that uses no weights of the caller's, or else those would be evaluated in place of the given ones."""
    with blaming("the model cannot be copied, so load its weights yourself"):
        twin = duplicate(network)
    parts = {id(part) for part in reachable(network, through_code=False) if isinstance(part, nn.Module | dict | list)}
    if parts & {*map(id, reachable(twin))}:
        raise InputError("a copy of the model would still use the original, so load its weights yourself")
    return twin


def _as_classifier(network: nn.Module) -> Classifier:
    """Always a new one, since the checks adjust it. robench spreads and compiles the work by itself."""
    if any(type(child) in weakref.ProxyTypes for module in network.modules() for child in module._modules.values()):
        raise InputError("a submodule is a weakref.proxy, which PyTorch's eval() and to() fail on: use weakref.ref")
    if network._forward_hooks or network._forward_pre_hooks:
        return Classifier(network)
    if type(network) in (nn.DataParallel, nn.parallel.DistributedDataParallel) and "forward" not in vars(network):
        return _as_classifier(network.get_submodule("module"))
    # torch.compile's wrapper is dropped too, unless its forward has been replaced.
    compiled = getattr(network, "_orig_mod", None)
    if isinstance(compiled, nn.Module) and hasattr(network.forward, "_torchdynamo_orig_callable"):
        return _as_classifier(compiled)
    return network.preprocessing_with() if isinstance(network, Classifier) else Classifier(network)


def _named(spec: str, given: dict[str, Any], device: torch.device) -> LoadedModel:
    is_code = spec.endswith(".py") or split_spec(spec)[0].endswith(".py")
    if is_file_name(spec) and not is_code and "@" not in spec:
        if is_onnx(spec):
            path = Path(spec).expanduser().absolute()  # a link's target, as in a download cache, may have no suffix
            classifier, transform = load_onnx(path, given.get("layout"))
            return LoadedModel(spec, classifier, str(path), transform)
        path = Path(spec).expanduser().resolve()
        network, transform = load_model_file(path, device, given.get("layout", "nchw"))
        return LoadedModel(spec, Classifier(network), str(path), transform)
    if is_code or ":" in spec:
        network, code = build_from_factory(spec)
        return LoadedModel(spec, _as_classifier(network), absolute_spec(spec), code=code)
    from robench.loading.registered import load_registered

    if spec.partition("=")[0].isidentifier() and "=" in spec and spec.partition("@")[0] not in store.names():
        raise InputError(f"no model is called {spec}. A factory's arguments have colons between them, not commas")
    card, classifier, transform = load_registered(
        spec, given.get("dataset"), data_root=given["data_root"], device=device
    )
    return LoadedModel(card.name, classifier, f"{card.name}@{card.dataset}", transform, card, declared=True)


def _set_preprocessing(loaded: LoadedModel, checkpoint: Checkpoint | None, given: dict[str, Any]) -> None:
    """Each setting is applied only once: the user's, else the checkpoint's, else the model's own."""
    changes = {key: given[key] for key in loaded.classifier.preprocessing if key in given}
    if checkpoint and checkpoint.normalisation:
        mean, std = checkpoint.normalisation
        loaded.classifier, loaded.declared = loaded.classifier.preprocessing_with(mean=mean, std=std), False
        if not changes.keys() >= {"mean", "std"}:
            progress.say(f"Taking the normalisation that is saved in {checkpoint.path.name}.")
    loaded.own_preprocessing = loaded.classifier.preprocessing
    if changes:
        loaded.classifier, loaded.declared = loaded.classifier.preprocessing_with(**changes), False

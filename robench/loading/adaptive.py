"""The options by which users adapt an attack to their defence, without writing one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from robench.attacks.conversion import convert
from robench.attacks.masking.gradient_checks import gradient_or_none
from robench.attacks.masking.surrogates import Adaptive
from robench.errors import InputError, blaming, unknown_name
from robench.loading.model_and_data import ModelAndData
from robench.loading.model_check import checking_model
from robench.loading.models import Model, load_model
from robench.models.checksum import source_checksum
from robench.models.classifier import Access, Classifier
from robench.models.factories import absolute_spec, use_own_code
from robench.quantities import listed, positive_count
from robench.runtime.seeding import seeded

IDENTITY = "identity"

Approximation = str | Callable[[Tensor], Tensor]


class AdaptiveOptions(TypedDict, total=False):
    """Each is the option of the same name on the command line. None means not given."""

    surrogate: Model
    bpda: str | Sequence[str] | Mapping[str, Approximation] | None
    eot_samples: int | None
    reject_class: int | str | None


def parse_bpda(bpda: str | Sequence[str] | Mapping[str, Approximation] | None) -> dict[str, Approximation]:
    """From `NAME` and `NAME=file.py:function`."""
    if isinstance(bpda, Mapping):
        return dict(bpda)
    pairs = (str(item).partition("=") for item in listed(bpda))
    return {name.strip(): function.strip() or IDENTITY for name, _, function in pairs}


def adapted(loaded: ModelAndData, options: AdaptiveOptions, device: torch.device) -> ModelAndData:
    """`loaded` with what `options` add to it. Its `origin` repeats them."""
    origin, reject = dict(loaded.origin), None
    if (given := options.get("reject_class")) is not None:
        origin["reject_class"] = reject = _reject_class(loaded, given)
        # Its results do not compare with those of the same network with no reject class.
        checksum, source = (source_checksum(one, f"({reject},)") for one in (loaded.checksum, loaded.source_checksum))
        loaded = replace(loaded, checksum=checksum, source_checksum=source)
    if (eot_samples := options.get("eot_samples")) is not None:
        if loaded.check_queries:
            raise InputError("--eot-samples averages gradients, and there are none under --access")
        origin["eot_samples"] = eot_samples = positive_count(eot_samples, "eot-samples")
    surrogate = None
    if (model := options.get("surrogate")) is not None:
        surrogate, origin["surrogate"] = _surrogate(loaded, model, reject, device)
    if bpda := parse_bpda(options.get("bpda")):
        if loaded.access < Access.GRADIENTS:
            raise InputError(f"--bpda needs gradients, and the model offers only {loaded.access.name.lower()}")
        origin["bpda"] = {name: absolute_spec(one) if isinstance(one, str) else None for name, one in bpda.items()}
    approximations = {_submodule_name(loaded.classifier, name): _function(name, one) for name, one in bpda.items()}
    wanted = surrogate is not None or approximations or eot_samples
    adaptive = Adaptive(loaded.classifier, surrogate, approximations, eot_samples) if wanted else None
    return replace(loaded, origin=origin, adaptive=adaptive, reject_class=reject)


def _reject_class(loaded: ModelAndData, given: int | str) -> int:
    index = loaded.class_count - 1 if str(given).strip() == "-1" else loaded.class_index(given, "--reject-class")
    if (loaded.images.labels == index).any():
        raise InputError(
            f"--reject-class {given} is the label of some images of {loaded.images.name}: "
            f"it must be an extra output of the model, whose {loaded.class_count} classes count from 0"
        )
    if loaded.class_count < 3:
        raise InputError("--reject-class leaves this model only one class")
    return index


def _surrogate(loaded: ModelAndData, model: Model, reject: int | None, device: torch.device) -> tuple[Classifier, Any]:
    """It takes the model's normalisation unless it comes with its own. Also returns what loads it again."""
    data = {key: loaded.origin[key] for key in ("dataset", "data_root", "norm") if loaded.origin.get(key)}
    try:
        with seeded(0):
            substitute = load_model(model, data, lambda: loaded.images, device)
            surrogate = substitute.classifier
            if not substitute.declared and surrogate.normalisation == (None, None):
                surrogate = surrogate.preprocessing_with(**loaded.classifier.preprocessing)
            surrogate.size = surrogate.size or substitute.transform.size
            with checking_model(surrogate, loaded.images, device) as check:
                _, classes = check.fit(loaded.images, loaded.class_count)
                if loaded.check_queries:  # otherwise it is tried together with the model
                    _require_gradient(check.model, loaded.images.read([0, 0]).to(device))
    except InputError as error:
        raise InputError(f"--surrogate: {error}") from error
    if classes != loaded.class_count and not classes == reject == loaded.class_count - 1:
        raise InputError(f"--surrogate has {classes} classes, and the model has {loaded.class_count}")
    return surrogate, substitute.spec


def _require_gradient(surrogate: Classifier, x: Tensor) -> None:
    convert(surrogate, x.device)
    if gradient_or_none(surrogate, x, surrogate(x.clone()).argmax(1)) is None:
        raise InputError("it gives no gradient")


def _submodule_name(classifier: Classifier, name: str) -> str:
    modules = {key: module for key, module in classifier.network.named_modules(remove_duplicate=False) if key}
    if name not in modules:
        raise unknown_name("submodule for --bpda", name, modules)
    if isinstance(modules[name], torch.jit.ScriptModule):
        raise InputError(f"--bpda cannot reach {name}, which is TorchScript: use --surrogate")
    return f"network.{name}"


def _function(name: str, given: Approximation) -> Callable[[Tensor], Tensor]:
    if given == IDENTITY:
        return nn.Identity()
    if isinstance(given, str) and ":" not in given:
        raise InputError(f"--bpda {name}={given}: write {name} alone for the identity, or {name}=file.py:function")
    function = use_own_code(given)[0] if isinstance(given, str) else given
    if isinstance(function, type):
        with blaming(f"calling {given} with no arguments failed"):
            function = function()
    if not callable(function):
        raise InputError(f"--bpda {name} needs a function of one tensor, not {type(function).__name__}")
    return function

"""From an entry to its classifier, with the weights and the preprocessing that RobustBench evaluated."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from robench.data.published import PublishedEntry
from robench.data.transform import ImageTransform, hub_transform
from robench.errors import InputError
from robench.models.checkpoints import State
from robench.models.classifier import Classifier
from robench.models.robustbench import cifar, imagenet
from robench.models.robustbench.entries import choose_entry
from robench.models.robustbench.files import file_names, published_checkpoint
from robench.models.robustbench.layers import Ensemble
from robench.models.weights import Checkpoint

FAMILIES = cifar.FAMILIES | imagenet.FAMILIES


def load_robustbench(name: str, checkpoint: Checkpoint | None) -> tuple[Classifier, ImageTransform]:
    entry = choose_entry(name)
    family, names = FAMILIES[entry.network.split()[0]], _class_names(entry.dataset)
    stored = None
    if checkpoint:

        def build(classes: int | None = None, channels: int | None = None) -> nn.Module:
            nonlocal names
            count, names = classes or len(names), [] if classes else names
            return _joined([empty_network(entry, count) for _ in entry.weights])

        checkpoint.states = {path: family.converted(state) for path, state in checkpoint.states.items()}
        network = checkpoint.built(build)
    else:
        members = [empty_network(entry, len(names)) for _ in entry.weights]
        for member, url, file in zip(members, entry.weights, file_names(entry), strict=True):
            published = published_checkpoint(url, file)
            published.states = {"": family.converted(published.states[_evaluated(entry, published)])}
            with member.register_load_state_dict_pre_hook(_adopt):
                published.load_into(member)
            stored = published.normalisation
        network = _joined(members)
    mean, std = stored or (entry.mean or None, entry.std or None)
    return Classifier(network.eval(), mean=mean, std=std, classes=names or None), _transform(entry)


def empty_network(entry: PublishedEntry, classes: int) -> nn.Module:
    """One member, if the entry is an ensemble. Its parameters hold no values yet."""
    family, *arguments = entry.network.split()
    with _Uninitialised():
        return FAMILIES[family].build(classes, *(int(text) if text.isdecimal() else text for text in arguments))


class _Uninitialised(TorchFunctionMode):
    """Skips the filling of parameters, which takes longer than reading them from a file.

    The meta device would do that too, but it loses the buffers that no checkpoint holds, such as Swin's masks.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target, name = args[0] if args else (kwargs or {}).get("tensor"), getattr(func, "__name__", "")
        if isinstance(target, nn.Parameter) and name.endswith("_") and not name.endswith("__"):
            return target
        return func(*args, **kwargs or {})


def _adopt(network: nn.Module, state: State, *_: Any) -> None:
    """Makes the file's tensors the parameters, so that loading has nothing to copy and needs half the memory."""
    for key, parameter in network.named_parameters():
        parameter.data = state[key].detach().to(parameter.dtype).contiguous()


def _joined(members: list[nn.Module]) -> nn.Module:
    return Ensemble(members) if len(members) > 1 else members[0]


def _evaluated(entry: PublishedEntry, checkpoint: Checkpoint) -> str:
    """Which of the file's state dicts the published results are for. It is never the averaged one beside it."""
    root = f"{entry.weights_key}." if entry.weights_key else ""
    for path in (f"{root}state_dict.", f"{root}model.", root):
        if path in checkpoint.states:
            return path
    key = entry.weights_key or "state_dict"
    raise InputError(f"{checkpoint.path} is not the checkpoint of {entry.spec}: it has no key {key!r}")


def _class_names(dataset: str) -> list[str]:
    if dataset == "imagenet":
        from torchvision.models import ResNet18_Weights

        return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])
    return (files("robench.data") / f"{dataset}_classes.txt").read_text(encoding="ascii").split()


def _transform(entry: PublishedEntry) -> ImageTransform:
    if not entry.resizing:
        return ImageTransform(cifar.SIZE, 3)
    from torchvision import transforms

    text, method, *interpolation = entry.resizing.split()
    side = int(text)
    like = partial(ImageTransform, (side, side), 3)
    if method == "stretch":
        nearest, steps = like(crop=0), [transforms.Resize((side, side))]
    elif method == "crop":
        nearest, steps = like(), [transforms.CenterCrop(side)]
    else:
        resize = transforms.Resize(int(method), transforms.InterpolationMode(interpolation[0]))
        nearest, steps = like(side / int(method), interpolation[0]), [resize, transforms.CenterCrop(side)]
    exact = transforms.Compose([*steps, transforms.ToTensor()])
    return hub_transform(nearest, f"robustbench {entry.resizing}", exact, [0.0], [1.0])

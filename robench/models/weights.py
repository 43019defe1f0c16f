"""Finds a network's weights in a checkpoint, whatever wrapped it when it was saved, and loads them strictly."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from pathlib import Path

from torch import Tensor, nn

from robench import progress
from robench.errors import InputError, blaming, unknown_name
from robench.models.checkpoints import State, read_checkpoint
from robench.models.head import resize_head

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|wa)(?![a-z])", re.IGNORECASE)
# TRADES' unused block, the copy inside Madry's attacker, Inception's auxiliary heads, counters, and what Lightning
# saves of losses and metrics.
_UNUSED = re.compile(
    r"(?<![^.])(sub_block1|attacker|aux[12]|AuxLogits|criterion|loss|loss_fn|\w*metrics?)\."
    r"|(num_batches_tracked|n_averaged|total_ops|total_params)$"
)
_NOT_NEEDED = re.compile(r"(?<![^.])sub_block1\.|num_batches_tracked$")
_MEAN, _STD = (re.compile(rf"(?<![^.])(new_)?({names})$") for names in ("mean|mu", "std|sigma"))


@dataclass
class _Candidate:
    """A set of tensors in a checkpoint that may be a network's weights."""

    name: str
    state: State
    """By the network's own keys."""
    missing: list[str]
    unexpected: list[str]
    normalisation: tuple[list[float], list[float]] | None


class Checkpoint:
    def __init__(self, path: Path, key: str | None = None, *, any_head: bool = False) -> None:
        """`key` chooses among several sets of weights, such as raw and averaged ones.

        With `any_head`, the network's head takes on the number of classes that the weights have.
        """
        self.path, self.key, self.any_head = path, key, any_head
        self.normalisation: tuple[list[float], list[float]] | None = None
        """The mean and standard deviation that were saved beside the weights last loaded, if any."""

    @cached_property
    def states(self) -> dict[str, State]:
        return read_checkpoint(self.path)

    def load_into(self, network: nn.Module) -> None:
        candidates = self._candidates(network)
        best = candidates[0]
        if self.any_head:
            resize_head(network, best.state)
        own = network.state_dict()
        reshaped = [
            f"{key} is {tuple(value.shape)} but should be {tuple(own[key].shape)}"
            for key, value in best.state.items()
            if not nn.parameter.is_lazy(own[key]) and value.shape != own[key].shape
        ]
        faults = {"missing": best.missing, "unexpected": best.unexpected, "wrong shape": reshaped}
        if any(faults.values()):
            listing = "; ".join(f"{kind}: {_abbreviated(keys)}" for kind, keys in faults.items() if keys)
            raise InputError(f"{self.path} does not fit the model: {listing}")
        with blaming(f"{self.path} does not fit the model"):
            own.update(best.state)  # in place, to keep the state dict's version metadata
            network.load_state_dict(own)
        self.normalisation = best.normalisation
        if others := [other.name for other in candidates[1:] if not other.missing and not other.unexpected]:
            taken = best.name or "the top level"
            progress.say(f"Taking {taken} of {self.path.name}. It also has {_abbreviated(others)}: see --weights-key.")

    def built(self, build: Callable[..., nn.Module]) -> nn.Module:
        """`build(classes=, channels=)` for as many of each as the weights have, loaded. Both arguments are optional."""
        network = build()
        saved, changes = self._candidates(network)[0].state, {}
        for option, kind, end, axis in (("classes", nn.Linear, -1, 0), ("channels", nn.Conv2d, 0, 1)):
            layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, kind)]
            if layers and (weight := saved.get(f"{layers[end][0]}.weight")) is not None and weight.ndim > 1:
                count = weight.shape[axis]
                if count != layers[end][1].weight.shape[axis] and (option == "classes" or count in (1, 3)):
                    changes[option] = count
        network = build(**changes) if changes else network
        self.load_into(network)
        return network

    def _candidates(self, network: nn.Module) -> list[_Candidate]:
        """The best fit first, and among equal fits the averaged weights, which are what their authors evaluate."""
        own = [key for key, value in network.state_dict().items() if isinstance(value, Tensor)]
        candidates = [one for path, state in self.states.items() for one in _candidates_in(path, state, own)]
        if self.key is not None:
            if not any(one.name == self.key for one in candidates):
                raise unknown_name("--weights-key", self.key, {one.name for one in candidates if one.name})
            candidates = [one for one in candidates if one.name == self.key]
        return sorted(candidates, key=lambda p: (len(p.missing), len(p.unexpected), not _AVERAGED.search(p.name)))


class Untrained(Checkpoint):
    """Stands for no weights at all, so that a hub builds its architecture afresh and downloads nothing."""

    def __init__(self, classes: int, channels: int | None) -> None:
        super().__init__(Path())
        self.classes, self.channels = classes, channels

    def built(self, build: Callable[..., nn.Module]) -> nn.Module:
        return build(classes=self.classes, channels=self.channels)

    @cached_property
    def states(self) -> dict[str, State]:
        raise InputError("this kind of model is built only with its published weights: fine-tune it with --from")


def _candidates_in(path: str, saved: State, own: list[str]) -> Iterable[_Candidate]:
    saved = {plain: saved[key] for plain, key in _unwrapped(saved).items()}
    wanted = _unwrapped(own)
    # The network may itself be the one that is wrapped, as in Sequential(Normalize(...), network).
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*(key.split(".")[:-1] for key in wanted), strict=False))
    for outer in accumulate((f"{names[0]}." for names in shared), initial=""):
        inner = {plain.removeprefix(outer): key for plain, key in wanted.items()}
        needed = [plain for plain in inner if not _NOT_NEEDED.search(plain)]
        prefixes = _prefixes(saved, needed)
        whole = [prefix for prefix in prefixes if all(prefix + plain in saved for plain in needed)]
        for prefix in whole or prefixes:
            state = {key: saved[prefix + plain] for plain, key in inner.items() if prefix + plain in saved}
            # Another whole copy, such as the averaged one, is accounted for.
            used = {other + plain for other in whole or [prefix] for plain in inner}
            spare = {key: value for key, value in saved.items() if key not in used and not _UNUSED.search(key)}
            normalisation = _take_normalisation(spare)
            missing = [inner[plain] for plain in needed if inner[plain] not in state]
            yield _Candidate((path + prefix).rstrip("."), state, missing, list(spare), normalisation)
        if whole:
            return


def _unwrapped(keys: Collection[str]) -> dict[str, str]:
    """Each key by its name without DataParallel's and torch.compile's additions, unless two would then be one."""
    plain = {_WRAPPERS.sub("", key): key for key in keys}
    return plain if len(plain) == len(keys) else {key: key for key in keys}


def _prefixes(saved: State, keys: list[str]) -> list[str]:
    """The prefixes before the network's first or last key, wherever the checkpoint has them."""
    found = [key.removesuffix(end) for end in keys[:1] + keys[-1:] for key in saved if f".{key}".endswith(f".{end}")]
    return [prefix for prefix in dict.fromkeys(["", *found]) if not _UNUSED.search(prefix)]


def _take_normalisation(spare: State) -> tuple[list[float], list[float]] | None:
    """Removes the constants of a normalising layer from `spare`, and returns them."""
    means, stds = ([key for key in spare if name.search(key) and spare[key].numel() <= 4] for name in (_MEAN, _STD))
    if len(means) != 1 or len(stds) != 1:
        return None
    return spare.pop(means[0]).flatten().tolist(), spare.pop(stds[0]).flatten().tolist()


def _abbreviated(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")

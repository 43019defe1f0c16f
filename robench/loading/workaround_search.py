"""Finds, by running both, how a working copy can be made to compute what the user's own model computes."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from robench.attacks.masking.gradient_checks import backward_error
from robench.attacks.masking.trace import ScoreFn
from robench.attacks.model import Counted, Passes
from robench.errors import InputError, QueriesOnly
from robench.models.classifier import Classifier, Function
from robench.own_code import is_installed
from robench.runtime.numerics import true_float32
from robench.runtime.references import modules_in, reachable
from robench.runtime.seeding import seeded
from robench.runtime.workarounds import Workarounds
from robench.runtime.working_copy import working_copy

TOLERANCE = 1e-4
"""As a share of the size of the highest and the median score, which a masked class cannot inflate."""
STOCK = ("robench.models.architectures.", "torchvision.models.", "timm.models.", "transformers.models.")
RECURRENT = re.compile(r"\.(lstm|gru|rnn_tanh|rnn_relu)\b")

Change = dict[str, Any]

UNCHANGED: Change = {"copied": False, "float32": False}
USUAL_BATCH_SIZES = (1, 4, 8, 10, 16, 20, 25, 32, 50, 64, 100, 128, 200, 256)
FOR_THE_ORIGINAL: list[Change] = [
    {},
    {"takes_gradients": True},
    *({"batch_size": size} for size in USUAL_BATCH_SIZES),
    {"batch_size": 1, "takes_gradients": True},
]
FOR_THE_SAME_SCORES: list[Change] = [{}, {"float32": False}, UNCHANGED]
FOR_A_GRADIENT: list[Change] = [{"skips_checkpoints": True}, {"takes_gradients": True}, {"resets": True}]


def find_workarounds(
    classifier: Classifier, inputs: Sequence[Tensor], device: torch.device, passes: Passes
) -> Workarounds:
    """`inputs` are two images, in each form that the model may take. If it takes none, this is the default."""
    usual = Workarounds(recurrent=any(map(_is_recurrent, modules_in(classifier.network))))
    if _is_stock(classifier):
        return usual
    weights = _weights(classifier)
    # On the original's device, so that only the copying can make a difference.
    original_device = next((tensor.device for tensor in weights), device)
    if not any(map(torch.nn.parameter.is_lazy, weights)):  # a run would initialise the original's lazy weights
        for change, x in product(FOR_THE_ORIGINAL, inputs):
            search = _Search(classifier, x.to(original_device), passes)
            if (expected := search.scores(replace(usual, **UNCHANGED, **change))) is not None:
                return search.completed(search.matching(replace(usual, **change), expected))
    # The original fails on float32 pixels on its device, as a 16-bit model does. Its copy is then all there is.
    for change, x in product(FOR_THE_ORIGINAL[:3], inputs):
        search = _Search(classifier, x.to(device), passes)
        if search.scores(replace(usual, **change)) is not None:
            return search.completed(replace(usual, **change))
    return usual


def _is_recurrent(module: nn.Module) -> bool:
    """A scripted or exported model has no such layers left, only the operators in its code."""
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return getattr(module, "original_name", "") in ("LSTM", "GRU", "RNN") or bool(
            RECURRENT.search(getattr(module, "code", ""))
        )
    return isinstance(module, nn.RNNBase)


def _weights(classifier: Classifier) -> list[Tensor]:
    parameters = (one for module in modules_in(classifier.network) for one in module.parameters(False))
    return [one for one in parameters if one.is_floating_point()]


def _is_stock(classifier: Classifier) -> bool:
    """A library's own architecture, which no code of the user's has a hand in, needs no workaround."""
    functions = (value for value in reachable(classifier.network) if isinstance(value, FunctionType))
    is_known = type(classifier.network).__module__.startswith(STOCK)
    return is_known and all(is_installed(function.__code__.co_filename) for function in functions)


@dataclass
class _Search:
    classifier: Classifier
    x: Tensor
    passes: Passes

    def matching(self, workarounds: Workarounds, expected: Tensor) -> Workarounds:
        """The first way to copy the model that gives the original's scores."""
        precision = max((torch.finfo(tensor.dtype).eps for tensor in _weights(self.classifier)), default=0)
        *copies, original = (replace(workarounds, **change) for change in FOR_THE_SAME_SCORES)
        for candidate in copies:
            if _same(self.scores(candidate), expected, max(TOLERANCE, 8 * precision)):
                return candidate
        # A model whose randomness no seed fixes differs from itself too.
        is_random = not _same(self.scores(original), expected)
        return next((one for one in copies if is_random and self.scores(one) is not None), original)

    def completed(self, workarounds: Workarounds) -> Workarounds:
        """With what it takes to call the model again, on one image, and for a gradient."""
        pair, again, alone = self._calls(workarounds)
        if not (_same(again, pair) and _same(alone, pair[:1])):
            workarounds = self._for_any_calls(workarounds, pair, again, alone)
        if self._backward_fails(workarounds):
            candidates = (replace(workarounds, **change) for change in FOR_A_GRADIENT)
            return next((one for one in candidates if not self._backward_fails(one)), workarounds)
        return workarounds

    def _for_any_calls(
        self, workarounds: Workarounds, pair: Tensor, again: Tensor | None, alone: Tensor | None
    ) -> Workarounds:
        """Keeps each change that fixes a call. None does for a model that is random or depends on its batch."""
        resetting = replace(workarounds, resets=True, state_matters=again is not None and not _same(again, pair))
        _, again_after_reset, alone_after_reset = self._calls(resetting)
        if _fixes(again_after_reset, again, pair) or _fixes(alone_after_reset, alone, pair[:1]):
            workarounds, alone = resetting, alone_after_reset
        padding = replace(workarounds, pads_one=True)
        if not workarounds.batch_size and _fixes(self._calls(padding)[2], alone, pair[:1]):
            return padding
        return workarounds

    def scores(self, workarounds: Workarounds) -> Tensor | None:
        with _may_fail(InputError), self._model(workarounds) as model:
            return _scores_or_none(model, self.x[:2])
        return None

    def _calls(self, workarounds: Workarounds) -> tuple[Tensor, Tensor | None, Tensor | None]:
        with self._model(workarounds) as model:
            pair, again, alone = (_scores_or_none(model, self.x[:count]) for count in (2, 2, 1))
        return torch.empty(0) if pair is None else pair, again, alone

    def _backward_fails(self, workarounds: Workarounds) -> bool:
        """Twice, since a model may keep a part of the first graph."""
        with self._model(workarounds) as model:
            return any(backward_error(model, self.x[:1]) for _ in range(2))

    @contextmanager
    def _model(self, workarounds: Workarounds) -> Iterator[ScoreFn]:
        classifier = self.classifier.preprocessing_with().to(self.x.device)
        classifier.workarounds = workarounds
        quiet = warnings.catch_warnings(action="ignore")
        with quiet, working_copy(classifier, self.x.device) as twin, true_float32(self.x.device), torch.no_grad():
            yield Counted(Function(partial(_all_outputs, twin)), self.passes)


def _all_outputs(classifier: Classifier, x: Tensor) -> Tensor:
    """Side by side, since it is not yet known which of them holds the scores."""
    outputs = classifier.outputs(classifier.prepare(x)).values()
    fitting = (one for one in outputs if one.shape[:1] == (len(x),) or (len(x) == 1 and one.ndim < 2))
    if not (rows := [one.reshape(len(x), -1).float() for one in fitting]):
        raise InputError("the model does not return one row of scores for each image")
    return torch.cat(rows, 1)


@contextmanager
def _may_fail(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except QueriesOnly:  # no workaround helps, and a service may charge for each try
        raise
    except kinds:
        pass


def _scores_or_none(model: ScoreFn, x: Tensor) -> Tensor | None:
    """Running out of memory is a failure like any other here, since large fixed batch sizes are tried."""
    with _may_fail(InputError, RuntimeError), seeded(0):
        return model(x)
    return None


def _same(scores: Tensor | None, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    if scores is None or scores.shape != expected.shape:
        return False
    size = expected.amax(1).nan_to_num(0, 0, 0).abs().max() + expected.nanmedian().nan_to_num(0, 0, 0).abs()
    return torch.allclose(scores, expected, tolerance, tolerance * float(size), equal_nan=True)


def _fixes(after: Tensor | None, before: Tensor | None, expected: Tensor) -> bool:
    return (after is not None and before is None) or (_same(after, expected) and not _same(before, expected))

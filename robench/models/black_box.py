"""Any callable as a network that can only be queried. robench never copies, traces or differentiates it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.errors import InputError, ModelError, first_line
from robench.runtime.references import modules_in, outermost

MOST_CLASSES = 100_000
Form = Callable[[Tensor], Any]
"""Gives images the type that the callable takes."""


def as_array(x: Tensor) -> np.ndarray:
    return x.cpu().numpy().copy()


class Endpoint:
    """The callable, and how to talk to it. It has no `__dict__`, so checksums and working copies do not look inside."""

    __slots__ = (
        *("_modules", "batch_size", "classes", "controls", "form", "limit", "most_classes", "names", "network"),
        *("path", "prefers_classes", "queries", "width"),
    )

    def __init__(self, network: nn.Module, batch_size: int, limit: int, names: Sequence[str]) -> None:
        self.network, self.batch_size, self.names = network, batch_size, {name: at for at, name in enumerate(names)}
        self._modules = modules_in(network)
        self.queries, self.limit = 0, limit
        """How many images it has been sent, and how many it may be."""
        self.form: Form = Tensor.cpu
        self.path: tuple[Any, ...] | None = None
        """The keys that lead from what it returns to its answers."""
        self.prefers_classes = False
        """Whether a single number beside a class is only its confidence, and not the score of a binary model."""
        self.classes = 0
        """If it returns classes and not scores, how many there are at least."""
        self.most_classes = MOST_CLASSES
        self.width = 0
        """How many numbers it returned for each image at first."""
        self.controls: list[tuple[Tensor, int]] = []
        """Images and the classes that it gave them. Each may be sent once more, to see whether it still works."""

    def forms(self, device: torch.device) -> Iterator[tuple[str, Form]]:
        """The likeliest first."""
        own = next((weight.device for module in self._modules for weight in module.parameters()), torch.device("cpu"))
        for place in dict.fromkeys([own, device]):
            yield "a tensor", lambda x, place=place: x.to(place, copy=True)  # type: ignore[misc]
        yield "a NumPy array", as_array
        yield "a list", Tensor.tolist

    def ask(self, x: Tensor) -> Tensor:
        """On the CPU, with a row for each image."""
        return torch.cat([self._answers(batch) for batch in x.split(self.batch_size)])

    def admit_class(self, index: int) -> None:
        """A class beyond the known ones is an error code if an image that had a known class now gets one too."""
        if self.controls:
            x, before = self.controls.pop()
            if (now := float(self.ask(x))) != before and not 0 <= now < self.classes:
                raise ModelError(f"it now returns {now:g} for an image that it gave class {before} earlier")
        self.classes = index + 1

    def _answers(self, x: Tensor) -> Tensor:
        rows = self._read(self._call(x), len(x))
        self.width = self.width or rows.shape[1]
        if rows.shape[1] != self.width:
            raise ModelError(f"its answer for each image changed in length, from {self.width} to {rows.shape[1]}")
        return rows

    def _call(self, x: Tensor) -> Any:
        if self.queries + len(x) > self.limit:
            raise InputError(f"a budget of {self.limit:,} queries in all is too small for the checks: raise --queries")
        self.queries += len(x)
        with ExitStack() as stack, torch.no_grad():
            if training := [module for module in self._modules if module.training]:
                for module in training:
                    stack.callback(setattr, module, "training", True)
                for module in outermost(training):
                    with suppress(NotImplementedError):  # the mode of an exported graph is fixed
                        module.eval()
            try:
                return self.network(self.form(x))
            except Exception as error:
                raise ModelError(first_line(error)) from error

    def _read(self, output: Any, count: int) -> Tensor:
        if self.path is None:
            # Scores rather than classes, and among several the logits, or else those as many as the classes.
            found = dict(self._candidates(output, count, ()))
            self.path = min(found, default=(), key=lambda path: self._unlike_scores(path, found[path]))
        try:
            answers = output
            for key in self.path:
                answers = answers.logits if key == "logits" and hasattr(answers, key) else answers[key]
            return self._rows(answers, count)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            what = " ".join(repr(output).split())
            raise ModelError(
                f"for {count} images it returned {what[:80]}{'...' if what[80:] else ''}, "
                f"and not a class or a row of scores for each: {error}"
            ) from error

    def _unlike_scores(self, path: tuple[Any, ...], rows: Tensor) -> tuple[int, ...]:
        width, name = rows.shape[1], str(path).lower()
        if width > 1:
            return 0, "logits" not in path, width < len(self.names), width, "aux" in name
        is_class = not rows.is_floating_point()
        return 1, "logits" not in path, is_class != self.prefers_classes, not re.search("label|class|pred", name)

    def _candidates(self, output: Any, count: int, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
        with suppress(TypeError, ValueError, RuntimeError):
            yield path, self._rows(output, count)
            return
        if hasattr(output, "logits"):
            output = {"logits": output.logits}
        elif isinstance(output, tuple | list):
            output = dict(enumerate(output))
        for key, part in output.items() if isinstance(output, Mapping) else ():
            yield from self._candidates(part, count, (*path, key))

    def _rows(self, answers: Any, count: int) -> Tensor:
        if isinstance(answers, tuple | list) and all(isinstance(one, Tensor) for one in answers):
            answers = torch.stack(list(answers))
        if not isinstance(answers, Tensor):
            values = np.array(answers)
            if values.dtype.kind in "OU":
                values = np.array([self._number(one) for one in values.ravel().tolist()]).reshape(values.shape)
            answers = torch.from_numpy(values)
        if answers.shape[:1] != (count,) and not (count == 1 and answers.ndim < 2):
            raise ValueError(f"the shape is {tuple(answers.shape)}")
        if sum(size > 1 for size in answers.shape[1:]) > 1:
            raise ValueError(f"the shape is {tuple(answers.shape)}")
        # A copy, since a runtime may write its next answers to the same memory.
        kind = torch.float32 if answers.is_floating_point() else torch.int64
        return answers.detach().to("cpu", kind, copy=True).reshape(count, -1)

    def _number(self, answer: Any) -> float:
        if isinstance(answer, int | float):
            return answer
        if isinstance(answer, str) and (answer in self.names or answer.isdecimal()):
            return self.names[answer] if answer in self.names else int(answer)
        raise ValueError(f"{answer!r} is neither a number nor the name of a class")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError("a model that can only be queried runs in one process only")


class BlackBox(nn.Module):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.endpoint = endpoint

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.endpoint.ask(x)).to(x.device)

    def scores(self, answers: Tensor) -> Tensor:
        endpoint = self.endpoint
        if not endpoint.classes:
            return answers.float()
        classes = answers[:, 0].float().round()
        if len(bad := answers[~((classes >= 0) & (classes < endpoint.most_classes)), 0]):
            expected = f"class indices that count from 0 and stay below {endpoint.most_classes:,}"
            raise ModelError(f"it returned {bad[:4].tolist()}, and not {expected}")
        if (highest := int(classes.max())) >= endpoint.classes:
            endpoint.admit_class(highest)
        return functional.one_hot(classes.long(), endpoint.classes).float()


def endpoint_in(model: nn.Module) -> Endpoint | None:
    return next((one.endpoint for one in model.modules() if isinstance(one, BlackBox)), None)

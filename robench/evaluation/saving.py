"""Saving adversarial examples as they come, rounded to 8 bits for image files. A full disk costs no result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from robench import progress
from robench.attacks.base import Problem
from robench.attacks.descent import cosine_sizes, descend
from robench.attacks.queries.attack import RandomSearch
from robench.attacks.threats import Ball, Linf, Sparse, Threat, per_image
from robench.data.images import ImageSet
from robench.data.saving import Writer, adversarial_writer
from robench.errors import InputError
from robench.evaluation import judge
from robench.execution.chunk import Columns
from robench.files import PathLike


class WorstExamples:
    """Sends a writer, for each image, the example that is worst for the model over all attacks."""

    def __init__(self, writer: Writer, images: int, beyond_eps: bool = False) -> None:
        self.writer, self.beyond_eps = writer, beyond_eps
        self.correct = torch.full((images,), torch.inf)
        self._harm = torch.full((images,), -torch.inf)
        self.failure: Exception | None = None
        """Why the examples could not be saved."""

    def take_from(self, rows: Tensor, columns: Columns) -> None:
        """Removes the examples from a chunk's `columns`."""
        examples, correct = columns.pop("example"), columns.pop("example_correct")
        harm = judge.harm(correct, columns["success"])
        worse = harm > self._harm[rows]
        rows = rows[worse]
        self._harm[rows], self.correct[rows] = harm[worse], correct[worse]
        try:
            if not self.failure:
                self.writer.write(rows, examples[worse])
        except OSError as error:
            self.failure = error


@contextmanager
def saving_examples(path: PathLike, images: ImageSet, beyond_eps: bool = False) -> Iterator[WorstExamples]:
    """A bad path is refused at once. A later failure is not raised, but left in `failure`."""
    with ExitStack() as stack:
        saving = WorstExamples(stack.enter_context(adversarial_writer(path, images)), len(images), beyond_eps)
        yield saving
        commit = stack.pop_all()
    try:
        with commit:
            if saving.failure:
                raise saving.failure
    except (OSError, InputError) as error:
        saving.failure = error
    if saving.writer.eight_bit and not saving.failure:
        right = f"{saving.correct.sum():g} of {len(images)}"
        progress.say(f"Rounded to 8 bits and scored again, the saved images leave {right} correct.")


def to_eight_bits(threat: Threat, x: Tensor, x_clean: Tensor) -> Tensor:
    """`x` rounded, and moved towards the clean image until it is inside the threat model again."""
    nearest = (x_clean * 255).round()
    if isinstance(threat, Linf):
        slack = 1e-3
        low, high = ((x_clean - threat.eps) * 255 - slack).ceil(), ((x_clean + threat.eps) * 255 + slack).floor()
        return (x * 255).round().clamp(torch.minimum(low, nearest), torch.maximum(high, nearest)) / 255
    rounded = nearest / 255
    if isinstance(threat, Sparse):
        # If the clean image is not in 8 bits, no rounding of it is inside. The example is then within ε of the nearest.
        x, x_clean = (x - x_clean + rounded).clamp(0, 1), rounded
    for share in (1 - torch.linspace(0.97, 0, 40) ** 3).tolist():
        candidate = (torch.lerp(x_clean, x, share) * 255).round() / 255
        rounded = torch.where(per_image(threat.contains(candidate, x_clean)), candidate, rounded)
    return rounded


def round_examples(problem: Problem, x: Tensor, success: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded examples, and the judge's `correct` for each. `success` says which worked before rounding.

    Attacks stop as soon as an image is wrong, so examples that rounding undoes are first pushed further.
    """
    model, threat = problem.model, problem.threat
    rounded = to_eight_bits(threat, x, problem.x_clean)
    scored = judge.score(model, rounded, problem.criterion, set())
    lost = (scored["success"] < success).nonzero()[:, 0]
    if (spent := problem.log.queries.spent) is not None:
        # Under a budget, an image must have queries left for the search and for the judge.
        spent[lost] += judge.SAMPLES if model.is_random else 1
        lost = lost[spent[lost] < problem.log.queries.limit]
    if len(lost) and (further := _pushed_further(problem := problem.subset(lost), x[lost])) is not None:
        rounded[lost] = to_eight_bits(threat, further, problem.x_clean)
        scored["correct"][lost] = judge.score(model, rounded[lost], problem.criterion, set())["correct"]
    return rounded, scored["correct"]


def _pushed_further(problem: Problem, x: Tensor) -> Tensor | None:
    model, threat = problem.model, problem.threat
    if problem.log.queries.spent is not None:
        return RandomSearch().run(problem, to_eight_bits)
    if not (isinstance(threat, Ball) and model.has_gradients):
        return None
    grad_fn = model.grad_fn(problem.criterion.margin, threat, precise=True)
    return descend(grad_fn, threat, problem.x_clean, x, cosine_sizes(30, 0.5), momentum=0.5, batcher=model.batcher)

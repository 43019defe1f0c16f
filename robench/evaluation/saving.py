"""Saving adversarial examples as they come, in such a way that a full disk costs no result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from robench import progress
from robench.data.images import ImageSet
from robench.data.saving import Writer, adversarial_writer
from robench.errors import InputError
from robench.evaluation import judge
from robench.execution.chunk import Columns
from robench.files import PathLike


class WorstExamples:
    """Sends a writer, for each image, the example that is worst for the model over all attacks."""

    def __init__(self, writer: Writer, images: int) -> None:
        self.writer = writer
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
def saving_examples(path: PathLike, images: ImageSet) -> Iterator[WorstExamples]:
    """A bad path is refused at once. A later failure is not raised, but left in `failure`."""
    with ExitStack() as stack:
        saving = WorstExamples(stack.enter_context(adversarial_writer(path, images)), len(images))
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

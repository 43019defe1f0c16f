"""The first passes of a model over its images, which find out what it takes and what it returns."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robench import progress
from robench.api.alternatives import NO_ANSWER
from robench.api.conventions import Preprocessing
from robench.data.classes import IMAGENET_CLASSES
from robench.data.images import VALUES_AT_A_TIME, ImageSet
from robench.data.sampling import spread_order
from robench.errors import InputError, first_line
from robench.models.classifier import Classifier, outputs_of
from robench.runtime.batching import Batcher, is_out_of_memory

BATCH = 256


@dataclass
class Trial:
    """`model` is a working copy on `device`. Call without gradients."""

    model: Classifier
    device: torch.device
    passes: int = 0
    batcher: Batcher = field(default_factory=lambda: Batcher(BATCH))

    def fit(self, images: ImageSet, class_count: int) -> tuple[ImageSet, int]:
        """Finds the model's scores among its outputs. Returns the images in channels that it takes, and its classes."""
        choices = [images]
        if images.store.channels_are_loose and not images.framing.channels:
            choices.append(images.framed(channels=4 - images.shape[0]))
        failures = []
        for choice in choices:
            try:
                return choice, self._find_scores(choice, class_count)
            except InputError as error:
                failures.append(error)
        if self.model.layout == "nchw":
            channels_last = replace(self, model=self.model.preprocessing_with(layout="nhwc"))
            if channels_last._takes(images, class_count):
                raise InputError("the model takes N×H×W×C input, not N×C×H×W: add --layout nhwc") from failures[0]
        raise failures[0]

    def _takes(self, images: ImageSet, class_count: int) -> bool:
        try:
            with progress.shown(False):
                return self._find_scores(images, class_count) >= class_count
        except InputError:
            return False

    def _find_scores(self, images: ImageSet, class_count: int) -> int:
        x = images.read(torch.arange(2) % len(images)).to(self.device)
        for option, values in zip(("mean", "std"), self.model.normalisation, strict=True):
            if values and len(values) not in (1, x.shape[1]):
                raise InputError(f"--{option} has {len(values)} values, but the images have {x.shape[1]} channels")
        if self.model.channel_order == "bgr" and x.shape[1] != 3:
            raise InputError(f"--channel-order bgr needs 3 channels, but the images have {x.shape[1]}")
        cannot = f"the model cannot take the {'×'.join(map(str, images.shape))} images of {images.name}"
        outputs = self._outputs(self.model.prepare(x), f"{cannot}: check --dataset and --image-size")
        widths = {name: out[0].numel() for name, out in outputs.items() if out.shape[:1] == (len(x),)}
        widths = {name: width for name, width in widths.items() if width in (1, *outputs[name].shape[1:])}
        if not widths:
            shape = tuple(next(iter(outputs.values())).shape)
            raise InputError(f"{cannot}: for {len(x)} of them it returned shape {shape}, not one row of scores each")
        if len(outputs) > 1 and self.model.output is None:
            self.model.output = min(widths, key=lambda name: _unlike_logits(name, widths[name], class_count))
            progress.say(f"The model has several outputs: taking output{self.model.output} as its scores.")
        name = self.model.output or next(iter(widths))
        if widths[name] == 1:
            self.model.single_probability = self._gives_probability(images, name, cannot)
        return max(widths[name], 2)

    def _gives_probability(self, images: ImageSet, output: str, complaint: str) -> bool:
        """A probability stays within [0, 1] even on inputs far stronger than any image, and a logit does not."""
        x = self.model.prepare(images.read(spread_order(images.labels)[:8]).to(self.device))
        values = [self._outputs(x, complaint)[output]]
        wild = 30 * torch.cat([x[:1], torch.randn_like(x[:3])])
        with suppress(InputError):  # a model may insist on real pixels
            values.append(self._outputs(torch.cat([wild, -wild]), complaint)[output])
        return not any(((value < 0) | (value > 1)).any() for value in values)

    def _outputs(self, inputs: Tensor, complaint: str) -> dict[str, Tensor]:
        self.passes += len(inputs)
        try:
            output = self.model.network(inputs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # TorchScript puts the cause last, after a listing of the model's code.
            cause = str(error).strip().rpartition("\n")[2] if "TorchScript" in str(error) else first_line(error)
            raise InputError(f"{complaint} ({cause})") from error
        return outputs_of(output)

    def predictions(self, preprocessing: Preprocessing, images: ImageSet) -> Tensor:
        """The model's class for each image under this preprocessing, or NO_ANSWER where its scores are NaN."""
        model = self.model.preprocessing_with(**preprocessing).to(self.device)
        self.batcher.size = max(2, min(self.batcher.size, VALUES_AT_A_TIME // 2 // math.prod(images.shape)))
        # Some models fail on a batch of one.
        batch = images.subset([0, 0]) if len(images) == 1 else images

        def run(rows: slice) -> Tensor:
            x = batch.read(rows).to(self.device)
            self.passes += len(x)
            return model(x)

        scores = torch.cat(self.batcher.run(len(batch), run))[: len(images)]
        return scores.argmax(1).masked_fill(scores.isnan().any(1), NO_ANSWER).cpu()


def _unlike_logits(name: str, width: int, class_count: int) -> tuple[int, ...]:
    """Features are wider than logits, and a confidence is narrower."""
    classes = max(width, 2)
    return classes != class_count, classes != IMAGENET_CLASSES, classes < class_count, width == 1, width, "aux" in name

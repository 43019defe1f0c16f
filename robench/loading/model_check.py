"""The first passes of a model over its images, which find out what it takes and what it returns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn

from robench import progress
from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.model import Counted, Passes
from robench.data.classes import IMAGENET_CLASSES
from robench.data.images import VALUES_AT_A_TIME, ImageSet
from robench.data.sampling import spread_order
from robench.errors import InputError, ModelError, QueriesOnly
from robench.loading.alternatives import NO_ANSWER
from robench.loading.conventions import Preprocessing
from robench.loading.conversion_check import check_conversion
from robench.loading.workaround_search import find_workarounds
from robench.models.black_box import Endpoint, as_array
from robench.models.checksum import computation_checksum
from robench.models.classifier import Classifier, Function
from robench.runtime.batching import Batcher
from robench.runtime.numerics import true_float32
from robench.runtime.working_copy import working_copy

BATCH = 256
USUAL_SIDES = (8, 28, 32, 64, 96, 128, 224, 256, 299, 384)


@dataclass
class ModelCheck:
    """`model` is a working copy on `device`. Call without gradients."""

    model: Classifier
    device: torch.device
    passes: Passes
    batcher: Batcher
    diagnostics: Diagnostics | None = None
    """If these checks are all that the model gets."""
    spare_passes: float = math.inf
    """For the check of its accuracy."""

    def fit(self, images: ImageSet, class_count: int) -> tuple[ImageSet, int]:
        """Finds the model's scores among its outputs. Returns the images in channels that it takes, and its classes."""
        failures = []
        for choice in channel_choices(images):
            try:
                classes = self._find_scores(choice, class_count)
            except InputError as error:
                failures.append(error)
            else:
                check_conversion(self.model, choice, self.device, self.passes)
                return choice, classes
        if self.model.layout == "nchw":
            channels_last = replace(self, model=self.model.preprocessing_with(layout="nhwc"))
            fits = False
            with suppress(InputError), progress.shown(False):
                fits = channels_last._find_scores(images, class_count) >= class_count
            if fits:
                raise InputError("the model takes N×H×W×C input, not N×C×H×W: add --layout nhwc") from failures[0]
        if isinstance(failures[0], ModelError):
            if self._takes_arrays(images):
                raise QueriesOnly("the model takes NumPy arrays, not PyTorch tensors") from failures[0]
            raise self._explained(images, failures[0]) from failures[0]
        raise failures[0]

    def _find_scores(self, images: ImageSet, class_count: int) -> int:
        x = images.read(torch.arange(2) % len(images)).to(self.device)
        require_fitting_preprocessing(self.model, x.shape[1])
        outputs = self._outputs(self.model.prepare(x))
        widths = {name: out[0].numel() for name, out in outputs.items() if out.shape[:1] == (len(x),)}
        widths = {name: width for name, width in widths.items() if width in (1, *outputs[name].shape[1:])}
        if not widths:
            shape = tuple(next(iter(outputs.values())).shape)
            cannot = f"the model cannot take the {'×'.join(map(str, images.shape))} images of {images.name}"
            raise InputError(f"{cannot}: for {len(x)} of them it returned shape {shape}, not one row of scores each")
        if len(outputs) > 1 and self.model.output is None:
            self.model.output = min(widths, key=lambda name: _unlike_logits(name, widths[name], class_count))
            progress.say(f"The model has several outputs: taking output{self.model.output} as its scores.")
        name = self.model.output or next(iter(widths))
        if widths[name] == 1:
            self.model.single_probability = self._gives_probability(images, name)
        return max(widths[name], 2)

    def _gives_probability(self, images: ImageSet, output: str) -> bool:
        """A probability stays within [0, 1] even on inputs far stronger than any image, and a logit does not."""
        x = self.model.prepare(images.read(spread_order(images.labels)[:8]).to(self.device))
        values = [self._outputs(x)[output]]
        wild = 30 * torch.cat([x[:1], torch.randn_like(x[:3])])
        with suppress(InputError):  # a model may insist on real pixels
            values.append(self._outputs(torch.cat([wild, -wild]))[output])
        return not any(((value < 0) | (value > 1)).any() for value in values)

    def _outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        self.passes.forward += len(inputs)
        return self.model.outputs(inputs)

    def _takes_arrays(self, images: ImageSet) -> bool:
        if isinstance(self.model.network, Function):
            endpoint = Endpoint(self.model.network, batch_size=2, limit=2, names=images.classes or ())
            endpoint.form = as_array
            with suppress(ModelError):
                endpoint.ask(self.model.prepare(images.read([0, 0]).to(self.device)))
                return True
        return False

    def _explained(self, images: ImageSet, error: ModelError) -> InputError:
        """The data is at fault only if the model takes images of another shape."""
        these = f"the {'×'.join(map(str, images.shape))} images of {images.name}"
        channels, *size = images.shape
        for shape in product(dict.fromkeys([channels, 3, 1]), [size, *([side, side] for side in USUAL_SIDES)]):
            with suppress(InputError, RuntimeError):
                self._outputs(self.model.prepare(torch.rand(2, shape[0], *shape[1], device=self.device)))
                if shape == (channels, size):
                    break
                return InputError(
                    f"the model cannot take {these}, though it takes {'×'.join(map(str, (shape[0], *shape[1])))}: "
                    f"check --dataset and --image-size ({error.args[0]})"
                )
        return InputError(f"the model fails on {these} ({error.args[0]})")

    def checksum(self, network: nn.Module, images: ImageSet) -> str:
        """`network` is the user's own."""
        pair = images.read([0, 0]).to(self.device)
        return computation_checksum(Counted(self.model, self.passes), network, pair, images.transform.method)

    def predictions(self, preprocessing: Preprocessing, images: ImageSet) -> Tensor:
        """The model's class for each image under this preprocessing, or NO_ANSWER where its scores are NaN."""
        model = self.model.preprocessing_with(**preprocessing).to(self.device)
        self.batcher.size = max(2, min(self.batcher.size, VALUES_AT_A_TIME // 2 // math.prod(images.shape)))

        def run(rows: slice) -> Tensor:
            x = images.read(rows).to(self.device)
            self.passes.forward += len(x)
            return self.batcher.padded(model, x)

        scores = torch.cat(self.batcher.run(len(images), run))
        return scores.argmax(1).masked_fill(scores.isnan().any(1), NO_ANSWER).cpu()


@contextmanager
def checking_model(classifier: Classifier, images: ImageSet, device: torch.device) -> Iterator[ModelCheck]:
    """Settles how `classifier` is to be run. What the checks learn about its outputs is stored on it too."""
    passes = Passes()
    pairs = [choice.read(torch.arange(2) % len(choice)) for choice in channel_choices(images)]
    classifier.workarounds = find_workarounds(classifier, pairs, device, passes)
    with working_copy(classifier, device) as twin, true_float32(device), torch.no_grad():
        yield ModelCheck(twin, device, passes, Batcher(BATCH, few_shapes=device.type != "cpu"))
    classifier.output, classifier.single_probability = twin.output, twin.single_probability


def require_fitting_preprocessing(model: Classifier, channels: int) -> None:
    for option, values in zip(("mean", "std"), model.normalisation, strict=True):
        if values and len(values) not in (1, channels):
            raise InputError(f"--{option} has {len(values)} values, but the images have {channels} channels")
    if model.channel_order == "bgr" and channels != 3:
        raise InputError(f"--channel-order bgr needs 3 channels, but the images have {channels}")


def channel_choices(images: ImageSet) -> list[ImageSet]:
    if images.store.channels_are_convertible and not images.transform.channels:
        return [images, images.transformed(channels=4 - images.shape[0])]
    return [images]


def _unlike_logits(name: str, width: int, class_count: int) -> tuple[int, ...]:
    """Features are wider than logits, and a confidence is narrower."""
    classes = max(width, 2)
    return classes != class_count, classes != IMAGENET_CLASSES, classes < class_count, width == 1, width, "aux" in name

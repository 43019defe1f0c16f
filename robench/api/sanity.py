"""Cheap trials of a model on its images, which stop a run whose figures would mean nothing."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robench import progress
from robench.data.classes import IMAGENET_CLASSES
from robench.data.images import VALUES_AT_A_TIME, ImageSet
from robench.data.sampling import spread_order
from robench.errors import InputError, first_line
from robench.models.classifier import Classifier, outputs_of
from robench.registry import Card
from robench.runtime.batching import Batcher, is_out_of_memory

STAGES = (32, 96, 256)
"""How many images have been tried after each stage. A healthy model is cleared by the first."""
DOUBT = 1e-3
"""The most that a working model risks being stopped by an unlucky sample, for each kind of check."""
# Both as shares of the way from chance to perfect.
NEAR_CHANCE, WORKING = 0.1, 0.4
BELOW_CARD = 0.05
BETTER_NORMALISED = 0.08
NO_DOUBT_ABOVE = 0.9
NO_ANSWER = -2

CAUSES_WITH_CARD = "another normalisation (--mean, --std), other labels (--class-map), data or model changed since"
GO_ON = "--allow-low-accuracy goes on regardless"


@dataclass
class Trial:
    """`model` is a working copy on `device`. Call without gradients."""

    model: Classifier
    device: torch.device
    passes: int = 0
    batcher: Batcher = field(default_factory=lambda: Batcher(STAGES[-1]))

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

    def check_accuracy(self, images: ImageSet, classes: int, card: Card | None, doubt_normalisation: bool) -> None:
        """`card` is given if its accuracy was measured on these images."""
        order = spread_order(images.labels)[: STAGES[-1]]
        if 0 < images.read(order[: STAGES[0]]).max() < 1.5 / 255:
            cause = "they were divided by 255 twice, or are 0 and 1 stored as whole numbers. Give floats in [0, 1]"
            raise InputError(f"the pixels of {images.name} reach only 1/255: {cause}; {GO_ON}")
        self.batcher.size = max(2, min(self.batcher.size, VALUES_AT_A_TIME // 2 // math.prod(images.shape)))
        other = self._otherwise_normalised(images.subset(order[:8])) if doubt_normalisation else None
        evidence = Evidence(classes, card if card and card.clean_accuracy is not None else None)
        for start, end in zip((0, *STAGES), STAGES, strict=False):
            if not len(stage := images.subset(order[start:end])):
                break
            predicted = self._predictions(self.model, stage)
            if not start and (predicted == NO_ANSWER).all():
                raise InputError(
                    f"the model returns NaN on {images.name}: check its weights, --mean and --std; {GO_ON}"
                )
            if other and not start and (predicted == stage.labels).float().mean() > NO_DOUBT_ABOVE:
                other = None
            otherwise = predicted
            if other:
                with suppress(Exception):  # a model may insist on real pixels, and then it wants no normalisation
                    otherwise = self._predictions(other, stage)
            evidence.add(stage.labels, predicted, otherwise)
            if evidence.clears():
                return
        evidence.judge(images.name, normalised=self.model.normalisation != (None, None))

    def _otherwise_normalised(self, sample: ImageSet) -> Classifier:
        """The model without its normalisation, or if it has none, with the usual one: the images' own statistics."""
        if self.model.normalisation != (None, None):
            return self.model.normalising(None, None)
        std, mean = torch.std_mean(sample.read(slice(None)), (0, 2, 3), correction=0)
        return self.model.normalising(mean.tolist(), std.clamp(min=0.1).tolist()).to(self.device)

    def _predictions(self, model: Classifier, images: ImageSet) -> Tensor:
        self.passes += len(images)
        scores = torch.cat(self.batcher.run(len(images), lambda rows: model(images.read(rows).to(self.device))))
        return scores.argmax(1).masked_fill(scores.isnan().any(1), NO_ANSWER).cpu()


def _unlike_logits(name: str, width: int, class_count: int) -> tuple[int, ...]:
    """Features are wider than logits, and a confidence is narrower."""
    classes = max(width, 2)
    return classes != class_count, classes != IMAGENET_CLASSES, classes < class_count, width == 1, width, "aux" in name


@dataclass
class Evidence:
    classes: int
    card: Card | None
    count: int = 0
    correct: int = 0
    one_below: int = 0
    """Images whose label is one more than the prediction."""
    gained: int = 0
    lost: int = 0
    """Images that the other normalisation puts right, and wrong."""

    def add(self, labels: Tensor, predicted: Tensor, otherwise: Tensor) -> None:
        right, right_otherwise = predicted == labels, otherwise == labels
        self.count += len(labels)
        self.correct += int(right.sum())
        self.one_below += int((predicted + 1 == labels).sum())
        self.gained += int((right_otherwise & ~right).sum())
        self.lost += int((right & ~right_otherwise).sum())

    @property
    def accuracy(self) -> float:
        return self.correct / self.count

    def _above_chance(self, share: float) -> float:
        return share + (1 - share) / self.classes

    def _luck(self) -> float:
        """The standard deviation of a guesser's accuracy."""
        return math.sqrt((self.classes - 1) / self.count) / self.classes

    def _floor(self) -> float:
        """The accuracy above which there is nothing to suspect."""
        if not self.card:
            return self._above_chance(NEAR_CHANCE) + 3 * self._luck()
        # A card's own figure is an estimate too.
        return max((self.card.clean_accuracy or 0) - BELOW_CARD - 1 / math.sqrt(self.card.samples or math.inf), 0)

    def clears(self) -> bool:
        return self.accuracy >= self._floor() and self.gained - self.lost < BETTER_NORMALISED / 2 * self.count

    def judge(self, name: str, normalised: bool) -> None:
        found = f"clean accuracy is {self.accuracy:.0%} on {self.count} images of {name}"
        gain = (self.gained - self.lost) / self.count
        if gain >= BETTER_NORMALISED and _unlikely(self.lost, self.gained + self.lost, 0.5):
            cause = (
                "without --mean and --std: the model probably normalises its input itself, so leave them out"
                if normalised
                else "once they are normalised: give the --mean and --std that the model was trained with"
            )
            raise InputError(f"{found}, but {self.accuracy + gain:.0%} {cause}; {GO_ON}")
        near = max(self._above_chance(NEAR_CHANCE), 1 / self.classes + 2 * self._luck())
        if self.card:
            if _unlikely(self.correct, self.count, self._floor()):
                expected = f"far from its card's {self.card.clean_accuracy:.0%}"
                raise InputError(f"{found}, {expected}. Likely causes: {CAUSES_WITH_CARD}; {GO_ON}")
        elif self.accuracy <= near and _unlikely(self.correct, self.count, self._above_chance(WORKING)):
            raise InputError(f"{found}, near chance ({1 / self.classes:.1%}). {self._causes(normalised)}; {GO_ON}")

    def _causes(self, normalised: bool) -> str:
        if self.one_below > self.count / 2 and self.classes > 2:
            return "The labels seem to count from 1: add --class-map 1-based"
        causes = (
            "normalisation wrong or applied twice" if normalised else "normalisation omitted (--mean, --std)",
            "weights not loaded (--weights)",
            "classes in another order (--class-map)",
            "the wrong --dataset or --image-size",
        )
        return f"Likely causes: {', '.join(causes)}"


def _unlikely(successes: int, trials: int, probability: float) -> bool:
    """Whether so few successes would be a surprise."""
    from scipy.special import bdtr

    return bool(bdtr(successes, trials, probability) < DOUBT)

"""The views of `spectrum`. Each measures the examples image by image, and then sums the columns up."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.analysis import frequency
from robench.analysis.features import MOST_DIRECTIONS, Spectrum
from robench.analysis.layers import PENULTIMATE, Layers, as_vectors
from robench.analysis.spool import Spool, spool_file
from robench.attacks.base import Problem
from robench.errors import InputError
from robench.evaluation import judge
from robench.evaluation.measurement import Measurement, analysis_fields, measure
from robench.evaluation.task import Run
from robench.execution.chunk import Columns
from robench.loading.model_and_data import ModelAndData
from robench.results.analysis import FeatureSpectrum, FrequencyResponse, LayerSimilarity, SpectrumResult
from robench.runtime.numerics import true_float32
from robench.runtime.working_copy import working_copy

IMAGES_PER_FEATURE = 4
"""With fewer, the last eigenvectors fit the sampling noise of the clean images, which attacked ones do not share."""


class View(ABC):
    """Making one refuses what it cannot show, and so comes before any model is attacked."""

    fewest_images: ClassVar[int] = 1
    needs_clean: ClassVar[bool] = True
    spooled_width = 0
    """Of its column `features`, which is too large to keep in memory."""
    measurement: Measurement

    @abstractmethod
    def __init__(self, loaded: ModelAndData, device: torch.device, layers: list[str], cutoffs: list[int]) -> None: ...

    def take_clean(self, columns: Columns, features: Spool) -> None:
        self.clean = columns

    @abstractmethod
    def records(self, columns: Columns, features: Spool, fields: dict[str, Any]) -> Sequence[SpectrumResult]: ...


def spectrum_records(run: Run, views: list[View]) -> Iterator[SpectrumResult]:
    """For each attack, ε and view. All the views look at the same examples."""
    config, width = run.task.config, sum(view.spooled_width for view in views)
    with spool_file(len(run.runner.images) * width * (1 + len(config.pairs))) as file:
        if of_clean := [view.measurement for view in views if view.needs_clean]:
            clean = measure(run, None, config.threats[0], of_clean, spools={"features": (spool := Spool(file))})
            for view in views:
                view.take_clean(clean.columns, spool)
        for attack, threat in config.pairs:
            spool = Spool(file)
            measured = measure(run, attack, threat, [view.measurement for view in views], spools={"features": spool})
            for view in views:
                yield from view.records(measured.columns, spool, analysis_fields(run.task, attack, measured))


@contextmanager
def inspecting(loaded: ModelAndData, device: torch.device) -> Iterator[Layers]:
    with working_copy(loaded.classifier, device) as model:
        yield layers_of(model, loaded.images.read(slice(3)).to(device), loaded.name, loaded.class_count)


def layers_of(model: nn.Module, x: Tensor, name: str, classes: int) -> Layers:
    # Three images, since one or two could pass for the rows of some other tensor.
    return Layers(name, model, x[torch.arange(3) % len(x)], classes)


class Features(View):
    fewest_images = 10

    def __init__(self, loaded: ModelAndData, device: torch.device, layers: list[str], cutoffs: list[int]) -> None:
        with inspecting(loaded, device) as found:
            self.layer = found.require((layers or [PENULTIMATE])[0])
        self.name = f"{self.layer} of {loaded.name}"
        self.spooled_width = as_vectors(torch.empty(found.shapes[self.layer]), loaded.images.shape[1:]).shape[1]
        if min(self.spooled_width, len(loaded.images)) > MOST_DIRECTIONS:
            raise InputError(
                f"{self.name} has {self.spooled_width:,} features, beyond the limit of "
                f"{MOST_DIRECTIONS:,}: choose another --layer, or at most {MOST_DIRECTIONS} --samples"
            )
        self.measurement = partial(_features, loaded.name, loaded.class_count, self.layer)

    def take_clean(self, columns: Columns, features: Spool) -> None:
        self.spectrum = Spectrum.of(features)
        if not len(self.spectrum.eigenvalues):
            raise InputError(f"{self.name} is the same for every image, so it has no spectrum")
        self.alignment = self.spectrum.alignment(self.spectrum.eigenvectors)

    def records(self, columns: Columns, features: Spool, fields: dict[str, Any]) -> Sequence[SpectrumResult]:
        clean, attacked = self.spectrum, Spectrum.of(features)
        alignment = attacked.alignment(clean.eigenvectors)
        if fields["samples"] < IMAGES_PER_FEATURE * self.spooled_width:
            warning = (
                f"With so few images for {self.spooled_width:,} features, the last components' variation is noisy."
            )
            fields["findings"].append(warning)
        return [
            FeatureSpectrum(
                **fields,
                layer=self.layer,
                dimensions=len(clean.mean),
                eigenvalues=clean.normalised,
                pc_id=clean.pc_id,
                attacked_eigenvalues=attacked.normalised,
                attacked_pc_id=attacked.pc_id,
                alignment=self.alignment.tolist(),
                attacked_alignment=alignment.tolist(),
                variation=(alignment / self.alignment).tolist(),
            )
        ]


def _features(name: str, classes: int, layer: str, problem: Problem, x: Tensor) -> Columns:
    layers = layers_of(problem.model.unmodified, x, name, classes)
    with true_float32(x.device):
        features = problem.model.batcher.map(lambda part: as_vectors(layers.read(part, [layer])[layer], x.shape[2:]), x)
    if not features.isfinite().all():
        raise InputError(f"{layer} of {name} gives NaN or infinity, so it has no spectrum")
    return {"features": features.float()}


class Frequency(View):
    def __init__(self, loaded: ModelAndData, device: torch.device, layers: list[str], cutoffs: list[int]) -> None:
        self.cutoffs, self.measurement = cutoffs, partial(_bands, cutoffs)

    def records(self, columns: Columns, features: Spool, fields: dict[str, Any]) -> Sequence[SpectrumResult]:
        names = [f"{images}{band}_accuracy" for images in ("clean", "attacked") for band in ("", "_low", "_high")]
        accuracies = torch.cat([self.clean["band_correct"], columns["band_correct"]], 2).double().mean(0).tolist()
        energy = columns["energy"].double().sum(0)
        shares = (energy / energy.sum()).nan_to_num(0).tolist()
        return [
            FrequencyResponse(**fields, cutoff=cutoff, energy=shares, **dict(zip(names, row, strict=True)))
            for cutoff, row in zip(self.cutoffs, accuracies, strict=True)
        ]


def _bands(cutoffs: list[int], problem: Problem, x: Tensor) -> Columns:
    """`band_correct` is images × cut-offs × (whole image, low frequencies, high frequencies)."""

    def correct(version: Tensor) -> Tensor:
        return judge.score(problem.model, version, problem.criterion, set())["correct"]

    whole = correct(x)
    bands = [torch.stack([whole, *map(correct, frequency.reconstructions(x, cutoff))], 1) for cutoff in cutoffs]
    return {"band_correct": torch.stack(bands, 1), "energy": frequency.energy(x - problem.x_clean)}


class Similarity(View):
    needs_clean = False

    def __init__(self, loaded: ModelAndData, device: torch.device, layers: list[str], cutoffs: list[int]) -> None:
        with inspecting(loaded, device) as found:
            self.layers = [*map(found.require, layers)] or found.outline()
        self.measurement = partial(_similarity, loaded.name, loaded.class_count, self.layers)

    def records(self, columns: Columns, features: Spool, fields: dict[str, Any]) -> Sequence[SpectrumResult]:
        similarity = columns["similarity"].double().mean(0).tolist()
        return [LayerSimilarity(**fields, layers=["input", *self.layers], similarity=similarity)]


def _similarity(name: str, classes: int, names: list[str], problem: Problem, x: Tensor) -> Columns:
    layers = layers_of(problem.model.unmodified, x, name, classes)

    def cosines(clean: Tensor, attacked: Tensor) -> Tensor:
        before, after = (layers.read(part, names) for part in (clean, attacked))
        pairs = [(clean, attacked), *((before[layer], after[layer]) for layer in names)]
        vectors = ([tensor.reshape(len(clean), -1).float() for tensor in pair] for pair in pairs)
        return torch.stack([functional.cosine_similarity(one, two, eps=1e-20) for one, two in vectors], 1).clamp(-1, 1)

    with true_float32(x.device):
        return {"similarity": problem.model.batcher.map(cosines, problem.x_clean, x)}


VIEWS: dict[str, type[View]] = {"features": Features, "frequency": Frequency, "layers": Similarity}

"""The views of `spectrum`. Each sees an attack's examples batch by batch, and then concludes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from robench.analysis import frequency
from robench.analysis.features import MOST_DIRECTIONS, Spectrum
from robench.analysis.layers import PENULTIMATE, as_vectors
from robench.analysis.spool import Spool, spool_file
from robench.attacks.criterion import Criterion
from robench.attacks.model import AttackModel
from robench.errors import InputError
from robench.evaluation import judge
from robench.evaluation.measurement import Batch, Inquiry, layers_of
from robench.loading.model_and_data import ModelAndData
from robench.results.spectrum import FeatureSpectrum, FrequencyResponse, LayerSimilarity, SpectrumResult
from robench.runtime.device import true_float32

IMAGES_PER_FEATURE = 4
"""With fewer, the last eigenvectors are fitted to the clean images' own chance, which attacked ones do not share."""


@dataclass(frozen=True)
class Choices:
    layers: list[str]
    cutoffs: list[int]


class View(ABC):
    """Making one refuses what it cannot show, and so comes before any model is attacked."""

    fewest_images: ClassVar[int] = 1

    def __init__(self, inquiry: Inquiry, loaded: ModelAndData, choices: Choices) -> None:
        self.inquiry, self.loaded, self.choices = inquiry, loaded, choices

    def begin(self, probe: AttackModel, cleanup: ExitStack) -> None:
        self.probe = probe

    @abstractmethod
    def see(self, batch: Batch) -> None: ...

    @abstractmethod
    def conclude(self, heading: dict[str, Any]) -> Sequence[SpectrumResult]:
        """The records of the batches seen since the last call."""


@contextmanager
def _exactly(probe: AttackModel) -> Iterator[None]:
    with torch.no_grad(), true_float32(probe.device):
        yield


class Features(View):
    fewest_images = 10

    def __init__(self, inquiry: Inquiry, loaded: ModelAndData, choices: Choices) -> None:
        super().__init__(inquiry, loaded, choices)
        with inquiry.layers(loaded) as layers:
            self.layer = layers.require((choices.layers or [PENULTIMATE])[0])
        shape = layers.shapes[self.layer]
        self.width = as_vectors(torch.empty(shape), loaded.images.shape[1:]).shape[1]
        if min(self.width, len(loaded.images)) > MOST_DIRECTIONS:
            raise InputError(
                f"{self.layer} of {loaded.name} has {self.width:,} features, beyond the limit of "
                f"{MOST_DIRECTIONS:,}: choose another --layer, or at most {MOST_DIRECTIONS} --samples"
            )

    def begin(self, probe: AttackModel, cleanup: ExitStack) -> None:
        super().begin(probe, cleanup)
        inquiry, loaded = self.inquiry, self.loaded
        self.layers = layers_of(loaded, probe.unmodified, probe.device)
        self._file = cleanup.enter_context(spool_file(len(loaded.images) * self.width * (1 + len(inquiry.trials))))
        self.attacked, clean = Spool(self._file), Spool(self._file)
        for x, _ in inquiry.batches(loaded.images):
            clean.append(self._features(x))
        self.clean = Spectrum.of(clean)
        if not len(self.clean.eigenvalues):
            raise InputError(f"{self.layer} of {loaded.name} is the same for every image, so it has no spectrum")
        self.alignment = self.clean.alignment(self.clean.eigenvectors)

    def _features(self, x: Tensor) -> Tensor:
        def read(part: Tensor) -> Tensor:
            return as_vectors(self.layers.read(part, [self.layer])[self.layer], x.shape[2:])

        with _exactly(self.probe):
            features = self.probe.batcher.map(read, x)
        if not features.isfinite().all():
            raise InputError(f"{self.layer} of {self.loaded.name} gives NaN or infinity, so it has no spectrum")
        return features

    def see(self, batch: Batch) -> None:
        self.attacked.append(self._features(batch.attacked))

    def conclude(self, heading: dict[str, Any]) -> Sequence[SpectrumResult]:
        attacked, self.attacked = Spectrum.of(self.attacked), Spool(self._file)
        alignment = attacked.alignment(self.clean.eigenvectors)
        if len(self.loaded.images) < IMAGES_PER_FEATURE * self.width:
            warning = f"So few images for {self.width:,} features distort the variation of the last components."
            heading = heading | {"findings": [*heading["findings"], warning]}
        return [
            FeatureSpectrum(
                **heading,
                layer=self.layer,
                dimensions=len(self.clean.mean),
                eigenvalues=self.clean.normalised,
                pc_id=self.clean.pc_id,
                attacked_eigenvalues=attacked.normalised,
                attacked_pc_id=attacked.pc_id,
                alignment=self.alignment.tolist(),
                attacked_alignment=alignment.tolist(),
                variation=(alignment / self.alignment).tolist(),
            )
        ]


class Frequency(View):
    def begin(self, probe: AttackModel, cleanup: ExitStack) -> None:
        super().begin(probe, cleanup)
        self.clean = torch.stack([self._correct(*batch) for batch in self.inquiry.batches(self.loaded.images)]).sum(0)
        self.attacked, self.energy = torch.zeros_like(self.clean), torch.zeros(frequency.FREQUENCIES).double()

    def _correct(self, x: Tensor, criterion: Criterion) -> Tensor:
        """For each cut-off: how many are right whole, from the low frequencies, and from the high ones."""

        def count(version: Tensor) -> float:
            return float(judge.rule(self.probe, version, criterion, set()).correct.sum())

        whole = count(x)
        rows = [[whole, *map(count, frequency.reconstructions(x, cutoff))] for cutoff in self.choices.cutoffs]
        return torch.tensor(rows, dtype=torch.float64)

    def see(self, batch: Batch) -> None:
        self.attacked += self._correct(batch.attacked, batch.criterion)
        self.energy += frequency.energy(batch.attacked - batch.clean)

    def conclude(self, heading: dict[str, Any]) -> Sequence[SpectrumResult]:
        names = [f"{images}{band}_accuracy" for images in ("clean", "attacked") for band in ("", "_low", "_high")]
        accuracies = (torch.cat([self.clean, self.attacked], 1) / len(self.loaded.images)).tolist()
        shares = (self.energy / self.energy.sum()).nan_to_num(0).tolist()
        self.attacked.zero_()
        self.energy.zero_()
        return [
            FrequencyResponse(**heading, cutoff=cutoff, energy=shares, **dict(zip(names, row, strict=True)))
            for cutoff, row in zip(self.choices.cutoffs, accuracies, strict=True)
        ]


class Similarity(View):
    def __init__(self, inquiry: Inquiry, loaded: ModelAndData, choices: Choices) -> None:
        super().__init__(inquiry, loaded, choices)
        with inquiry.layers(loaded) as layers:
            self.names = [*map(layers.require, choices.layers)] or layers.outline()

    def begin(self, probe: AttackModel, cleanup: ExitStack) -> None:
        super().begin(probe, cleanup)
        self.layers = layers_of(self.loaded, probe.unmodified, probe.device)
        self.total = torch.zeros(1 + len(self.names), dtype=torch.float64)

    def _cosines(self, clean: Tensor, attacked: Tensor) -> Tensor:
        before, after = (self.layers.read(x, self.names) for x in (clean, attacked))
        pairs = [(clean, attacked), *((before[name], after[name]) for name in self.names)]
        return torch.stack([_cosine(one.reshape(len(one), -1), two.reshape(len(two), -1)) for one, two in pairs], 1)

    def see(self, batch: Batch) -> None:
        with _exactly(self.probe):
            self.total += self.probe.batcher.map(self._cosines, batch.clean, batch.attacked).cpu().double().sum(0)

    def conclude(self, heading: dict[str, Any]) -> Sequence[SpectrumResult]:
        similarity = (self.total / len(self.loaded.images)).tolist()
        self.total.zero_()
        return [LayerSimilarity(**heading, layers=["input", *self.names], similarity=similarity)]


def _cosine(one: Tensor, two: Tensor) -> Tensor:
    return functional.cosine_similarity(one.float(), two.float(), eps=1e-20).clamp(-1, 1)


VIEWS: dict[str, type[View]] = {"features": Features, "frequency": Frequency, "layers": Similarity}

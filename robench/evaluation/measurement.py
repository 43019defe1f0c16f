"""What `transfer_matrix`, `detect`, `spectrum` and `explain` share: options, and a stream of full-strength examples."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robench import progress
from robench.analysis.layers import Layers
from robench.attacks.base import Attack
from robench.attacks.criterion import Criterion
from robench.attacks.findings import SUSPECT, Finding, sentences
from robench.attacks.full_strength import Attempt, FullStrength, craft, parse_full_strength
from robench.attacks.model import AttackModel
from robench.attacks.threats import Threat, searchable
from robench.data.images import VALUES_AT_A_TIME, ImageSet
from robench.errors import InputError
from robench.evaluation.task import parse_threats, torch_defaults
from robench.loading.model_and_data import LoadOptions, Model, ModelAndData, load_model_and_data
from robench.loading.options import positive_count, whole_number
from robench.models.dct import require_whole_blocks
from robench.quantities import listed
from robench.runtime.device import pick_device
from robench.runtime.seeding import derive_seed, seeded
from robench.runtime.working_copy import working_copy

Models = Model | Sequence[Model]
Radii = float | str | Sequence[float | str] | None
Names = str | Sequence[str] | None
Trial = tuple[Attack, Threat]

USUAL_EPS = {"linf": 8 / 255, "l2": 0.5, "dct": 0.003}


class InquiryOptions(LoadOptions, total=False):
    norm: str
    steps: int | None
    step_size: str | float | None
    random_start: bool | None
    device: str | torch.device | None
    batch_size: int | None
    seed: int


@dataclass(frozen=True)
class Batch:
    """On the device."""

    clean: Tensor
    attacked: Tensor
    criterion: Criterion

    @property
    def pixel_distance(self) -> float:
        return float((self.attacked - self.clean).abs().max())


@dataclass(frozen=True)
class Inquiry:
    attacks: list[Attack]
    threats: list[Threat]
    """By rising ε."""
    device: torch.device
    batch_size: int | None
    seed: int
    tuning: dict[str, Any]
    source: dict[str, Any]

    @classmethod
    def plan(cls, attack: Names, eps: Radii, options: Mapping[str, Any], usual: Sequence[float] = (1,)) -> "Inquiry":
        """Without `eps`, the radii are `usual` times the norm's usual ε."""
        source = {key: value for key, value in options.items() if value is not None}
        tuning: dict[str, Any] = {
            key: source.pop(key) for key in ("steps", "step_size", "random_start") if key in source
        }
        norm, batch_size = source.pop("norm", "linf"), source.pop("batch_size", None)
        if (usual_eps := USUAL_EPS.get(norm.lower())) is None:
            raise InputError(f"this command takes --norm {', '.join(USUAL_EPS)}, not {norm}")
        threats = parse_threats(norm, [share * usual_eps for share in usual] if eps is None else eps)
        attacks = parse_full_strength(listed(attack), **tuning)
        for chosen in attacks:
            chosen.check(searchable(threats[0]), False)
        batch_size = None if batch_size is None else positive_count(batch_size, "batch-size")
        device, seed = pick_device(source.pop("device", None)), whole_number(source.pop("seed", 0), "seed")
        return cls(attacks, threats, device, batch_size, seed, tuning, source)

    @property
    def trials(self) -> list[Trial]:
        return [(attack, threat) for attack in self.attacks for threat in self.threats]

    def subjects(self, models: Models, fewest: int, purpose: str) -> list[ModelAndData]:
        """All are loaded and checked before any is attacked."""
        subjects = [load_model_and_data(model, device=self.device, **self.source) for model in listed(models) or [None]]
        for loaded, name in zip(subjects, distinct([loaded.name for loaded in subjects]), strict=True):
            loaded.name = name
            self.check(loaded.images)
            if len(loaded.images) < fewest:
                raise InputError(f"{purpose} needs at least {fewest} images, not {len(loaded.images)}: see --samples")
        return subjects

    def check(self, images: ImageSet) -> None:
        if self.threats[0].norm == "dct":
            require_whole_blocks(*images.shape[1:])

    def batches(self, images: ImageSet) -> Iterator[tuple[Tensor, Criterion]]:
        """Their size does not depend on `--batch-size`, and so nor do the results."""
        values = VALUES_AT_A_TIME * (16 if self.device.type == "cuda" else 1)
        for rows in torch.arange(len(images)).split(max(1, values // math.prod(images.shape))):
            yield images.read(rows).to(self.device), Criterion(images.labels[rows].to(self.device))

    def examples(
        self, name: str, probes: Sequence[AttackModel], images: ImageSet, trial: Trial, findings: set[Finding]
    ) -> Iterator[Batch]:
        """Adds to `findings` what it learns."""
        attack, threat = trial
        with progress.task(f"{name}: {attack.name}", len(images)) as advance:
            for index, (clean, criterion) in enumerate(self.batches(images)):
                with seeded(derive_seed(self.seed, index)):
                    attacked = craft(attack, Attempt(probes, threat, clean, criterion, findings, advance))
                yield Batch(clean, attacked, criterion)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keeps what a model prints out of the result, and what it draws at random out of the caller's generators."""
        with contextlib.redirect_stdout(sys.stderr), torch_defaults(self.device), seeded(derive_seed(self.seed)):
            yield

    @contextlib.contextmanager
    def layers(self, loaded: ModelAndData) -> Iterator[Layers]:
        with working_copy(loaded.classifier, self.device) as model:
            yield layers_of(loaded, model, self.device)

    def heading(self, loaded: ModelAndData, trial: Trial, findings: set[Finding]) -> dict[str, Any]:
        """The fields of an InquiryRecord."""
        attack, threat = trial
        return {
            "model": loaded.name,
            "dataset": loaded.images.name,
            "norm": threat.norm,
            "eps": threat.eps,
            "attack": attack.name,
            "steps": steps_of(attack),
            "samples": len(loaded.images),
            "verdict": "suspect" if findings & SUSPECT else "ok",
            "findings": sentences(findings),
            "seed": self.seed,
            "model_checksum": loaded.checksum,
            "data_fingerprint": loaded.images.fingerprint,
        }


def layers_of(loaded: ModelAndData, model: nn.Module, device: torch.device) -> Layers:
    # Three images, since one or two could pass for the rows of some other tensor.
    sample = loaded.images.read(torch.arange(3) % len(loaded.images)).to(device)
    return Layers(loaded.name, model, sample, loaded.class_count)


def steps_of(attack: Attack) -> int | None:
    return attack.steps if isinstance(attack, FullStrength) else None


def distinct(names: Sequence[str]) -> list[str]:
    """Two models in memory may well both be called Sequential."""
    return [
        f"{name} ({names[: at + 1].count(name)})" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]

"""`robench.transfer_matrix`: how well examples made on one model fool the others."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, Unpack

from robench import progress
from robench.analysis.spool import Spool, spool_file
from robench.api.models import list_models
from robench.attacks.findings import Finding
from robench.attacks.full_strength import FullStrength
from robench.errors import InputError
from robench.evaluation.measurement import Inquiry, InquiryOptions, Models, Names, Radii
from robench.evaluation.transfer import Examples, score_target
from robench.loading.group import ModelGroup
from robench.loading.model_and_data import Model
from robench.quantities import listed
from robench.registry.card import IN_MEMORY, LAST
from robench.results.store import store_run
from robench.results.transfer import TransferResult

QUICK_ENTRIES = ["small-cnn", "resnet18", "sf-resnet18"]


def transfer_matrix(
    models: Models = None,
    *,
    sources: Models = None,
    targets: Models = None,
    eps: Radii = None,
    attack: Names = "pgd",
    ensemble: bool = False,
    store: bool = True,
    **options: Unpack[InquiryOptions],
) -> list[TransferResult]:
    """Attacks each source once, scores every target on those same images, and returns a record for each cell.

    Arguments have the names and meanings of the options of `robench transfer-matrix`.
    """
    inquiry = Inquiry.plan(attack, eps, options)
    cast = _Cast.of(listed(models), listed(sources), listed(targets), inquiry.source)
    groups = [[index] for index in cast.sources]
    if ensemble:
        _check_ensemble(inquiry, cast.sources)
        groups.append(cast.sources)
    with inquiry.running(), ExitStack() as cleanup:
        panel = ModelGroup(cast.models, inquiry, cleanup)
        sets = len(groups) * len(inquiry.trials)
        file = cleanup.enter_context(spool_file(sets * len(panel.images) * math.prod(panel.images.shape)))
        made = [examples for group in groups for examples in _attack(panel, group, file)]
        repeat = _repeat(panel, cast) | {"attack": listed(attack), "ensemble": ensemble}
        # Making a set of examples is paid for once: by its white-box cell, or else by its first.
        payers = [next((at for at in one.sources if at in cast.targets), cast.targets[0]) for one in made]
        columns = [score_target(panel, at, made, [payer == at for payer in payers], repeat) for at in cast.targets]
    results = [cell for row in zip(*columns, strict=True) for cell in row]
    if store:
        store_run("transfer-matrix", results)
    return results


@dataclass(frozen=True)
class _Cast:
    """Each model once, and which of them play which part."""

    models: list[Model]
    sources: list[int]
    targets: list[int]

    @classmethod
    def of(cls, models: list[Model], sources: list[Model], targets: list[Model], source: dict[str, Any]) -> "_Cast":
        if models and sources and targets:
            raise InputError("--sources and --targets leave nothing for --models to say: leave it out")
        others = models or sources or targets or ([None] if "arch" in source else _usual_models(source.get("dataset")))
        parts = [list(dict.fromkeys(part or others)) for part in (sources, targets)]
        everyone = list(dict.fromkeys([*parts[0], *parts[1]]))
        return cls(everyone, *([everyone.index(model) for model in part] for part in parts))


def _usual_models(dataset: Any) -> list[Any]:
    """The largest group of the user's entries that are tested on the same images, or else quick ones on digits."""
    groups: dict[tuple[object, ...], list[str]] = {}
    cards = [card for card in list_models(dataset) if card.source == "user" and card.dataset != IN_MEMORY]
    # A training run's last checkpoint is no second model.
    twins = {(card.name + LAST, card.run) for card in cards if card.run}
    for card in cards:
        if (card.name, card.run) not in twins:
            alike = card.dataset, card.split, card.class_count, card.data_options.get("part")
            groups.setdefault(alike, []).append(f"{card.name}@{card.dataset}")
    chosen = max(groups.values(), key=len, default=[])
    if len(chosen) < 2:
        if dataset not in (None, "digits"):
            raise InputError("fewer than two of your models are registered for this data set: name some with --models")
        chosen = [f"{name}@digits" for name in QUICK_ENTRIES]
    progress.say(f"Comparing {', '.join(chosen)}. --models chooses others.")
    return chosen


def _check_ensemble(inquiry: Inquiry, sources: Sequence[int]) -> None:
    if len(sources) < 2:
        raise InputError("--ensemble needs at least two sources")
    for attack in inquiry.attacks:
        if not isinstance(attack, FullStrength):
            raise InputError(f"{attack.name} attacks one model at a time: leave out --ensemble, or use pgd or mi-fgsm")


def _attack(panel: ModelGroup, sources: list[int], file: IO[bytes]) -> list[Examples]:
    inquiry, name, made = panel.inquiry, " + ".join(panel.names[index] for index in sources), []
    with ExitStack() as stack:
        probes = [stack.enter_context(panel.probing(index))[1] for index in sources]
        for trial in inquiry.trials:
            spool, findings = Spool(file), set[Finding]()
            for batch in inquiry.examples(name, probes, panel.images, trial, findings):
                spool.append(batch.attacked)
            made.append(Examples(name, sources, *trial, spool, findings, panel.charge()))
    return made


def _repeat(panel: ModelGroup, cast: _Cast) -> dict[str, Any]:
    """The arguments of `transfer_matrix` that repeat the run."""
    inquiry, origins = panel.inquiry, [member.loaded.origin for member in panel.members]
    shared = {key: value for key, value in origins[0].items() if key in {"dataset", "data_root", *inquiry.source}}
    return shared | {
        "sources": [origins[index]["model"] for index in cast.sources],
        "targets": [origins[index]["model"] for index in cast.targets],
        "eps": [threat.eps for threat in inquiry.threats],
        "norm": inquiry.threats[0].norm,
        **inquiry.tuning,
        "batch_size": inquiry.batch_size,
        "seed": inquiry.seed,
    }

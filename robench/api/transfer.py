"""`robench.transfer_matrix`: how well examples made on one model fool the others."""

from typing import Any, Unpack

from robench import progress
from robench.api.models import list_models
from robench.attacks.transfer.attack import FullStrength
from robench.errors import InputError
from robench.evaluation.config import EvalOptions, Models, Names, Radii, parse_options, take_models
from robench.evaluation.transfer import transfer_cells
from robench.loading.group import ModelGroup
from robench.quantities import listed
from robench.registry.card import IN_MEMORY, LAST
from robench.results.attack import TransferResult

DEMO_MODELS = ["tiny-cnn@digits", "tiny-resnet@digits", "tiny-resnet-at@digits"]
DEMO_EPS_FACTOR = 4
"""The digits are nearly black and white, so at the usual ε hardly any example transfers."""


def transfer_matrix(
    models: Models = None,
    *,
    sources: Models = None,
    targets: Models = None,
    eps: Radii = None,
    attack: Names = "affine",
    ensemble: bool = False,
    **options: Unpack[EvalOptions],
) -> list[TransferResult]:
    """Attacks each source once, scores every target on those same images, and returns a record for each cell.

    Arguments have the names and meanings of the options of `robench transfer-matrix`.
    """
    models, sources, targets = listed(models), listed(sources), listed(targets)
    if models and sources and targets:
        raise InputError("--sources and --targets leave nothing for --models to say: leave it out")
    default = models or sources or targets or ([None] if options.get("arch") else _usual_models(options.get("dataset")))
    usual = [DEMO_EPS_FACTOR if default is DEMO_MODELS else 1]
    config, executor, loading = parse_options(attack, eps, options, usual=usual, full_strength=True)
    sources, targets = (list(dict.fromkeys(part or default)) for part in (sources, targets))
    everyone = take_models(list(dict.fromkeys([*sources, *targets])), loading)
    rows, columns = (
        [at for model in part for at, one in enumerate(everyone) if one.model == model] for part in (sources, targets)
    )
    attacked = [[index] for index in rows]
    if ensemble:
        if len(rows) < 2:
            raise InputError("--ensemble needs at least two sources")
        if others := [one.name for one in config.attacks if not isinstance(one, FullStrength)]:
            raise InputError(f"{others[0]} attacks one model at a time: leave out --ensemble, or use affine or pgd")
        attacked.append(rows)
    with executor:
        group = ModelGroup(everyone, executor.device, loading)
        origins = [member.origin for member in group.members]
        repeat = {key: value for key, value in origins[0].items() if key in {"dataset", "data_root", *loading}}
        for key, part in (("sources", rows), ("targets", columns)):
            repeat[key] = [origins[at]["model"] for at in part if everyone[at].weights == everyone[0].weights]
        if weights := list(dict.fromkeys(one.weights for one in everyone if one.weights)):
            repeat["weights"] = weights if len(weights) > 1 else weights[0]
        if everyone[0].name:
            repeat["name"] = [member.name for member in group.members]
        repeat |= config.as_arguments() | {"ensemble": ensemble}
        results = transfer_cells(group, attacked, columns, config, executor, repeat)
        executor.store_results("transfer-matrix", results)
    return results


def _usual_models(dataset: Any) -> list[Any]:
    """The largest group of the user's entries that are tested on the same images, or else the demonstration's."""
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
        chosen = DEMO_MODELS
    progress.say(f"Comparing {', '.join(chosen)}. --models chooses others.")
    return chosen

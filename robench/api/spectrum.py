"""`robench.spectrum`: what an attack does to a model's features, frequencies and layers."""

from typing import Unpack

from robench.analysis.frequency import FREQUENCIES
from robench.errors import InputError, unknown_name
from robench.evaluation.config import EvalOptions, Models, Names, Radii, parse_options, take_models
from robench.evaluation.measurement import load_tasks
from robench.evaluation.spectrum import VIEWS, spectrum_records
from robench.quantities import listed
from robench.results.analysis import SpectrumResult


def spectrum(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: Names = None,
    view: Names = "features",
    layer: Names = None,
    cutoff: int | str | list[int] | list[str] | None = None,
    **options: Unpack[EvalOptions],
) -> list[SpectrumResult]:
    """Returns a record for each model, attack, ε and view. All the views look at the same examples.

    Arguments have the names and meanings of the options of `robench spectrum`.
    """
    names = _view_names(listed(view), listed(layer), listed(cutoff))
    cutoffs = sorted({_cutoff(value) for value in listed(cutoff) or [1]})
    attack = attack or ("fgsm,pgd,cw" if "features" in names else "pgd")
    config, executor, loading = parse_options(attack, eps, options, usual=[0.5], full_strength=True)
    models = take_models(model, loading)
    kinds, device = [VIEWS[name] for name in names], executor.device
    results: list[SpectrumResult] = []
    with executor:
        tasks = load_tasks(models, config, device, loading, max(kind.fewest_images for kind in kinds), "a spectrum")
        views = [[kind(task.loaded, device, listed(layer), cutoffs) for kind in kinds] for task in tasks]
        for task in tasks:
            with task.started(executor) as run:
                results += spectrum_records(run, views.pop(0))  # popped, since a view comes to hold a spectrum
    return sorted(results, key=lambda row: names.index(row.view))


def _view_names(given: list[str], layers: list[str], cutoffs: list[object]) -> list[str]:
    names = [name for one in given or ["features"] for name in (VIEWS if one.lower() == "all" else [one.lower()])]
    if unknown := set(names) - VIEWS.keys():
        raise unknown_name("view", min(unknown), [*VIEWS, "all"])
    if cutoffs and "frequency" not in names:
        raise InputError("--cutoff is for --view frequency")
    if layers and set(names) == {"frequency"}:
        raise InputError("--layer is for --view features or layers")
    if len(layers) > 1 and "features" in names:
        raise InputError("--view features takes one --layer")
    return list(dict.fromkeys(names))


def _cutoff(value: object) -> int:
    if not (str(value).isdecimal() and 0 < int(str(value)) < FREQUENCIES):
        raise InputError(f"--cutoff counts the frequencies that are low, from 1 to {FREQUENCIES - 1}, not {value}")
    return int(str(value))

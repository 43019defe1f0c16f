"""`robench.spectrum`: what an attack does to a model's features, frequencies and layers."""

from contextlib import ExitStack
from typing import Unpack

from robench.analysis.frequency import FREQUENCIES
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.errors import InputError, unknown_name
from robench.evaluation.measurement import Inquiry, InquiryOptions, Models, Names, Radii
from robench.evaluation.spectrum import VIEWS, Choices, View
from robench.execution.runner import probing
from robench.loading.model_and_data import ModelAndData
from robench.quantities import listed
from robench.results.spectrum import SpectrumResult


def spectrum(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: Names = None,
    view: Names = "features",
    layer: Names = None,
    cutoff: int | str | list[int] | list[str] | None = None,
    **options: Unpack[InquiryOptions],
) -> list[SpectrumResult]:
    """Returns a record for each model, attack, ε and view. All the views look at the same examples.

    Arguments have the names and meanings of the options of `robench spectrum`.
    """
    names = _view_names(listed(view), listed(layer), listed(cutoff))
    choices = Choices(listed(layer), sorted({_cutoff(value) for value in listed(cutoff) or [1]}))
    inquiry = Inquiry.plan(attack or ("fgsm,pgd,cw" if "features" in names else "pgd"), eps, options, usual=[0.5])
    kinds = [VIEWS[name] for name in names]
    results: list[SpectrumResult] = []
    with inquiry.running():
        subjects = inquiry.subjects(model, max(kind.fewest_images for kind in kinds), "a spectrum")
        waiting = [[kind(inquiry, loaded, choices) for kind in kinds] for loaded in subjects]
        for loaded in subjects:
            views = waiting.pop(0)
            with probing(loaded, inquiry.device, inquiry.batch_size) as probe, ExitStack() as cleanup:
                for one in views:
                    one.begin(probe, cleanup)
                results += _look(inquiry, loaded, probe, views)
    return sorted(results, key=lambda row: names.index(row.view))


def _look(inquiry: Inquiry, loaded: ModelAndData, probe: AttackModel, views: list[View]) -> list[SpectrumResult]:
    results: list[SpectrumResult] = []
    for trial in inquiry.trials:
        findings, distance = set[Finding](), 0.0
        for batch in inquiry.examples(loaded.name, [probe], loaded.images, trial, findings):
            distance = max(distance, batch.pixel_distance)
            for view in views:
                view.see(batch)
        heading = inquiry.heading(loaded, trial, findings) | {"pixel_distance": distance}
        results += [row for view in views for row in view.conclude(heading)]
    return results


def _view_names(given: list[str], layers: list[str], cutoffs: list[object]) -> list[str]:
    names = [name for one in given or ["features"] for name in (VIEWS if one.lower() == "all" else [one.lower()])]
    for name in set(names) - VIEWS.keys():
        raise unknown_name("view", name, [*VIEWS, "all"])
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

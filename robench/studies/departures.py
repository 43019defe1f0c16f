"""Which settings of a size differ from the paper's."""

from collections.abc import Iterator
from typing import Any

from robench.results.report import Departure
from robench.studies.plan import StudyPlan
from robench.studies.work import Column, StudyModel

KINDS = ("table and figure", "model", "measure")
UNSET = {"training images": "all", "test images": "all"}


def departures(plan: StudyPlan, paper: StudyPlan) -> list[Departure]:
    found: dict[tuple[str, ...], dict[str, None]] = {}
    everyone: dict[str, dict[str, None]] = {}
    for kind, name, in_paper, here in _pairs(plan, paper):
        everyone.setdefault(kind, {})[name] = None
        for key in here if in_paper.keys() == here.keys() else ["model"]:
            if in_paper[key] != here[key]:
                found.setdefault((kind, key, _text(key, in_paper[key]), _text(key, here[key])), {})[name] = None
    return [
        Departure(setting=key, paper=paper_text, here=text, of=_listed(kind, list(names), list(everyone[kind])))
        for (kind, key, paper_text, text), names in sorted(found.items(), key=lambda item: KINDS.index(item[0][0]))
    ]


def _listed(kind: str, some: list[str], everyone: list[str]) -> str:
    others = [name for name in everyone if name not in some]
    if len(some) <= len(others) + 1:
        return ", ".join(some)
    return f"every {kind} but {', '.join(others)}" if others else f"every {kind}"


def _pairs(plan: StudyPlan, paper: StudyPlan) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """For everything that was run: its kind and name, its settings in the paper, and its settings here."""
    for section in plan.sections:
        columns = [row.column for row in section.rows if row.measured]
        dataset = section.entry.dataset
        models = [model for model, seeds in section.models.items() if seeds]
        if models:
            yield KINDS[0], section.name, {"data set": dataset}, {"data set": section.dataset}
        for model in dict.fromkeys([*models, *(column.source for column in columns if column.source)]):
            yield "model", model, _of_model(paper.seeds_of(model, dataset)), _of_model(plan.seeds_of(model, dataset))
        for measure in dict.fromkeys(column.measure for column in columns):
            yield "measure", measure, _of_measure(paper.columns[measure]), _of_measure(plan.columns[measure])


def _of_model(seeds: list[StudyModel]) -> dict[str, Any]:
    first = seeds[0]
    if first.registered:
        return {"model": f"{first.registered}, as registered"}
    counts = {"seeds": [one.seed for one in seeds], "training images": first.samples, "test images": first.test_samples}
    return {"model": first.arch, **counts, **first.recipe.model_dump()}


def _of_measure(columns: list[Column]) -> dict[str, Any]:
    names = {"samples": "test images", "steps": "attack steps", "step_size": "attack step size"}
    each = [dict(one.settings) | {"read": one.read, "source": one.source, "last": one.last} for one in columns]
    values = {key: list(dict.fromkeys(settings[key] for settings in each)) for key in each[0]}
    return {names.get(key, key): own[0] if len(own) == 1 else own for key, own in values.items()}


def _text(key: str, value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(_text(key, one) for one in value)
    if value is None:
        return UNSET.get(key, "default")
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)

"""`robench.explain`: what models look at as an attack grows."""

from dataclasses import replace
from typing import Unpack

from robench.data.selection import checked_index
from robench.errors import InputError
from robench.evaluation.config import EvalOptions, Models, Radii, parse_options, take_models
from robench.evaluation.explanation import explanations, make_examples
from robench.evaluation.spectrum import inspecting
from robench.evaluation.task import EvalTask
from robench.loading.group import ModelGroup
from robench.loading.models import Model
from robench.loading.names import NamedModel
from robench.quantities import listed, positive_count
from robench.results.analysis import Explanation

USUAL_IMAGES, MOST_IMAGES = 4, 64


def explain(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: str | None = None,
    source: Model = None,
    layer: str | None = None,
    **options: Unpack[EvalOptions],
) -> list[Explanation]:
    """Returns a record for each image, model and ε, starting with the clean image at ε = 0.

    Each model is attacked itself, or all are shown the examples made on `source`. Arguments have the names and
    meanings of the options of `robench explain`.
    """
    chosen = None if (given := options.get("index")) is None else checked_index(given)
    # Images are picked because sieve broke them, and a weaker attack might not.
    attack = attack or ("sieve" if chosen and source is None else "pgd")
    full_strength = attack != "sieve" or source is not None
    config, executor, loading = parse_options(attack, eps, options, usual=[0.5, 1, 2], full_strength=full_strength)
    usual = len(chosen) if isinstance(chosen, list) else USUAL_IMAGES
    samples = loading["samples"] = positive_count(loading.get("samples", usual), "samples")
    if samples > MOST_IMAGES:
        raise InputError(f"a picture grid holds at most {MOST_IMAGES} images, not {samples}: lower --samples")
    if len(config.attacks) > 1 or len(listed(source)) > 1:
        raise InputError("a picture grid shows one --attack from one --source")
    config.threats = list(dict.fromkeys([replace(config.threats[0], eps=0.0), *config.threats]))
    shown = take_models(list(dict.fromkeys(listed(model))), loading)
    sources = [one for one in shown if source is not None and [one.model] == listed(source)][:1]
    sources = sources or [NamedModel(one, shown[0].weights) for one in listed(source)]
    models = list(dict.fromkeys([*shown, *sources]))
    results: list[Explanation] = []
    with executor:
        group = ModelGroup(models, executor.device, loading)
        tasks, shared = [EvalTask(member, config) for member in group.members], None
        if layer:
            for index in range(len(shown)):
                with group.in_memory(index) as loaded, inspecting(loaded, executor.device) as layers:
                    layers.require(layer, spatial=True)
        if sources:
            with group.in_memory(index := models.index(sources[0])) as loaded:
                shared = loaded.name, make_examples(tasks[index], executor)
        for index, task in enumerate(tasks[: len(shown)]):
            with group.in_memory(index) as loaded:
                name, examples = shared or (loaded.name, make_examples(task, executor))
                results += explanations(task, executor.device, layer, name, examples)
    return sorted(results, key=lambda row: row.image)

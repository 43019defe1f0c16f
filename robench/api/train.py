"""`robench train`."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from robench import progress
from robench.data.named import DEFAULT
from robench.data.sources import Data
from robench.errors import InputError
from robench.evaluation.before_after import FineTuningEvaluation
from robench.evaluation.config import take
from robench.files import PathLike, check_writable
from robench.loading.models import Model
from robench.loading.names import weights_files
from robench.loading.options import LoadOptions, checked_options
from robench.loading.registered import choose_entry
from robench.loading.starting_model import OldModel, plan_from_hub, plan_from_model
from robench.models.hubs import HUBS
from robench.quantities import require_positive, whole_number
from robench.registry import Card, store
from robench.registry.card import LAST, check_name, slug
from robench.results.training import Epoch, TrainResult
from robench.runtime.numerics import reproducible
from robench.training.distributed import joining
from robench.training.plan import TrainingPlan, make_plan, recipe_of
from robench.training.recipe import Recipe, load_recipe
from robench.training.run import LOG_FILE, STATE_FILE, TrainingRun, run_folder

FROM_SCRATCH = ("samples", "data_root", "labels")
"""The loading options that also apply when there is no model to load."""


def train(
    arch: str | None = None,
    dataset: Data = None,
    recipe: PathLike | Mapping[str, Any] | None = None,
    *,
    from_: Model = None,
    name: str | None = None,
    model: str | None = None,
    seed: int | None = None,
    test_samples: int | None = None,
    device: str | torch.device | None = None,
    replace: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    **settings: Any,
) -> TrainResult:
    """Trains `arch` by `recipe`, and registers the best checkpoint as `name` and the last as `name`-last.

    `from_` is a model to fine-tune instead, in any form that `attack` takes. It is compared with the result on
    `test_samples` held-out images. `model` names a card, whose architecture, data set, recipe and seed are used where
    none is given. `settings` are the options that load the data and `from_`, as in `samples=1000, weights="a.pth"`,
    and override the recipe's, as in `epochs=10, fsr=0.01`. Called again after an interruption, it resumes.
    """
    started = time.perf_counter()
    settings = {key: value for key, value in settings.items() if value is not None}
    from_ = settings.pop("from", from_)
    options = take(settings, LoadOptions.__annotations__.keys() - {"image_size", "part", "index"})
    pretrained = from_ is not None or "weights" in options
    _check_arguments(arch, recipe, model, pretrained, options, test_samples)
    if model:
        card = choose_entry(model, dataset, data_root=options.get("data_root")).card
        if card.base:
            raise InputError(f"{card.name} was fine-tuned from {card.base}: use --from, with either of them")
        arch, name, recipe = arch or card.architecture, name or card.name, recipe or recipe_of(card)
        dataset = card.dataset if dataset is None else dataset
        seed = card.seed if seed is None else seed
    chosen = load_recipe(recipe or ("finetune" if pretrained else "standard"), settings, pretrained=pretrained)
    label = chosen.method if recipe is None or isinstance(recipe, Mapping) else Path(recipe).stem
    name = check_name(slug(f"{_short_name(from_, arch)}-{label}") if name is None else name)
    check_name(name + LAST)

    with joining(device) as distributed, ExitStack() as held:
        if not distributed.first:
            held.enter_context(progress.shown(False))
        held.enter_context(reproducible(distributed.device))
        planning = partial(
            _plan, name, from_, arch, chosen, seed or 0, distributed.device, options | {"dataset": dataset}
        )
        plan, before = distributed.in_turn(planning)
        folder = run_folder(plan.card)
        distributed.from_first(lambda: _claim(plan.card, folder, replace, held))
        comparing = before and distributed.in_turn(
            lambda: FineTuningEvaluation(plan, before, test_samples, distributed.device)
        )
        run = TrainingRun(plan, distributed, folder)
        run.finish(on_epoch)
        best, last = distributed.from_first(lambda: _register(run, replace))
        comparison = None
        if comparing and comparing.samples and distributed.first:
            progress.say(f"{best.name} is registered. Attacking it before and after.")
            comparison = comparing.run()
        if distributed.first and not (comparison and comparison.failure):
            (folder / STATE_FILE).unlink(missing_ok=True)  # only now, so that the same command resumes the evaluation

    return TrainResult(
        model=best.name,
        last_model=last.name,
        **best.model_dump(include={"architecture", "dataset", "recipe", "seed", "clean_accuracy", "samples"}),
        best_epoch=run.best.epoch,
        last_clean_accuracy=last.clean_accuracy or 0,
        catastrophic_overfitting=run.catastrophic_overfitting,
        history=run.history,
        folder=str(folder),
        seconds=time.perf_counter() - started,
        base=best.base,
        comparison=comparison,
    )


def _check_arguments(
    arch: str | None, recipe: object, model: str | None, pretrained: bool, options: dict[str, Any], tested: int | None
) -> None:
    require_positive(samples=options.get("samples"))
    if tested is not None and whole_number(tested, "test-samples") < 0:
        raise InputError(f"--test-samples must be 0 or more, not {tested}")
    if len(weights_files(options.get("weights"))) > 1:
        raise InputError("train takes one checkpoint as --weights: fine-tune each by itself")
    if recipe == "":
        raise InputError("--recipe is empty: give a name from `robench recipes`, or a file")
    if pretrained and model:
        raise InputError("--model trains a card from scratch: give the model to fine-tune, or for --weights, as --from")
    if not (pretrained or arch or model):
        raise InputError(
            "say what to train: --from for a model to fine-tune, --arch for an architecture, "
            "or --model for a card in the zoo"
        )
    unused = [key for key, value in options.items() if value is not False and key not in FROM_SCRATCH]
    if not pretrained and (unused := unused + ([] if tested is None else ["test_samples"])):
        raise InputError(f"--{min(unused).replace('_', '-')} is for fine-tuning, so it needs --from or --weights")


def _short_name(model: Model, arch: str | None) -> str:
    if model is None:
        return str(arch)
    if isinstance(model, str | os.PathLike):
        return Path(os.fspath(model).partition("@")[0]).name[:60]
    return str(getattr(model, "__name__", type(model).__name__))


def _plan(
    name: str, model: Model, arch: str | None, recipe: Recipe, seed: int, device: torch.device, options: dict[str, Any]
) -> tuple[TrainingPlan, OldModel | None]:
    pretrained = model is not None or "weights" in options
    is_hub = bool(arch and ":" in arch and arch.partition(":")[0] in HUBS)
    if arch and not (pretrained or is_hub):
        dataset = DEFAULT if options["dataset"] is None else options["dataset"]
        data = {key: options.get(key) for key in FROM_SCRATCH}
        return make_plan(name, arch, dataset, recipe, seed=seed, **data), None
    if is_hub and model is None:
        model, arch = arch, None
    loading: Any = options | {"arch": arch, "image_size": recipe.image_size}
    if pretrained:
        return plan_from_model(name, model, checked_options(loading), recipe, seed, device)
    return plan_from_hub(name, str(model), checked_options(loading), recipe, seed, device), None


def _claim(card: Card, folder: Path, replace: bool, held: ExitStack) -> None:
    """Makes sure, before the work, that its result can be kept."""
    held.enter_context(store.locked(store.work_lock(card.name, card.dataset)))
    resumed = card.run if (folder / STATE_FILE).exists() else None
    for name in (card.name, card.name + LAST):
        store.check_free(name, card.dataset, replace=replace, run=resumed)
    check_writable(folder / LOG_FILE)


def _register(run: TrainingRun, replace: bool) -> tuple[Card, Card]:
    plan, device, last_weights = run.plan, run.distributed.device, run.trainer.weights()
    last = best = plan.measured_card(last_weights, plan.recipe.epochs, device)
    if run.best.epoch != last.epoch:
        best = plan.measured_card(run.best_weights, run.best.epoch, device)
    last = last.model_copy(update={"name": last.name + LAST})
    store.save_entry(last, plan.stored(last_weights), replace=replace)
    store.save_entry(best, plan.stored(run.best_weights), replace=replace)
    return best, last

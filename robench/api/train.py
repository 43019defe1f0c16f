"""`robench train`."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from robench import progress
from robench.data.named import DEFAULT
from robench.data.sources import Data
from robench.errors import InputError
from robench.files import PathLike, check_writable
from robench.loading.registered import choose_entry
from robench.quantities import require_positive
from robench.registry import Card, store
from robench.registry.card import LAST, check_name, slug
from robench.results.training import Epoch, TrainResult
from robench.training.distributed import joining
from robench.training.plan import make_plan, recipe_of
from robench.training.recipe import load_recipe
from robench.training.run import LOG_FILE, STATE_FILE, TrainingRun, overfitting_began, run_folder


def train(
    arch: str | None = None,
    dataset: Data = None,
    recipe: PathLike | Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    model: str | None = None,
    seed: int | None = None,
    samples: int | None = None,
    data_root: PathLike | None = None,
    labels: PathLike | None = None,
    device: str | torch.device | None = None,
    replace: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    **settings: Any,
) -> TrainResult:
    """Trains `arch` by `recipe`, and registers the best checkpoint as `name` and the last as `name`-last.

    `model` names a card instead, whose architecture, data set, recipe and seed are used where none is given.
    `settings` override the recipe's, as in `epochs=10, fsr=0.01`. Called again after an interruption, it resumes.
    """
    started = time.perf_counter()
    require_positive(samples=samples)
    if recipe == "":
        raise InputError("--recipe is empty: give a name from `robench recipes`, or a file")
    if model:
        card = choose_entry(model, dataset, data_root=data_root).card
        arch, name, recipe = arch or card.architecture, name or card.name, recipe or recipe_of(card)
        dataset = card.dataset if dataset is None else dataset
        seed = card.seed if seed is None else seed
    if not arch:
        raise InputError("say what to train: --arch for an architecture, or --model for a card in the zoo")
    chosen = load_recipe(recipe or "standard", {key: value for key, value in settings.items() if value is not None})
    label = chosen.method if recipe is None or isinstance(recipe, Mapping) else Path(recipe).stem
    name = check_name(slug(f"{arch}-{label}") if name is None else name)
    check_name(name + LAST)

    with joining(device) as distributed, ExitStack() as held:
        if not distributed.first:
            held.enter_context(progress.shown(False))
        dataset = DEFAULT if dataset is None else dataset
        options: dict[str, Any] = {"seed": seed or 0, "samples": samples, "data_root": data_root, "labels": labels}
        plan = distributed.in_turn(lambda: make_plan(name, arch, dataset, chosen, **options))
        folder = run_folder(plan.card)
        distributed.from_first(lambda: _claim(plan.card, folder, replace, held))
        run = TrainingRun(plan, distributed, folder)
        run.finish(on_epoch)
        best, last = distributed.from_first(lambda: _register(run, replace))

    return TrainResult(
        model=best.name,
        last_model=last.name,
        **best.model_dump(include={"architecture", "dataset", "recipe", "seed", "clean_accuracy", "samples"}),
        best_epoch=run.best.epoch,
        last_clean_accuracy=last.clean_accuracy or 0,
        catastrophic_overfitting=overfitting_began(run.history, plan.recipe),
        history=run.history,
        folder=str(folder),
        seconds=time.perf_counter() - started,
    )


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
    store.save_entry(last, last_weights, replace=replace)
    store.save_entry(best, run.best_weights, replace=replace)
    (run.folder / STATE_FILE).unlink(missing_ok=True)
    return best, last

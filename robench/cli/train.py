"""`robench train` and `robench recipes`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination
from robench.errors import unknown_name, writing

DATASET = replace(options.DATASET, help="Data set, by name or path. Default: digits, or that of --model.")
IMAGE_SIZE = replace(options.IMAGE_SIZE, help="Resize images to SIDE or HEIGHTxWIDTH. Default: set by the data.")


@takes(
    group(
        "Model",
        Option("--arch", "ARCH", "Architecture: a name from `robench models list`, or file.py:function."),
        Option("--model", "MODEL", "Instead of --arch: train the model that this card describes."),
        Option("--name", "NAME", "Name to register it under. Default: ARCH-RECIPE."),
        options.REPLACE,
    ),
    group("Data", DATASET, options.DATA_ROOT, options.LABELS, options.SAMPLES, IMAGE_SIZE),
    group(
        "Recipe",
        Option("--recipe", "RECIPE", "A YAML file, or a name from `robench recipes`. Other options override it."),
        Option("--epochs", "N", "Number of epochs.", int),
        Option("--lr", "RATE", "Peak learning rate."),
        Option("--batch-size", "N", "Images per training step.", int),
        Option("--set", "KEY=VALUE", "Any other setting of the recipe.", list[str], keyword="assignments"),
    ),
    group(
        "Adversarial training",
        Option("--eps", "EPS", "Perturbation budget for training and validation, as 0.03 or 8/255."),
        Option("--norm", "NORM", "linf, l2 or dct."),
        Option("--steps", "N", "Steps of the training attack.", int),
        Option("--step-size", "SIZE", "Step size of the training attack."),
    ),
    group(
        "Regularisation",
        Option("--fsr", "BETA", "Weight of feature spectral regularisation (FSR), as 0.01."),
        Option("--fsr-warmup", "N", "Epochs over which the FSR weight ramps up."),
        Option("--fsr-top", "K", "Number of top eigenvalues that FSR penalises.", int),
        Option("--awp", "GAMMA", "Size of the adversarial weight perturbation (AWP), as 0.01."),
        Option("--ema", "DECAY", "Decay of the exponential moving average of the weights, as 0.999."),
    ),
    options.OUTPUT_AND_PLOT,
    group("Execution", options.DEVICE, options.SEED),
)
def train(*, destination: Destination, assignments: list[str] | None = None, **given: Any) -> None:
    """Train a model and register it. Rerun to resume."""
    from robench.render import plots
    from robench.render.training import curves, summary
    from robench.training.distributed import is_first_process
    from robench.training.recipe import parse_settings

    result = robench.train(**parse_settings(assignments or []) | given)
    if is_first_process():
        destination.emit([result], [summary(result)], lambda: curves(result))
        with writing(picture := Path(result.folder) / "curves.png"):
            plots.save_figure(curves(result), picture)


def recipes(name: Annotated[str | None, typer.Argument(help="A built-in recipe.", metavar="[NAME]")] = None) -> None:
    """List the built-in training recipes, or print one."""
    from robench.training.recipe import recipe_names, recipe_path

    texts = {key: recipe_path(key).read_text(encoding="utf-8") for key in recipe_names()}
    if name is None:
        for key, text in texts.items():
            print(f"{key:12}{text.splitlines()[0].removeprefix('# ')}")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise unknown_name("recipe", name, texts)

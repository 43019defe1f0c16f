"""`robench train` and `robench recipes`."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination
from robench.errors import OutputError, unknown_name, writing

DATASET = replace(options.DATASET, help="Data set, by name or path. Default: digits, or that of a registered model.")
IMAGE_SIZE = replace(
    options.IMAGE_SIZE, help="Resize images to SIDE or HEIGHTxWIDTH. Default: set by the model or data."
)
ARCHITECTURES = (
    "Architecture to train from scratch, or to load --weights into: a name from `robench models list`, "
    "file.py:function, timm:NAME or torchvision:NAME."
)


@takes(
    group(
        "Model",
        Option("--from", "MODEL", f"Fine-tune this model. {options.MODEL_FORMS}.", keyword="from_"),
    ),
    options.WEIGHTS,
    group(
        "Model",
        Option("--arch", "ARCH", ARCHITECTURES),
        Option("--model", "MODEL", "Instead of --arch: train the model that this card describes."),
        Option("--name", "NAME", "Name to register it under. Default: ARCH-RECIPE."),
        options.REPLACE,
    ),
    options.PREPROCESSING,
    group("Preprocessing", IMAGE_SIZE),
    [option for option in options.DATA if option.name not in ("part", "index")],
    group(
        "Data",
        DATASET,
        Option(
            "--test-samples", "N", "Images for the before and after of --from. Default: up to 1000; 0 skips it.", int
        ),
    ),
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
    """Train or fine-tune a model. Rerun to resume."""
    from robench.render import plots
    from robench.render.training import curves, training_tables
    from robench.training.distributed import is_first_process
    from robench.training.recipe import parse_settings

    with redirect_stdout(sys.stderr):  # what a model prints is no part of the result
        result = robench.train(**parse_settings(assignments or []) | given)
    if is_first_process():
        destination.emit([result], training_tables(result), lambda: curves(result))
        with writing(picture := Path(result.folder) / "curves.png"):
            plots.save_figure(curves(result), picture)
    if result.comparison and result.comparison.failure:
        raise OutputError(
            f"{result.model} is registered, but its evaluation failed ({result.comparison.failure}). "
            "The same command tries that again"
        )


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

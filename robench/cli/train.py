"""`robench train` and `robench recipes`."""

from pathlib import Path
from typing import Annotated

import typer

from robench.cli import options
from robench.cli.options import option
from robench.cli.output import Destination
from robench.errors import unknown_name, writing


def train(
    arch: Annotated[
        str | None, option("--arch", "A name from `robench models list`, or file.py:function.", "ARCH")
    ] = None,
    model: Annotated[str | None, option("--model", "Instead of --arch: build this card's model.", "MODEL")] = None,
    dataset: options.Dataset = None,
    recipe: Annotated[str | None, option("--recipe", "YAML file, or a name from `robench recipes`.", "RECIPE")] = None,
    name: Annotated[str | None, option("--name", "What to register it as. Default: ARCH-RECIPE.", "NAME")] = None,
    replace: options.Replace = False,
    epochs: Annotated[int | None, option("--epochs", "Passes over the training images.", "N")] = None,
    lr: Annotated[str | None, option("--lr", "Peak learning rate.", "RATE")] = None,
    batch_size: options.BatchSize = None,
    eps: Annotated[str | None, option("--eps", "Radius to train and validate at, as 0.03 or 8/255.", "EPS")] = None,
    norm: Annotated[str | None, option("--norm", "linf, l2 or dct.", "NORM")] = None,
    steps: options.Steps = None,
    step_size: Annotated[str | None, option("--step-size", "Length of one step of the inner attack.", "SIZE")] = None,
    fsr: Annotated[str | None, option("--fsr", "Weight of feature spectral regularisation, as 0.01.", "BETA")] = None,
    fsr_warmup: Annotated[str | None, option("--fsr-warmup", "Epochs over which that weight rises.", "N")] = None,
    fsr_top: Annotated[int | None, option("--fsr-top", "How many eigenvalues it penalises.", "K")] = None,
    awp: Annotated[str | None, option("--awp", "Size of adversarial weight perturbation, as 0.01.", "GAMMA")] = None,
    ema: Annotated[str | None, option("--ema", "Decay of the average of the weights, as 0.999.", "DECAY")] = None,
    image_size: Annotated[str | None, option("--image-size", "Resize images to SIDE or HEIGHTxWIDTH.", "SIZE")] = None,
    others: Annotated[list[str] | None, option("--set", "Any other setting of the recipe.", "KEY=VALUE")] = None,
    samples: options.Samples = None,
    data_root: options.DataRoot = None,
    labels: options.Labels = None,
    device: options.Device = None,
    seed: Annotated[int | None, option("--seed", "The same seed and settings repeat a run.", "N")] = None,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
) -> None:
    """Train a model and register it. Run the same command again to resume."""
    given = locals()
    destination = Destination(form, output, plot)

    from robench.api.train import train as run
    from robench.render import plots
    from robench.render.training import curves, summary
    from robench.training.distributed import is_first_process
    from robench.training.recipe import Recipe, parse_settings

    flags = {key: given[key] for key in Recipe.model_fields if given.get(key) is not None}
    result = run(
        arch,
        dataset,
        recipe,
        name=name,
        model=model,
        seed=seed,
        samples=samples,
        data_root=data_root,
        labels=labels,
        device=device,
        replace=replace,
        **parse_settings(others or []) | flags,
    )
    if is_first_process():
        destination.emit([result], [summary(result)], lambda: curves(result))
        with writing(picture := Path(result.folder) / "curves.png"):
            plots.save_figure(curves(result), picture)


def recipes(name: Annotated[str | None, typer.Argument(help="A built-in recipe.", metavar="[NAME]")] = None) -> None:
    """List the built-in training recipes, or print one."""
    from robench.training.recipe import built_in_recipes

    texts = built_in_recipes()
    if name is None:
        for key, text in texts.items():
            print(f"{key:12}{text.splitlines()[0].removeprefix('# ')}")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise unknown_name("recipe", name, texts)

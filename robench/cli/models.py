"""`robench models`."""

from typing import Annotated

import typer

from robench import progress
from robench.cli import options
from robench.cli.loading import LoadOptions, with_source
from robench.cli.output import Destination

app = typer.Typer(help="List, show, add and remove registered models.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, typer.Argument(help="A registered name.", metavar="NAME")]
Only = Annotated[str | None, options.option("--dataset", "Only for this data set.", "NAME|PATH")]


@app.command("list")
def list_(dataset: Only = None, form: options.Format = None, output: options.Output = None) -> None:
    """List your models and the zoo's."""
    from robench.api.models import list_models
    from robench.render.models import listing

    entries = list_models(dataset)
    Destination(form, output).emit(entries, listing(entries))


@app.command()
def show(name: Name, dataset: Only = None, form: options.Format = None, output: options.Output = None) -> None:
    """Show a model's cards."""
    from robench.api.models import show_model
    from robench.render.models import details

    entries = show_model(name, dataset)
    Destination(form, output).emit(entries, [details(entry) for entry in entries])


@app.command()
@with_source
def add(
    name: Annotated[str, typer.Argument(help="What to register it as.", metavar="NAME")],
    model: Annotated[
        str | None, options.option("--model", "file.py:factory, timm:NAME, a TorchScript file and so on.", "MODEL")
    ] = None,
    *,
    source: LoadOptions,
    replace: options.Replace = False,
    device: options.Device = None,
    form: options.Format = None,
    output: options.Output = None,
) -> None:
    """Check a model, measure its clean accuracy, and register it."""
    destination = Destination(form, output)

    from robench.api.add_model import add_model
    from robench.render.models import details

    entry = add_model(name, model, replace=replace, device=device, **source)
    destination.emit([entry], [details(entry)])


@app.command()
def remove(name: Name, dataset: Only = None) -> None:
    """Delete one of your models, card and weights."""
    from robench.api.models import remove_model

    remove_model(name, dataset)
    progress.say(f"Removed {name}.")

"""`robench models`."""

from typing import Annotated, Any

import typer

import robench
from robench import progress
from robench.cli import options
from robench.cli.options import GroupedOptions, Option, group, takes
from robench.cli.output import Destination

app = typer.Typer(help="List, show, add and remove registered models.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, typer.Argument(help="The model's name in the registry.", metavar="NAME")]
FILTER = group("Filter", Option("--dataset", "NAME|PATH", "Only for this data set."))
PUBLISHED = group("Filter", Option("--published", None, "List RobustBench's models instead.", bool))


@app.command("list", cls=GroupedOptions)
@takes(FILTER, PUBLISHED, options.OUTPUT)
def list_(*, destination: Destination, **given: Any) -> None:
    """List your models and the zoo's, or RobustBench's."""
    from robench.render.models import as_records, listing, published_listing

    entries = robench.list_models(**given)
    destination.emit(as_records(entries), (published_listing if given.get("published") else listing)(entries))


@app.command(cls=GroupedOptions)
@takes(FILTER, options.OUTPUT)
def show(name: Name, *, destination: Destination, **given: Any) -> None:
    """Show a model's cards."""
    from robench.render.models import as_records, details

    entries = robench.show_model(name, **given)
    destination.emit(as_records(entries), [details(entry) for entry in entries])


@app.command(cls=GroupedOptions)
@takes(
    group("Model", Option("--model", "MODEL", f"{options.MODEL_FORMS}."), options.REPLACE),
    options.LOADING,
    options.OUTPUT,
    group("Execution", options.DEVICE),
)
def add(name: Name, *, destination: Destination, **given: Any) -> None:
    """Check a model, measure its clean accuracy, and register it."""
    from robench.render.models import details

    entry = robench.add_model(name, **given)
    destination.emit([entry], [details(entry)])


@app.command(cls=GroupedOptions)
@takes(FILTER)
def remove(name: Name, **given: Any) -> None:
    """Delete one of your models, with its card and weights."""
    robench.remove_model(name, **given)
    progress.say(f"Removed {name}.")

"""Options in groups, which `--help` shows as sections. One option has one name and one meaning in every command."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from robench.cli.output import Destination

Command = Callable[..., None]
MODEL_FORMS = (
    "A registered name, file.py:factory, package.module:factory, timm:NAME, hf:REPO, torchvision:NAME, "
    "robustbench:NAME, or a TorchScript, torch.export or ONNX file"
)
ATTACKS = (
    "fgsm, pgd, cw, mi-fgsm, di-fgsm, ti-fgsm, mi-di-ti-fgsm, vmi-fgsm, sia, bsr, ops, affine, "
    "torchattacks:NAME or file.py:function"
)


@dataclass(frozen=True)
class Option:
    flag: str
    metavar: str | None
    help: str
    kind: Any = str
    alias: str | None = None
    required: bool = False
    keyword: str | None = None
    """The command's name for it, where that is not the flag's."""

    def parameter(self, section: str) -> Parameter:
        on, _, off = self.flag.partition("/")
        flags = [self.flag, self.alias] if self.alias else [self.flag]
        declared = typer.Option(*flags, help=self.help, metavar=self.metavar, rich_help_panel=section)
        default = False if self.kind is bool and not off else None
        return Parameter(
            self.keyword or on.removeprefix("--").replace("-", "_"),
            Parameter.KEYWORD_ONLY,
            default=Parameter.empty if self.required else default,
            annotation=Annotated[self.kind, declared],
        )


def group(section: str, *options: Option) -> list[Parameter]:
    """Groups with the same `section` share it in `--help`."""
    return [option.parameter(section) for option in options]


def takes(*groups: list[Parameter]) -> Callable[[Command], Command]:
    """Adds these options to a command's positional arguments. It is called with only those that were given.

    A command with a `destination` parameter gets --format, --output and --plot as that one object.
    """
    options = {option.name: option for options in groups for option in options}

    def decorate(command: Command) -> Command:
        arguments = [one for one in signature(command).parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD]
        parameters = [*arguments, *options.values()]

        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            if "destination" in signature(command).parameters:
                where = values.pop("form"), values.pop("output"), values.pop("plot", None)
                values["destination"] = Destination(*where, submits=options["form"] is SUBMITTING_FORMAT)
            absent = {name for name, option in options.items() if values.get(name) is option.default}
            command(**{name: value for name, value in values.items() if name not in absent})

        wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


class GroupedOptions(TyperCommand):
    """Typer shows sections only through rich, which is slow to import and also draws boxes around usage errors."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, [(_section(one), one.get_help_record(ctx)) for one in self.get_params(ctx)])


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, [(_section(one), (name, one.help)) for name, one in self.commands.items()])


def _section(item: Any) -> str:
    return getattr(item, "rich_help_panel", None) or f"{item.param_type_name.capitalize()}s"


def _write_sections(formatter: Any, rows: list[tuple[str, Any]]) -> None:
    for section in dict.fromkeys(section for section, _ in rows):
        with formatter.section(section):
            formatter.write_dl([row for its_section, row in rows if its_section == section])


def eps(default: str) -> Option:
    return replace(EPS, help=f"{EPS.help} Default: {default}.")


def attacks(default: str, names: str = ATTACKS) -> Option:
    text = f"{names}; several with commas. Parameters follow a colon, as in pgd:steps=20. Default: {default}."
    return Option("--attack", "ATTACK", text, list[str])


DATASET = Option("--dataset", "NAME|PATH", "Data set, by name or path. Default: the model's own.")
DATA_ROOT = Option("--data-root", "DIR", "Folder of the named data sets. Default: $ROBENCH_DATA.", Path)
LABELS = Option("--labels", "FILE", "Labels for a .npy file of images.", Path)
SAMPLES = Option("--samples", "N", "Number of images. Default: all.", int)
IMAGE_SIZE = Option("--image-size", "SIZE", "Resize images to SIDE or HEIGHTxWIDTH. Default: the model's input size.")
EPS = Option("--eps", "EPS", "Perturbation budget, as 0.03 or 8/255; several with commas.", list[str])
NORM = Option("--norm", "NORM", "linf, l2 or dct. Default: linf.")
ALLOW_SUSPECT = Option("--allow-suspect", None, "Let a result pass a gate even if it is marked suspect.", bool)
EARLY_STOP = Option("--early-stop", None, "Stop once a random sample of the images settles every gate.", bool)
REPLACE = Option("--replace", None, "Replace a model that is already registered under this name.", bool)
DEVICE = Option("--device", "DEVICE", "cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")
SEED = Option("--seed", "N", "Random seed. The same seed and settings repeat a run.", int)

MODELS = group("Model", Option("--model", "MODEL", f"{MODEL_FORMS}; several with commas.", list[str], "--models"))
WEIGHTS = group(
    "Model",
    Option("--weights", "FILE", "Checkpoint to load into the model.", Path),
    Option("--weights-key", "KEY", "Which state dict to load, if the checkpoint has several."),
    Option("--arch", "ARCH", "Instead of --model: the architecture to load --weights into."),
)
PREPROCESSING = group(
    "Preprocessing",
    Option("--mean", "R,G,B", "Normalisation mean, for pixels in [0, 1]."),
    Option("--std", "R,G,B", "Normalisation standard deviation, on the same scale."),
    Option("--channel-order", "ORDER", "rgb, or bgr if the model, --mean and --std have blue first."),
    Option("--layout", "LAYOUT", "nchw, or nhwc if the model takes channels last."),
    IMAGE_SIZE,
    Option("--crop", "SHARE", "Centre-crop fraction when resizing, as 0.875; none stretches the image instead."),
)
DATA = group(
    "Data",
    DATASET,
    DATA_ROOT,
    LABELS,
    Option("--part", "PART", "Split to use: test, validation, train or all. Default: test."),
    SAMPLES,
    Option("--index", "IMAGES", "Only these: indices or files, or the broken ones in a --per-image table.", list[str]),
    Option("--class-map", "MAP", "Maps classes to the model's outputs: cat=3,dog=5, a file, 1-based or alphabetical."),
    Option("--allow-low-accuracy", None, "Continue even if the clean accuracy suggests a wrong setup.", bool),
)
LOADING = [*WEIGHTS, *PREPROCESSING, *DATA]
NAMING = group(
    "Model",
    Option("--weights", "FILE", "Checkpoint to load into the model; several with commas.", list[str]),
    Option("--name", "NAME", "What the results call the model; one for each, with commas.", list[str]),
)
"""After LOADING, in commands that evaluate several models."""
STEPS = group(
    "Attack",
    Option(
        "--steps", "N", "Attack steps. Default: 10 or 20 (100 for pgd and cw under `attack`). Sieve sets its own.", int
    ),
    Option("--step-size", "SIZE", "Step size, in the units of --eps. Default: eps/4."),
    Option("--random-start/--no-random-start", None, "Start at a random point. Default: pgd and cw do.", bool),
)
OUTPUT = group(
    "Output",
    Option("--format", "FORMAT", "table, json, csv, markdown, latex or html.", keyword="form"),
    Option("--output", "FILE", "Write the result to this file; its suffix sets the format.", Path),
)
(SUBMITTING_FORMAT,) = group(
    "Output", Option("--format", "FORMAT", "table, json, csv, markdown, latex, html or robustbench.", keyword="form")
)
WIDE = Option("--wide", None, "A paper's table: a row for each model, and a column for each attack or budget.", bool)
PER_IMAGE = Option("--per-image", "FILE", "Write a line for each image, as CSV or JSON.", Path)
OUTPUT_AND_PLOT = OUTPUT + group("Output", Option("--plot", "FILE", "Save a plot as PNG, SVG or PDF.", Path))
WORKERS = group(
    "Execution",
    Option("--device", "DEVICE", "cpu, cuda, cuda:N or mps; several with commas. Default: every GPU, else the CPU."),
    Option("--ray", "ADDRESS", "Distribute the work with Ray: HOST:PORT, auto or local."),
)
EXECUTION = WORKERS + group("Execution", Option("--batch-size", "N", "Images per forward pass.", int), SEED)

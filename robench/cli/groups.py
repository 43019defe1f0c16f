"""Options in groups: a command names the groups that it takes, and `--help` shows a section for each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from robench.cli.output import Destination

Command = Callable[..., None]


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
                values["destination"] = Destination(values.pop("form"), values.pop("output"), values.pop("plot", None))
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

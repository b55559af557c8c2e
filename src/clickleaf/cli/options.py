"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from itertools import starmap
from typing import Annotated, Any

import typer
from msgspec.inspect import BoolType, FloatType, IntType

from clickleaf.config.durations import spell_duration
from clickleaf.config.options import NAMES, TABLES, Option, options_of, parse
from clickleaf.config.training import READING_SECTION, Config, LogOptions

Data = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Files, folders or globs, here or at s3://; - for stdin.")
]
ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="A model file.")]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler, or with local:N on so many workers.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Columns = Annotated[list[str] | None, typer.Option(metavar=NAMES, help="Columns of the input to copy to the output.")]

Flags = dict[str, Option]
_KINDS: dict[type, type] = {BoolType: bool, FloatType: float, IntType: int}


def flags(settings: type, *names: str, section: str | None = None) -> Flags:
    """Those of a struct's options that have a flag: all, the named ones, or those of one section."""
    declared = options_of(settings)
    chosen = {name: declared[name] for name in names or declared}
    return {name: o for name, o in chosen.items() if o.metavar is not None and section in (None, o.section)}


TRAINING = flags(Config) | flags(LogOptions)
READING = flags(Config, section=READING_SECTION) | flags(LogOptions, section=READING_SECTION)
LABELLED = flags(Config, "presampled_negatives", "as_of")


def taking(added: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command, which gets those that were given as `**options`."""

    lists = {name for name, option in added.items() if option.metavar == NAMES}

    def add(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            chosen = {name: value for name, value in arguments.items() if value is not None or name not in added}
            command(**chosen | {name: ",".join(chosen[name]) for name in lists & chosen.keys()})

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters += starmap(_parameter, added.items())
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return add


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind: Any = str if option.in_seconds else _KINDS.get(type(option.kind), str)
    kind = list[str] if option.metavar in (NAMES, TABLES) else kind
    flag, text = "--" + name.replace("_", "-"), option.text
    text += f" One of: {' '.join(option.choices)}" if option.choices else ""
    if option.default is True:
        flag, text = f"{flag}/--no-{flag[2:]}", f"{text} Default: on."
    elif option.default:
        text += f" (Default: {spell_duration(option.default) if option.in_seconds else option.default})"
    declared = typer.Option(flag, metavar=option.metavar or None, help=text, rich_help_panel=option.section)
    annotation: Any = Annotated[kind | None, declared]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def take_out[Settings](settings: type[Settings], options: dict[str, Any]) -> Settings:
    """A struct of those `options` that it declares. The others stay."""
    return parse(settings, {name: options.pop(name) for name in flags(settings) if name in options})

"""Declaring an option as a struct's field. Its flag, its key in a file and its keyword all follow from that."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from clickleaf.config.durations import seconds
from clickleaf.runtime.errors import InputError, suggest

Names = tuple[str, ...]
DURATION, NAMES, TABLES, TIME = "DURATION", "A,B", "FILE:KEY", "TIME"


def option(metavar: str, text: str, section: str | None = None, **limits: Any) -> msgspec.Meta:
    """The annotation of a field that is also a flag. `limits` are msgspec's, and `section` groups flags in help."""
    return msgspec.Meta(extra={"metavar": metavar, "text": text, "section": section}, title=text, **limits)


class Option(NamedTuple):
    kind: inspect.Type
    default: Any
    metavar: str | None = None
    """None if it has no flag."""
    text: str = ""
    section: str | None = None

    @property
    def choices(self) -> tuple[Any, ...]:
        return self.kind.values if isinstance(self.kind, inspect.LiteralType) else ()

    @property
    def in_seconds(self) -> bool:
        return self.metavar == DURATION and isinstance(self.kind, inspect.FloatType)


@cache
def options_of(settings: type) -> dict[str, Option]:
    found = {}
    for field in inspect.type_info(settings).fields:  # type: ignore[attr-defined]
        kind = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
        declared = (kind.type, kind.extra or {}) if isinstance(kind, inspect.Metadata) else (kind, {})
        default = None if field.default is msgspec.NODEFAULT else field.default
        found[field.name] = Option(declared[0], default, **declared[1])
    return found


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """`None` means not given."""
    return {name: value for name, value in values.items() if value is not None}


def parse[Settings](settings: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Check values against their declarations."""
    options = options_of(settings)  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in options:
            raise InputError(f"Unknown option {name!r}. {suggest(name, options)}")
        if (choices := options[name].choices) and value not in choices:
            raise InputError(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")
    try:
        return msgspec.convert({name: _plain(options[name], value) for name, value in values.items()}, settings)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad option: {str(error).replace('$.', '')}") from None


def split_names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def _plain(declared: Option, value: Any) -> Any:
    """The spellings that are natural in Python or on a command line, as the declared types."""
    if hasattr(value, "total_seconds"):
        value = f"{value.total_seconds():f}s"
    if isinstance(value, str) and isinstance(declared.kind, inspect.VarTupleType):
        return [value] if declared.metavar == TABLES else split_names(value)
    if isinstance(value, str) and declared.in_seconds:
        return seconds(value)
    if declared.metavar in ("VALUE", TIME) or isinstance(value, os.PathLike):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value

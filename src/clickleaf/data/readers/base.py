"""What every reader is told."""

from collections.abc import Collection
from typing import NamedTuple

from clickleaf.config.training import Format
from clickleaf.runtime.errors import InputError

RULES = 2
"""The format version whose reading rules a new model gets."""


class EmptyFileError(InputError):
    pass


class Span(NamedTuple):
    """Part of a file: bytes of text, or row groups."""

    start: int
    stop: int
    first: int
    """The number of its first line or row."""


class Reading(NamedTuple):
    """What a reader is told besides the path."""

    form: Format
    names: Collection[str] = ()
    """The columns that are wanted. A file may lack some."""
    everything: bool = True
    """Otherwise it may leave out the other columns."""
    decimal: str | None = None
    span: Span | None = None
    rules: int = RULES

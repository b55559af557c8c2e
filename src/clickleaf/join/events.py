"""Clicks and impressions, as the windowed join takes them."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.columnar import Columnar
from clickleaf.data.parsing.arrow import fixed_width, is_list, nulls
from clickleaf.data.parsing.chunk import Cells, Chunk
from clickleaf.data.parsing.numbers import optional_numbers, read_numbers, try_numbers
from clickleaf.data.schema import Schema
from clickleaf.join.event_format import EventFormat
from clickleaf.metrics import logit
from clickleaf.runtime.arrays import F32, F64, I64, U32, U64, Array

LOGGED_P, READINGS, VALUE = "logged_p", "history_readings", "value"


class Events(Columnar):
    time: F64
    due: F64
    """When each counts as having arrived: its time, or later if it was delivered late."""
    key: U64
    slot: F64
    """As `EventFormat.slots` gives it."""


class ClickEvents(Events):
    value: F64 | None = None

    def __post_init__(self) -> None:
        if self.value is None:
            self.value = np.full(len(self.time), np.nan)


class Impressions(Events):
    content: U64
    """Equal for an impression and its resent copy."""


class RawImpressions(Impressions):
    """For a joiner that passes them on."""

    message: Array
    """Each as it came, in JSON."""
    codes: U32
    """Of the segments that their delays may differ by. Heartbeats that came before any impression have none."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        width = max(len(part.codes) for part in parts)
        for part in (part for part in parts if len(part.codes) < width):
            part.codes = np.zeros((width, len(part)), np.uint32)
        return super().concatenate(parts)


class ParsedImpressions(Impressions):
    """For a model that learns from them."""

    rows: Batch
    """Their `history` is what a server logged, if anything."""
    logged_logit: F64
    delay: F64 | None = None
    coverage: F64 | None = None
    """With `delay`, of rows that a joiner elsewhere has labelled."""
    origin: I64 | None = None
    """Where their fields are kept, as they came."""

    def __post_init__(self) -> None:
        if self.origin is None:
            self.origin = np.full(len(self.time), -1, np.int64)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        width = max(len(part.rows.history) for part in parts)
        for rows in (part.rows for part in parts if len(part.rows.history) < width):
            rows.history = np.full((width, len(rows)), np.nan, np.float32)
        return super().concatenate(parts)


def event_fields(chunk: Chunk, form: EventFormat) -> tuple[F64, F64, U64, F64]:
    """Those of `Events`."""
    time = form.times(chunk)
    return time, time, form.keys(chunk), form.slots(chunk)


def parse_clicks(chunk: Chunk, form: EventFormat, schema: Schema) -> ClickEvents:
    """A value that is no number is a bad value, and costs no click."""
    values = np.full(chunk.rows, np.nan)
    if (name := schema.config.value) and (cells := chunk.find([*schema.spellings(name), VALUE])) is not None:
        values[try_numbers(cells, values)] = np.nan
    return ClickEvents(*event_fields(chunk, form), values)


def parse_impressions(chunk: Chunk, form: EventFormat, schema: Schema, readings: int) -> ParsedImpressions:
    """`readings` is how many history readings the model takes with a row, or 0."""
    fields = event_fields(chunk, form)
    rows, logged = schema.batch(chunk, labelled=False, time=fields[0]), logit(optional_numbers(chunk, LOGGED_P))
    rows.sequences = None
    clocks = sum(bool(column.clock) for column in schema.columns[-2:])  # a resent copy's time may differ
    if readings and (cells := chunk.find([READINGS])) is not None and is_list(cells.array):
        rows.history = _logged_readings(cells, readings)
    return ParsedImpressions(*fields, rows.digests(but_last=clocks), rows, logged)


def _logged_readings(cells: Cells, width: int) -> F32:
    """NaN for an impression that came without them, or with another model's."""
    readings = np.full((len(cells), width), np.nan, np.float32)
    lengths = np.where(nulls(cells.array), 0, fixed_width(cells.array.value_lengths(), np.int64))
    values = read_numbers(Cells(READINGS, cells.array.flatten(), lambda _: cells.locate(0)))
    readings[lengths == width] = np.nan_to_num(values[np.repeat(lengths == width, lengths)]).reshape(-1, width)
    return np.ascontiguousarray(readings.T)

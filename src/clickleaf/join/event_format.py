"""Reading an event's key, its time and its slot, and for an impression a digest of the rest."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import ascii_case, key_of, seed_of
from clickleaf.data.parsing.arrow import fixed_width, from_numpy, is_text, nulls, text_buffers
from clickleaf.data.parsing.categories import hash_array, read_keys
from clickleaf.data.parsing.chunk import Cells, Chunk, fold, no_column
from clickleaf.data.parsing.numbers import optional_numbers
from clickleaf.data.parsing.times import numbers_format, read_times
from clickleaf.data.schema import Schema
from clickleaf.features.rates import stack_crosses
from clickleaf.runtime.arrays import F64, U64

REQUEST, ITEM, TIME = "request_id", "item_id", "time"
SHOWN, SHOWN_AT, HEARTBEAT = "was_shown", "shown_at", "heartbeat"
"""A server's fields. An impression with `was_shown: false` counts only if an event among the clicks confirms it,
by giving the slot that it was `shown_at`. A `heartbeat` among the impressions only says what time it is."""
UNCONFIRMED, NO_IMPRESSION = -1.0, -2.0
FAR_AHEAD = 86_400.0
"""An event this far past its neighbours has a wrong clock."""
LONG_RUN, SHORT_RUN = 128, 3
"""The watermark moves on when a short run of events agrees that time has. A leap needs a long run or a heartbeat:
one device may send dozens of events with a wrong clock."""


_UUID_DIGITS = 32
_NO_COLUMNS = Schema(Config(), [])


class EventFormat(msgspec.Struct):
    key: tuple[str, ...]
    time: tuple[str, ...]
    """The time column's possible names."""
    timezone: str = "UTC"
    time_format: str | None = None

    def keys(self, chunk: Chunk) -> U64:
        """An event may lack every part of its key but the first."""
        if (beats := ~np.isnan(optional_numbers(chunk, HEARTBEAT))).all():
            return np.ones(chunk.rows, np.uint64)
        first = _column(chunk, self.key[:1])
        keys = _id_keys(first, seed_of(REQUEST))
        first.require(beats | (keys != key_of(seed_of(REQUEST), "")), "is no key. Every event needs one.")
        for name in self.key[1:]:
            seed, cells = seed_of(name), chunk.find([name]) if chunk.may_lack_columns else _column(chunk, [name])
            part = np.full(len(keys), key_of(seed, "")) if cells is None else _id_keys(cells, seed)
            keys = stack_crosses(np.stack([keys, part]), [(0, 1)])[0]
        return keys

    def times(self, chunk: Chunk) -> F64:
        times = optional_numbers(chunk, HEARTBEAT)
        if len(rows := np.flatnonzero(np.isnan(times))):
            cells = _column(chunk, self.time)
            if len(rows) < chunk.rows:
                cells = Cells(cells.name, cells.array.take(rows), lambda row: chunk.locate(int(rows[row])))
            times[rows] = read_times(cells, self.time_format or numbers_format(cells, from_1970=True), self.timezone)
        return times

    def slots(self, chunk: Chunk) -> F64:
        """Where each event says that its item was shown: NaN if it does not say, or one of the two marks."""
        slot, shown, beat = (optional_numbers(chunk, name) for name in (SHOWN_AT, SHOWN, HEARTBEAT))
        return np.select([~np.isnan(beat), shown == 0], [NO_IMPRESSION, UNCONFIRMED], np.maximum(slot, 1))

    def contents(self, chunk: Chunk) -> U64:
        """Equal for an impression and its resent copy, whose time may differ."""
        digest = np.zeros(chunk.rows, np.uint64)
        for name, array in chunk.columns.items():
            if fold(name) not in map(fold, self.time) and not array.type.num_fields:
                seed = seed_of(name)
                digest += _digest(array, seed) - key_of(seed, "")
        return digest


def _id_keys(cells: Cells, seed: np.uint64) -> U64:
    """Systems differ in the letter case of a UUID. Only short ids need their case to tell them apart."""
    array = cells.array.dictionary_decode() if pa.types.is_dictionary(cells.array.type) else cells.array
    long = np.diff(text_buffers(array)[0]) >= _UUID_DIGITS if is_text(array) else np.zeros(1, bool)
    if long.all() or not long.any():
        return read_keys(cells, ascii_case(seed) if long.all() else seed)
    return np.where(long, read_keys(cells, ascii_case(seed)), read_keys(cells, seed))


def _digest(array: pa.Array, seed: np.uint64) -> U64:
    """A fraction goes by its bits: spelling it out, as its key would need, is slow."""
    if not pa.types.is_floating(array.type):
        return hash_array(array, seed)
    values = fixed_width(array, np.float64)
    missing = nulls(array) | ~np.isfinite(values)
    whole = np.where(missing, 0, np.trunc(values))
    fractions = np.where(missing, 0, values - whole).view(np.uint64)
    return hash_array(from_numpy(whole.clip(-1e18, 1e18), missing), seed) + fractions * seed


def bare_events(time: F64, slots: F64 | None = None) -> Batch:
    """Rows with no features."""
    return _NO_COLUMNS.blank_batch(time, np.zeros(len(time)) if slots is None else slots)


def _column(chunk: Chunk, spellings: Sequence[str]) -> Cells:
    if (cells := chunk.find(spellings)) is None:
        where = chunk.locate(0) if chunk.may_lack_columns and chunk.rows == 1 else chunk.source
        raise no_column(where, spellings[0], chunk.columns)
    return cells


def has_events(chunk: Chunk) -> bool:
    """Any but heartbeats."""
    return bool(np.isnan(optional_numbers(chunk, HEARTBEAT)).any())


def default_key(samples: Iterable[Chunk]) -> tuple[str, ...]:
    """The item is part of the key if impressions and clicks both name it."""
    return (
        (REQUEST, ITEM) if all(chunk.find([ITEM]) is not None for chunk in filter(has_events, samples)) else (REQUEST,)
    )


def end_of(times: F64) -> float:
    """The last time of a log, passing over a few that are far ahead."""
    last = np.sort(times)[-SHORT_RUN:]
    return float(last[last <= last[0] + FAR_AHEAD].max() if len(times) > SHORT_RUN else last.max(initial=-np.inf))

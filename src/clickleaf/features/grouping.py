"""Which rows arrive together, as one search's results do. They tell each other's labels, and a new row's cannot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import absorb, key_of
from clickleaf.data.log import GROUP
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Chunk, fold
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import U64, Array
from clickleaf.runtime.errors import listed

_SEED = np.uint64(0)


class Grouping(msgspec.Struct, frozen=True, omit_defaults=True):
    by: Literal["row", "content", "time", "features", "stated"] = "row"
    """`stated` goes by the passthrough column."""
    names: tuple[str, ...] = ()
    places: tuple[int, ...] = ()
    """The named columns' rows of `Batch.keys`, if they are features."""
    missing: int = 0
    """The first one's key for a missing value, which ties no rows together."""
    span: float = 0.0
    """For values that return: only rows within one such stretch, of seconds or else of rows, are together."""
    doubtful: str | None = None
    """A column of which the log could not tell whether its values return."""

    def keys(self, batch: Batch) -> Array:
        """Equal for the rows of a group."""
        if self.by == "row":
            return batch.serial
        keys = self.shared_keys(batch)
        if self.span:
            stretch = np.where(np.isnan(batch.time), batch.serial, batch.time) // self.span
            keys = np.where(keys == 0, keys, _combined(np.stack([keys, stretch.astype(np.int64).view(np.uint64)])))
        return np.where(keys == 0, batch.serial.view(np.uint64), keys)

    def shared_keys(self, batch: Batch) -> U64:
        """Without the span, and 0 for a row that stands alone."""
        if self.by == "content":
            return batch.digests()
        if self.by == "time":
            return _combined(batch.time.view(np.uint64)[None])
        if self.by == "stated":
            return batch.passthrough.get(GROUP, np.zeros(len(batch), np.uint64))
        first = batch.keys[self.places[0]]
        keys = first if len(self.places) == 1 else _combined(batch.keys[list(self.places)])
        return np.where(first == np.uint64(self.missing), _SEED, keys)

    def as_new(self, batch: Batch) -> Batch:
        """The rows with a group id that no model has seen, as new traffic has."""
        if len(self.places) != 1 or self.span:
            return batch
        keys, own = batch.keys.copy(), batch.keys[self.places[0]]
        keys[self.places[0]] = np.where(own == np.uint64(self.missing), own, _combined(own[None]))
        return replace(batch, keys=keys)

    @property
    def description(self) -> str | None:
        shared = {"content": "features", "time": "time"}.get(self.by) or listed(self.names)
        return None if self.by == "row" else f"{'nearby ' * bool(self.span)}rows with the same {shared}"


def _combined(keys: U64) -> U64:
    absorb(np.ascontiguousarray(keys), combined := np.ones(keys.shape[1], np.uint64))
    return combined


def stated_column(schema: Schema) -> str | None:
    """The column that is known to name groups."""
    names = {fold(name): name for name in (*schema.unused, *(column.name for column in schema.columns))}
    return names.get(fold(schema.config.group or "")) or names.get("request_id")


def group_reader(schema: Schema, always: bool = False) -> dict[str, Callable[[Chunk], Array]]:
    """Passthrough for `Log.batches`. `always` looks for requests even if the training log had none."""
    name = stated_column(schema) or "request_id" * always

    def read(chunk: Chunk) -> U64:
        if (cells := chunk.find(schema.spellings(name or ""))) is None:
            return np.zeros(chunk.rows, np.uint64)
        keys = read_keys(cells, _SEED)
        return np.where(keys == key_of(_SEED, ""), _SEED, keys)

    return {GROUP: read} if name else {}

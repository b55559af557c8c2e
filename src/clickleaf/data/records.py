"""A request's dicts as a batch, directly: for a few rows, building Arrow columns would be most of the time."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from clickleaf.arrays import U8, U64
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import hash_text
from clickleaf.data.schema import Schema
from clickleaf.data.times import read_one_time
from clickleaf.jit import kernel

_SCALARS = frozenset((str, int, float, bool, type(None)))


def plain_batch(schema: Schema, records: Sequence[Any]) -> Batch | None:
    """None unless each row has every column, under its own name, with a plain value.

    Other rows go through Arrow, which also words the errors.
    """
    config, rows = schema.config, len(records)
    if schema.bag_columns or not rows:
        return None
    try:
        numbers = _values(records, [column.name for column in schema.number_columns if not column.clock])
        categories = _values(records, [column.name for column in schema.key_columns if not column.clock])
        times = _values(records, [config.time]) if config.time else [None]
        slots = [record.get(config.position) for record in records] if config.position else [None] * rows
        if not _SCALARS.issuperset(map(type, categories)) or str in set(map(type, chain(numbers, slots))):
            return None
        moments = {value: read_one_time(value, config.time_format, config.timezone) for value in set(times)}
        time = np.array([moments[value] for value in times]) if config.time else np.full(rows, np.nan)
        as_numbers, slot = np.array(numbers, np.float64).reshape(rows, -1).T, np.array(slots, np.float64)
        text = np.frombuffer(("\0".join(map(str, categories)) + "\0" * 9).encode(), np.uint8)
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError):
        return None
    if config.time and np.isnan(time).any():
        return None
    batch = schema.blank_batch(time, slot)
    batch.numbers[: len(as_numbers)] = np.where(np.isinf(as_numbers), np.nan, as_numbers)
    hashed = batch.keys[: len(categories) // rows]
    return batch if _hash_joined(text, schema.key_seeds, hashed) else None


def _values(records: Sequence[Any], names: list[str]) -> list[Any]:
    """Row after row."""
    if len(names) < 2:
        return [record[name] for record in records for name in names]
    return list(chain.from_iterable(map(itemgetter(*names), records)))


@kernel(allocates=True)
def _hash_joined(text: U8, seeds: U64, keys: U64) -> bool:
    """`text` has a zero byte after each value, and eight more. False if a value held one itself."""
    columns, rows = keys.shape
    span, cell = np.zeros(2, np.int64), 0
    for at in range(len(text) - 8):
        if text[at] == 0 and columns:
            if cell == columns * rows:
                return False
            span[1] = at
            hash_text(seeds[cell % columns], span, text, keys[cell % columns, cell // columns :][:1])
            span[0], cell = at + 1, cell + 1
    return True

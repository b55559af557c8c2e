"""A request's dicts as a batch, directly: building Arrow columns would be most of the time.

MessagePack turns all the values into bytes in one call, and a kernel reads those.
"""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.data.batch import Batch
from clickleaf.data.filling import fill_features
from clickleaf.data.hashing import hash_cell, hash_integer
from clickleaf.data.json_rows import JsonRows
from clickleaf.data.parsing.categories import is_normal
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.times import read_one_time
from clickleaf.data.readers.frames import to_arrow
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import F64, I64, U8, U64, signed
from clickleaf.runtime.jit import kernel

NUMBER, KEY = range(2)
_TEXT_BITS = 31  # past the digits, one byte gathers every bit that any text had
_encode = msgspec.msgpack.Encoder().encode
_NIL, _FALSE, _TRUE, _FLOAT, _UINT8, _INT8, _STR8, _ARRAY16 = 0xC0, 0xC2, 0xC3, 0xCB, 0xCC, 0xD0, 0xD9, 0xDC


def plain_batch(schema: Schema, records: Sequence[Any], shared: Mapping[str, Any] | None = None) -> Batch | None:
    """None unless each row, or else `shared`, has every column under its own name with a plain value.

    Other rows go through Arrow, which also words the errors. Values in `shared` are converted once.
    """
    config, rows, shared = schema.config, len(records), shared or {}
    if not rows or (schema.bag_columns and schema.bag_columns[0].kind == "sparse"):
        return None
    try:
        places, fields = schema.plain_places, schema.own_fields
        if isinstance(records, JsonRows):
            own: set[Any] = set(records.places)
        else:
            own = set().union(*records) if shared or config.position else {*fields, config.time}
        if any(name and schema.own_name(name) != name for name in (own | shared.keys()) - places.keys()):
            return None
        times = _column(records, shared, own, config.time) if config.time else []
        moments = {value: read_one_time(value, config.time_format, config.timezone) for value in set(times)}
        if any(map(math.isnan, moments.values())):
            return None
        time = np.full(rows, [moments[value] for value in times] or np.nan, np.float64)
        slots = _column(records, shared, own, config.position) if config.position else [None]
        batch = schema.blank_batch(time, np.full(rows, np.array(slots, np.float64)))
        once, each = ([name for name in places if (name in own) == varies] for varies in (False, True))
        if not (_fill(schema, batch, [shared], once) and _fill(schema, batch, records, each)):
            return None
        if len(places) < len(fields) or config.lookup:
            keys = {schema.own_name(table.key) for table in schema.tables}
            wanted = (name for name in fields if name not in places or name in keys)
            columns = {name: _array(column_of(records, name) if name in own else [shared[name]]) for name in wanted}
            fill_features(schema, batch, Chunk("", rows, columns, str), ())
        return batch
    except KeyError, TypeError, ValueError, OverflowError, AttributeError, RecursionError:
        return None


def _array(values: list[Any]) -> pa.Array:
    array = to_arrow(values)
    if not isinstance(array, pa.Array) or pa.types.is_struct(array.type) or any(isinstance(v, dict) for v in values):
        raise TypeError
    return array


def column_of(records: Sequence[Any], name: str) -> list[Any]:
    """Every record must have it."""
    return records.column(name) if isinstance(records, JsonRows) else list(map(itemgetter(name), records))


def _column(records: Sequence[Any], shared: Mapping[str, Any], own: Any, name: str) -> list[Any]:
    if name not in own:
        return [shared.get(name)]
    return records.column(name) if isinstance(records, JsonRows) else [r.get(name, shared.get(name)) for r in records]


def _fill(schema: Schema, batch: Batch, records: Sequence[Any], names: list[str]) -> bool:
    if not names:
        return True
    if isinstance(records, JsonRows):
        if not (records.text.isascii() or is_normal(records.text, schema.rules > 1)):
            return False
        names = records.fill(names, schema.places_of(names), schema.key_seeds, batch.numbers, batch.keys)
        return not names or fill_plain(schema, batch, list(zip(*map(records.column, names), strict=True)), names)
    rows = map(itemgetter(*names), records) if len(names) > 1 else zip(column_of(records, names[0]))
    return fill_plain(schema, batch, list(rows), names)


def fill_plain(schema: Schema, batch: Batch, rows: list[tuple[Any, ...]], names: list[str]) -> bool:
    """One row stands for all. False unless each value is plainly what its column takes."""
    packed = np.frombuffer(_encode(rows) + bytes(8), np.uint8)
    places, scratch = schema.places_of(names), np.zeros(32, np.uint8)
    plain = _unpack(packed, len(rows), places, schema.key_seeds, batch.numbers, batch.keys, scratch)
    return plain and (scratch[_TEXT_BITS] < 128 or is_normal(packed.tobytes(), schema.rules > 1))


@kernel()
def _big_endian(data: U8, at: int, size: int) -> int:
    value = 0
    for offset in range(size):
        value = value << 8 | data[at + offset]
    return value


@kernel()
def _after_array_header(data: U8, at: int) -> int:
    return at + (1 if data[at] < _ARRAY16 else 3 if data[at] == _ARRAY16 else 5)


@kernel()
def _unpack(data: U8, rows: int, places: I64, seeds: U64, numbers: F64, keys: U64, digits: U8) -> bool:
    """One row stands for all. False at the first value that is not plainly what its column takes."""
    at = _after_array_header(data, 0)
    for row in range(rows):
        at = _after_array_header(data, at)
        for column in range(len(places)):
            at = _unpack_value(data, at, places[column, NUMBER], places[column, KEY], row, seeds, numbers, keys, digits)
            if at < 0:
                return False
    for number, key in places if rows == 1 else places[:0]:
        if number >= 0:
            numbers[number] = numbers[number, 0]
        if key >= 0:
            keys[key] = keys[key, 0]
    return True


@kernel()
def _unpack_value(
    data: U8, at: int, number: int, key: int, row: int, seeds: U64, numbers: F64, keys: U64, digits: U8
) -> int:
    tag, whole, value = data[at], 0, np.nan
    at += 1
    if 0xA0 <= tag < _NIL or _STR8 <= tag < _ARRAY16:
        size = 0 if tag < _NIL else 1 << (tag - _STR8)
        stop = at + size + (tag - 0xA0 if tag < _NIL else _big_endian(data, at, size))
        if key >= 0:
            keys[key, row] = hash_cell(seeds[key], data, at + size, stop)
        for byte in data[at + size : stop]:
            digits[_TEXT_BITS] |= byte
        return stop if number < 0 else -1
    if tag == _FLOAT:
        value, at = float(np.int64(_big_endian(data, at, 8)).view(np.float64)), at + 8
        if key >= 0 and value == value and (value != np.floor(value) or abs(value) > 2.0**53):
            return -1
        whole = signed(value) if abs(value) < 2.0**63 else 0
    elif _UINT8 <= tag < _INT8 + 4:
        size = 1 << (tag & 3)
        whole, at = _big_endian(data, at, size), at + size
        if tag >= _INT8:
            whole = whole << (64 - 8 * size) >> (64 - 8 * size)
        elif whole < 0:
            return -1
        value = float(whole)
    elif tag < 0x80 or tag >= 0xE0 or tag in (_FALSE, _TRUE):
        whole = tag - (0 if tag < 0x80 else 256 if tag >= 0xE0 else _FALSE)
        value = float(whole)
    elif tag != _NIL:
        return -1
    if number >= 0:
        numbers[number, row] = value if np.isfinite(value) else np.nan
    if key >= 0:
        keys[key, row] = (
            hash_integer(seeds[key], whole, digits) if value == value else hash_cell(seeds[key], data, at, at)
        )
    return at

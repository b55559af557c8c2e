"""JSON Lines: one object a line. A key that a row lacks is a missing value."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from clickleaf.data.parsing.arrow import fixed_width, is_list, plain_columns
from clickleaf.data.parsing.chunk import Chunk, PendingChunk
from clickleaf.data.readers.base import Reading
from clickleaf.data.readers.blocks import Block, read_blocks
from clickleaf.data.readers.blocks import cut as cut
from clickleaf.data.readers.frames import columns_of_records, sharing_long_texts
from clickleaf.runtime.errors import InputError, shown

ITEMS = "ranked_items"
"""A line with this key stands for a row for each object in it. They share the line's other fields."""


def read(path: str, reading: Reading) -> Iterator[PendingChunk]:
    return (partial(parse_block, block) for block in read_blocks(path, span=reading.span))


def parse_block(block: Block) -> Chunk:
    block.check_encoding()
    if has_items(block.data):
        records = [row for record in _records(block) for row in rows_of(record)]
        columns = plain_columns(columns_of_records(records, sharing_long_texts))
        return Chunk(block.source, len(records), columns, lambda row: block.source, may_lack_columns=True)
    columns = _through_arrow(block) or plain_columns(columns_of_records(_records(block)))
    rows = max(map(len, columns.values()), default=0)
    return Chunk(block.source, rows, columns, lambda row: block.at(_lines(block)[row][0]), may_lack_columns=True)


def has_items(text: bytes) -> bool:
    return f'"{ITEMS}":[{{'.encode() in text


def rows_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    items = record.get(ITEMS)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return [record]
    shared = {name: value for name, value in record.items() if name != ITEMS}
    return [shared | item for item in items]


def _through_arrow(block: Block) -> dict[str, pa.Array] | None:
    """None where Arrow's typing would fail or change a value: mixed types, long ids, text like a date."""
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1)
    try:
        table = pyarrow.json.read_json(pa.py_buffer(block.data), options)
        if dated := [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]:
            as_text = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dated))
            table = pyarrow.json.read_json(pa.py_buffer(block.data), options, as_text).select(table.column_names)
    except pa.ArrowException:
        return None
    columns = plain_columns(dict(zip(table.column_names, table.columns, strict=True)))
    return None if any(map(_altered, columns.values())) else columns


def _altered(column: pa.Array) -> bool:
    if is_list(column):
        return _altered(column.flatten())
    if pa.types.is_floating(column.type):
        return bool((np.abs(fixed_width(column, np.float64)) >= 2**53).any())
    return bool(pa.types.is_timestamp(column.type))


def _lines(block: Block) -> list[tuple[int, bytes]]:
    return [(number, line) for number, line in enumerate(block.data.splitlines()) if line.strip()]


def _records(block: Block) -> list[dict[str, Any]]:
    """By Python's own parser, which takes the NaN that Python's own writer gives."""
    records = []
    for number, line in _lines(block):
        try:
            records.append(json.loads(line))
        except ValueError, RecursionError:
            records.append(None)
        if not isinstance(records[-1], dict):
            raise InputError(f"{block.at(number)}: {shown(line)} is not a JSON object. Write one object a line.")
    return records

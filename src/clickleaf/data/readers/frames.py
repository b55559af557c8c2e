"""Data already in memory: pandas, Polars and Arrow frames, dicts of columns and lists of dicts."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from clickleaf.cluster.executor import Executor, Handle
from clickleaf.data.batch import PARTITION_ROWS
from clickleaf.data.parsing.arrow import from_numpy, is_map, is_text, plain_columns
from clickleaf.data.parsing.chunk import LIST_MARKS, LIST_SEPARATORS, Chunk, PendingChunk, fold, rows_per_chunk
from clickleaf.runtime.errors import InputError, shown
from clickleaf.runtime.parallel import spans

_WORTH_SHARING = 2048
_NOT_IN_ARROW = ("Object", "Int128", "UInt128")

_LONG_TEXT = 256


def is_dask_frame(frame: Any) -> bool:
    return hasattr(type(frame), "to_delayed")


def read_frame(frame: Any, wanted: Collection[str] | None, first_row: int | None = 0) -> Iterator[PendingChunk]:
    """`first_row` is None for a partition of a Dask frame, whose place nobody knows."""
    if is_dask_frame(frame):
        for partition in frame.to_delayed():
            yield from read_frame(partition.compute(), wanted, None)
        return
    columns = frame_columns(frame, wanted)
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        raise InputError(f"The data's columns differ in length: {sorted(lengths)}.")
    rows = max(lengths, default=0)
    pieces = -(-rows // rows_per_chunk(len(columns)))
    step = -(-rows // (pieces + pieces % 2)) if rows > _WORTH_SHARING else _WORTH_SHARING  # equal work for threads
    for start in range(0, max(rows, 1), step):
        yield partial(_chunk, columns, start, min(step, rows - start), first_row)


def _chunk(columns: dict[str, Any], start: int, rows: int, first_row: int | None) -> Chunk:
    sliced = plain_columns({name: column.slice(start, rows) for name, column in columns.items()})
    first, within = start + (first_row or 0), " of a partition" if first_row is None else ""
    chunk = Chunk("The data", rows, sliced, lambda row: f"Row {first + row}{within} (counting from 0)")
    chunk.may_lack_columns = any(is_map(column.type) for column in columns.values())
    return chunk


def frame_columns(frame: Any, wanted: Collection[str] | None) -> dict[str, Any]:
    if isinstance(frame, Sequence):
        return columns_of_records(frame)
    if hasattr(frame, "items"):  # a dict or pandas, whose object columns may mix types
        named = [(str(name), values) for name, values in frame.items()]
        if not all(_is_list(values) for _, values in named):
            raise InputError("This is one row, not columns of rows. Pass it in a list, as a dict.")
    elif hasattr(frame, "get_columns"):  # Polars, whose own export has types that Arrow lacks or cannot compute on
        named = [(c.name, c.to_list() if str(c.dtype) in _NOT_IN_ARROW else c.to_arrow()) for c in frame.get_columns()]
    elif hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "__arrow_c_array__"):
        table = pa.table(frame)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise InputError(
            f"Cannot read a {type(frame).__name__} as data. Pass paths, a pandas, Polars or Arrow frame, "
            "or a list of dicts."
        )
    if len(dict(named)) < len(named):
        raise InputError("Two of the data's columns have the same name. Rename one.")
    stems = {fold(name) for name in wanted or ()} | {fold(name).partition(".")[0] for name in wanted or ()}
    return {
        name: to_arrow(values) if wanted is None or fold(name) in stems else pa.nulls(len(values))
        for name, values in named
    }


def columns_of_records(records: Sequence[Any], convert: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError("Each row must be a dict from column name to value.")
    names = dict.fromkeys(name for record in records for name in record)
    columns: dict[str, Any] = {}
    for name in names:
        values = _with_dicts([record.get(name) for record in records])
        if any(isinstance(value, Mapping) for value in values):
            if odd := [value for value in values if value is not None and not isinstance(value, Mapping)]:
                raise InputError(
                    f"Column {name!r} is an object in some rows, and {shown(odd[0])} in another. Use null there."
                )
            nested = columns_of_records([value or {} for value in values], convert)
            columns |= {f"{name}.{child}": array for child, array in nested.items()}
        else:
            columns[str(name)] = (convert or to_arrow)(values)
    return columns


def to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """Values of mixed types become text, which reads as the same numbers and keys."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if getattr(values, "dtype", None) == np.dtype(object):
        values = _with_dicts(values)
    try:
        array = pa.array(values, from_pandas=True)
        if not isinstance(
            array.type.value_type if pa.types.is_dictionary(array.type) else array.type, pa.BaseExtensionType
        ):
            return array
    except pa.ArrowException, OverflowError, UnicodeError:
        pass
    if any(map(_is_list, values)):
        lists = (
            value if _is_list(value) else re.split(LIST_SEPARATORS, re.sub(LIST_MARKS, "", str(value)))
            for value in values
        )
        return pa.array([list(map(_text, items)) for items in lists], pa.large_list(pa.large_string()))
    return pa.array(list(map(_text, values)), pa.large_string())


def sharing_long_texts(values: list[Any]) -> pa.Array | pa.ChunkedArray:
    """`to_arrow`, but a long text that many rows have from their request's context is stored once."""
    if not any(isinstance(value, str) and len(value) > _LONG_TEXT for value in values):
        return to_arrow(values)
    distinct = {id(value): value for value in values}
    places, dictionary = {key: place for place, key in enumerate(distinct)}, to_arrow(list(distinct.values()))
    indices = from_numpy(
        np.array([places[id(value)] for value in values], np.int32), np.array([v is None for v in values])
    )
    return (
        pa.DictionaryArray.from_arrays(indices, dictionary.fill_null("")) if is_text(dictionary) else to_arrow(values)
    )


def _with_dicts(values: Any) -> Any:
    """Arrow gives pandas and Python a map as a list of pairs."""
    first = next((value for value in values if value is not None and not (isinstance(value, list) and not value)), None)
    pairs = isinstance(first, list) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in first)
    return [dict(value) if isinstance(value, list) else None for value in values] if pairs else values


def _text(value: object) -> bytes:
    return b"" if value is None else str(value).encode(errors="replace")


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def cut_frame(frame: Any, executor: Executor) -> list[tuple[Handle, int | None]]:
    """Each piece, with the number of its first row where that is known."""
    if is_dask_frame(frame):
        return [(piece, None) for piece in executor.client.compute(frame.to_delayed())]  # type: ignore[attr-defined]
    table = pa.table(frame_columns(frame, None))
    # A slice would be sent with all that it was sliced from.
    return [
        (executor.share(table.take(np.arange(span.start, span.stop))), span.start)
        for span in spans(len(table), PARTITION_ROWS)
    ]

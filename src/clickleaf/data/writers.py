"""Writing tables as CSV, TSV, Parquet or JSON Lines, by the file's extension."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.csv
lazy import pyarrow.compute as pc
lazy from pyarrow import parquet

from clickleaf.data.batch import Selection
from clickleaf.data.parsing.arrow import as_text, from_numpy, is_list, is_text, text_buffers
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.readers.formats import format_named
from clickleaf.data.readers.paths import compression_of, name_of
from clickleaf.data.schema import Schema
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike, replacing

# What a spreadsheet would run. A plain number or an id that starts with a sign is left alone.
_FORMULA = r"^([=@\t\r]|[+-][\w.,-]*[^\w.,-])"


def passed_through(schema: Schema, chunk: Chunk, rows: Selection, names: list[str]) -> dict[str, pa.Array]:
    arrays = {name: schema.cells(chunk, name, as_stored=True).array for name in names}
    return arrays if isinstance(rows, slice) else {name: a.take(from_numpy(rows)) for name, a in arrays.items()}


def write_tables(tables: Iterable[pa.Table], path: PathLike | None, private: bool = False) -> int:
    """Without a path, CSV on stdout. Returns the number of rows."""
    tables = iter(tables)
    if (first := next(tables, None)) is None:
        raise InputError("There are no rows to write.")
    form = "csv" if path is None else format_named(str(path)) or "csv"
    if form not in ("csv", "parquet", "jsonl"):
        raise InputError(f"Cannot write {path}. Name a .csv, .tsv, .parquet or .jsonl file.")
    rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for table in chain([first], tables):
            rows += table.num_rows
            yield table

    with ExitStack() as stack:
        sink: Any = sys.stdout.buffer
        if path is not None:
            sink = stack.enter_context(stack.enter_context(replacing(path, private)).open("wb"))
            if codec := compression_of(str(path)):
                sink = stack.enter_context(pa.CompressedOutputStream(pa.PythonFile(sink, "w"), codec))
        if form == "parquet":
            _write_parquet(counted(), first, sink)
        elif form == "jsonl":
            for table in counted():
                sink.write(msgspec.json.Encoder().encode_lines(table.to_pylist()))
        else:
            _write_csv(counted(), first.column_names, "\t" if ".tsv" in name_of(str(path)).lower() else ",", sink)
    return rows


def _write_parquet(tables: Iterable[pa.Table], first: pa.Table, sink: Any) -> None:
    schema = pa.schema([field.with_type(pa.string()) if field.type == pa.null() else field for field in first.schema])
    # Dictionaries of ids that never repeat, and the least and greatest of any text, would be a third of the work.
    repeating = [name for name, column in zip(schema.names, first[:2000].columns, strict=True) if _repeats(column)]
    ordered = [field.name for field in schema if pa.types.is_primitive(field.type)]
    with parquet.ParquetWriter(
        sink, schema, compression="zstd", use_dictionary=repeating, write_statistics=ordered
    ) as writer:
        for table in tables:
            writer.write_table(table.cast(schema))


def _repeats(column: pa.ChunkedArray) -> bool:
    return not column.type.num_fields and len(column.unique()) < len(column) / 4


def _write_csv(tables: Iterable[pa.Table], names: list[str], separator: str, sink: Any) -> None:
    names = [re.sub(_FORMULA, r"'\1", name) for name in names]
    quoted = ('"' + name.replace('"', '""') + '"' if re.search(r'["\s,]', name) else name for name in names)
    sink.write((separator.join(quoted) + "\n").encode())
    for table in tables:
        columns = [_for_spreadsheets(column.combine_chunks()) for column in table.columns]
        texts = (text_buffers(column)[1].tobytes() for column in columns if is_text(column))
        plain = not any(mark.encode() in text for text in texts for mark in f'"\r\n{separator}')
        style = "none" if plain else "needed"  # Arrow's "needed" quotes all text
        buffer = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
        pyarrow.csv.write_csv(pa.Table.from_arrays(columns, names), buffer, options)
        sink.write(buffer.getvalue())


def _for_spreadsheets(column: pa.Array) -> pa.Array:
    if pa.types.is_primitive(column.type):
        return column
    if is_list(column):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), "|")
    return pc.replace_substring_regex(as_text(column), _FORMULA, r"'\1", max_replacements=1)

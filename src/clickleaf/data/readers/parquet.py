"""Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet

from clickleaf.config.training import Format
from clickleaf.data.batch import PARTITION_ROWS
from clickleaf.data.parsing.arrow import plain_columns
from clickleaf.data.parsing.chunk import Chunk, PendingChunk, fold, rows_per_chunk
from clickleaf.data.readers.base import Reading, Span
from clickleaf.runtime import stores
from clickleaf.runtime.errors import InputError


@contextmanager
def _opened(path: str) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        system, within = stores.locate(path) if stores.is_url(path) else (None, path)
        with pyarrow.parquet.ParquetFile(within, filesystem=system) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet. It may be damaged or cut off: {error}") from None


def columns(path: str) -> tuple[str, ...]:
    with _opened(path) as file:
        return tuple(column.path for column in file.schema)


def cut(path: str, form: Format) -> list[Span | None]:
    """Runs of row groups, each with enough rows for a partition."""
    with _opened(path) as file:
        return list(_runs(file, Span(0, file.num_row_groups, 1), PARTITION_ROWS))


def _runs(file: pyarrow.parquet.ParquetFile, span: Span, least_rows: int) -> Iterator[Span]:
    (start, last, first_row), rows, metadata = span, 0, file.metadata
    for stop in range(start + 1, last + 1):
        rows += metadata.row_group(stop - 1).num_rows
        if rows >= least_rows or stop == last:
            yield Span(start, stop, first_row)
            start, first_row, rows = stop, first_row + rows, 0


def read(path: str, reading: Reading) -> Iterator[PendingChunk]:
    with _opened(path) as file:
        names = [
            name for name in file.schema_arrow.names if not name.startswith(("__index_level_", "__null_dask_index"))
        ]
        # Spark, Hive and Impala store instants so. Only Arrow, which leaves its own schema, stores local times so too.
        instants = {column.path for column in file.schema if column.physical_type == "INT96" and reading.rules > 1}
        instants = set() if b"ARROW:schema" in (file.metadata.metadata or {}) else instants
        if not reading.everything:
            wanted = reading.names
            stems = {fold(name) for name in wanted} | {fold(name).partition(".")[0] for name in wanted}
            names = [name for name in names if fold(name) in stems] or names
        # A few row groups at a time, since Arrow holds on to all that one call has read.
        size = rows_per_chunk(len(names))
        for start, stop, first_row in _runs(file, reading.span or Span(0, file.num_row_groups, 1), size):
            for batch in file.iter_batches(size, list(range(start, stop)), names):
                yield partial(_chunk, path, batch, instants, first_row)
                first_row += batch.num_rows


def _chunk(path: str, batch: pa.RecordBatch, instants: set[str], first_row: int) -> Chunk:
    columns = plain_columns(dict(zip(batch.schema.names, batch.columns, strict=True)))
    for name in instants & columns.keys():
        columns[name] = columns[name].view(pa.timestamp(columns[name].type.unit, "UTC"))
    return Chunk(path, batch.num_rows, columns, lambda row: f"{path}, row {first_row + row}", may_lack_columns=True)

"""Parquet, with the `name=value` folders above a file as columns."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from clickleaf.data.chunk import Chunk, PendingChunk, fold, plain_columns, rows_per_chunk
from clickleaf.errors import InputError


@contextmanager
def _opened(path: str) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet. It may be damaged or cut off: {error}") from None


def parquet_columns(path: str) -> tuple[str, ...]:
    with _opened(path) as file:
        return tuple(column.path for column in file.schema)


def read_parquet(path: str, wanted: Collection[str] | None) -> Iterator[PendingChunk]:
    folders = (part.partition("=") for part in Path(path).parent.parts)
    partitions = {name: unquote(value) for name, equals, value in folders if name and equals}
    with _opened(path) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        if wanted is not None:
            stems = {fold(name) for name in wanted} | {fold(name).partition(".")[0] for name in wanted}
            names = [name for name in names if fold(name) in stems] or names
        first_row = 1
        for batch in file.iter_batches(rows_per_chunk(len(names)), columns=names):
            yield partial(_chunk, path, batch, partitions, first_row)
            first_row += batch.num_rows


def _chunk(path: str, batch: pa.RecordBatch, partitions: dict[str, str], first_row: int) -> Chunk:
    constants = {
        name: pa.repeat("" if value == "__HIVE_DEFAULT_PARTITION__" else value, batch.num_rows)
        for name, value in partitions.items()
    }
    columns = plain_columns(constants | dict(zip(batch.schema.names, batch.columns, strict=True)))
    return Chunk(path, batch.num_rows, columns, lambda row: f"{path}, row {first_row + row}", may_lack_columns=True)

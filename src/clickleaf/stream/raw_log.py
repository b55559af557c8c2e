"""Impressions' fields as they came, for exporting them and for models that read other columns."""

from collections.abc import Iterator
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.data.parsing.arrow import as_text, from_numpy, is_list
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.join.events import READINGS
from clickleaf.runtime.arrays import I64, U8, Bools
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import StoredFile, Trainer

_FILE_BYTES, _CACHED_FILES = 4 << 20, 8


class _Part(msgspec.Struct):
    first: int
    rows: int
    time: float
    table: U8
    """In Arrow's stream format."""


class RawLog(msgspec.Struct, dict=True):
    """Rows are numbered as they are read, and a joined row keeps that number as its origin."""

    count: int = 0
    files: list[StoredFile] = []
    unwritten: list[_Part] = []
    expired: int = 0
    """The rows before this are gone."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def add(self, chunk: Chunk, time: float) -> I64:
        table, sink = (
            pa.table({name: chunk.columns[name] for name in chunk.columns if name != READINGS}),
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table)
        self.unwritten.append(_Part(self.count, chunk.rows, time, np.frombuffer(sink.getvalue(), np.uint8)))
        self.count += chunk.rows
        return np.arange(self.count - chunk.rows, self.count)

    def tend(self, before: float, room: float, trainer: Trainer, folder: StateFolder) -> None:
        """Write what has gathered, and let go of what is older than `before` or does not fit."""
        if (size := sum(part.table.nbytes + 1000 for part in self.unwritten)) > _FILE_BYTES:
            file = StoredFile(trainer.name_for("raw"), self.count, max(part.time for part in self.unwritten), size)
            folder.keep_meanwhile(file.name, self.unwritten)
            self.files, self.unwritten = [*self.files, file], []
        while self.files and (self.files[0].time < before or self.size > room):
            self.expired = self.files.pop(0).rows

    @cached_property
    def _read(self) -> dict[str, list[_Part]]:
        return {}

    def _parts(self, origin: I64, folder: StateFolder) -> Iterator[_Part]:
        places = np.searchsorted([file.rows for file in self.files], origin[origin >= self.expired], "right")
        for file in (self.files[place] for place in np.unique(places) if place < len(self.files)):
            if file.name not in self._read:
                if len(self._read) >= _CACHED_FILES:
                    del self._read[next(iter(self._read))]
                self._read[file.name] = folder.fetch_if_whole(file.name, list[_Part]) or []
            yield from self._read[file.name]
        yield from self.unwritten

    def fields_of(self, origin: I64, folder: StateFolder) -> tuple[pa.Table, Bools]:
        """Those of the rows that are still kept, in order, and which rows those are."""
        order = np.argsort(origin)
        tables, found, ordered = [], [np.empty(0, np.int64)], origin[order]
        for part in self._parts(origin, folder):
            start, stop = np.searchsorted(ordered, [part.first, part.first + part.rows])
            if start < stop:
                table = pa.ipc.open_stream(pa.py_buffer(part.table)).read_all()
                tables.append(table.take(from_numpy(ordered[start:stop] - part.first)))
                found.append(order[start:stop])
        places, kept = np.concatenate(found), np.zeros(len(origin), bool)
        kept[places] = True
        schema = common_schema([table.schema for table in tables])
        whole = pa.concat_tables([conformed(table, schema) for table in tables]) if tables else None
        return whole.take(from_numpy(np.argsort(places))) if whole else pa.table({}), kept


def common_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """A field whose types do not agree becomes text."""
    kinds: dict[str, dict[pa.DataType, None]] = {}
    for field in (field for schema in schemas for field in schema):
        kinds.setdefault(field.name, {})[field.type] = None

    def common(name: str) -> pa.Field:
        try:
            return pa.unify_schemas([pa.schema([(name, kind)]) for kind in kinds[name]], promote_options="permissive")[
                0
            ]
        except pa.ArrowException:
            return pa.field(name, pa.large_string())

    return pa.schema(map(common, kinds))


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    def column(field: pa.Field) -> pa.Array:
        if field.name not in table.column_names:
            return pa.nulls(len(table), field.type)
        array = table[field.name].combine_chunks()
        if field.type == pa.large_string() and is_list(array):
            array = pa.array(["|".join(map(str, items)) if items else None for items in array.to_pylist()], field.type)
        return (as_text(array) if field.type == pa.large_string() else array).cast(field.type, safe=False)

    return table if table.schema == schema else pa.Table.from_arrays(list(map(column, schema)), schema=schema)

"""A table in memory whose rows are found by a key: a server's catalog, or a side table of `--lookup`."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickleaf.config.training import Config
from clickleaf.data.hashing import key_of, seed_of, with_rules
from clickleaf.data.parsing.arrow import as_text, from_numpy, is_list, nulls, plain_columns
from clickleaf.data.parsing.categories import read_keys, require_exact_ids
from clickleaf.data.parsing.chunk import Cells, Chunk, no_column
from clickleaf.data.readers import paths
from clickleaf.data.source import Source
from clickleaf.runtime import stores
from clickleaf.runtime.arrays import I64, U64
from clickleaf.runtime.errors import InputError


class KeyedTable:
    def __init__(self, path: str, key: str, any_case: bool = False) -> None:
        """With `any_case`, keys match in either case, unless that alone tells two of them apart."""
        self.chunk, self.key = _whole(path, key), key
        if (ids := self.chunk.find([key])) is None:
            raise no_column(path, key, self.chunk.columns)
        require_exact_ids(ids, single=True)
        self.ids = ids
        for folded in dict.fromkeys((any_case, False)):
            self._seed = with_rules(seed_of(""), folded, na_is_value=True)
            keys = read_keys(ids, self._seed)
            keyed = np.flatnonzero(keys != key_of(self._seed, ""))
            self._order = keyed[np.argsort(keys[keyed], kind="stable")]
            self._sorted: U64 = keys[self._order]
            if not len(repeated := self._order[1:][np.diff(self._sorted) == 0]):
                break
        else:
            raise ids.error(repeated.min(), "is there twice. Give each key one row.")
        if not len(keyed):
            raise InputError(f"Column {key!r} of {path} is empty.")

    def places(self, ids: Cells) -> I64:
        """Each id's row, or -1."""
        require_exact_ids(ids, single=True)
        keys = read_keys(ids, self._seed)
        found = np.searchsorted(self._sorted, keys).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[found] == keys, self._order[found], -1)

    def cells(self, name: str, places: I64, as_stored: bool = False) -> Cells:
        """Some rows of a column, with a missing value for -1."""
        whole = self.chunk.find([name], as_stored=True)
        assert whole is not None
        taken = {name: whole.array.take(from_numpy(places, places < 0))}
        rows = Chunk(self.chunk.source, len(places), taken, lambda row: whole.locate(int(places[row])), whole.decimal)
        cells = rows.find([name], as_stored)
        assert cells is not None
        return cells


def side_table(path: str, key: str) -> KeyedTable:
    """The same object for as long as the file stays as it is. One in an object store is read once."""
    local = [] if stores.is_url(path) else [Path(file).stat() for file in paths.expand([path])]
    return _side_table(path, key, tuple((state.st_ino, state.st_mtime_ns, state.st_size) for state in local))


@lru_cache(maxsize=8)
def _side_table(path: str, key: str, version: object) -> KeyedTable:
    return KeyedTable(path, key, any_case=True)


def _whole(path: str, key: str) -> Chunk:
    chunks = list(Source(path, Config()).chunks([key]))
    if not chunks:
        raise InputError(f"{path} has no rows.")
    names = dict.fromkeys(name for chunk in chunks for name in chunk.columns)
    columns = {
        name: _concatenated([chunk.columns.get(name, pa.nulls(chunk.rows)) for chunk in chunks]) for name in names
    }
    starts = np.cumsum([0, *map(len, chunks)])
    locators: list[Callable[[int], str]] = [chunk.locate for chunk in chunks]

    def locate(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return locators[part](row - int(starts[part]))

    decimal = next(filter(None, (chunk.decimal for chunk in chunks)), None)
    return Chunk(path, int(starts[-1]), plain_columns(columns), locate, decimal, may_lack_columns=True)


def _concatenated(parts: list[pa.Array]) -> pa.Array | pa.ChunkedArray:
    """Parts of a file may differ in type. As text, they still read as the same numbers and keys."""
    known = [part for part in parts if not nulls(part).all()] or parts
    if len({part.type for part in known}) > 1 and not any(map(is_list, known)):
        parts = [as_text(part).cast(pa.large_string()) for part in parts]
    return pa.concat_tables([pa.table({"": part}) for part in parts], promote_options="permissive")[""]

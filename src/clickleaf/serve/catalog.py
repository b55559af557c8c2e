"""The items that a server can rank by id, and the filter on their columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.parsing.arrow import plain_columns
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells, Chunk
from clickleaf.data.parsing.labels import label_keys, read_amounts
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.schema import Schema
from clickleaf.join.event_format import ITEM
from clickleaf.runtime.arrays import F64, I64, U64, Bools
from clickleaf.runtime.errors import InputError, shown, suggest
from clickleaf.serve.messages import Range

BID = "bid"
_SEED = np.uint64(0)


class Catalog:
    def __init__(self, path: str) -> None:
        tables = [pa.table(chunk.columns) for chunk in Log(path, Config()).chunks([ITEM])]
        if not tables:
            raise InputError(f"{path} has no items.")
        table = pa.concat_tables(tables, promote_options="permissive")
        columns = plain_columns(dict(zip(table.column_names, table.columns, strict=True)))
        self.chunk = Chunk(path, len(table), columns, lambda row: f"{path}, row {row + 1}", may_lack_columns=True)
        self._keys: dict[str, U64] = {}
        self._numbers: dict[str, F64] = {}
        self.ids, keys = self._cells(ITEM).array, self._keyed(ITEM)
        self._order = np.argsort(keys)
        self._sorted = keys[self._order]
        distinct = np.ones(len(keys), bool)
        distinct[self._order[1:]] = np.diff(self._sorted) != 0
        self._cells(ITEM).require(distinct, "is there twice. Give each item one row.")
        bids = self.chunk.find([BID])
        self.bids = np.full(len(keys), np.nan) if bids is None else read_amounts(bids, "a bid")

    def _cells(self, name: str) -> Cells:
        if (cells := self.chunk.find([name])) is None:
            raise InputError(f"The catalog has no column {shown(name)}. {suggest(name, self.chunk.columns)}")
        return cells

    def _keyed(self, name: str) -> U64:
        cells = self._cells(name)
        if cells.name not in self._keys:
            self._keys[cells.name] = read_keys(cells, _SEED)
        return self._keys[cells.name]

    def columns_of(self, schema: Schema) -> list[str]:
        """The model's columns that items give. The context gives the rest."""
        return [c.name for c in schema.columns if not c.clock and self.chunk.find(schema.spellings(c.name)) is not None]

    def batch(self, schema: Schema) -> Batch:
        return schema.batch(self.chunk, labelled=False, time=np.zeros(self.chunk.rows))

    def places(self, ids: Sequence[Any]) -> I64:
        keys = label_keys(list(map(str, ids)))
        found = np.searchsorted(self._sorted, keys).clip(max=len(self._sorted) - 1)
        if (unknown := self._sorted[found] != keys).any():
            raise InputError(f"candidates[{unknown.argmax()}]: the catalog has no item {shown(ids[unknown.argmax()])}.")
        return np.asarray(self._order[found])

    def eligible(self, conditions: Mapping[str, Any]) -> Bools:
        """A condition is a value, a list of values, or a range."""
        allowed = np.ones(self.chunk.rows, bool)
        for name, condition in conditions.items():
            if isinstance(condition, Range):
                cells = self._cells(name)
                if cells.name not in self._numbers:
                    self._numbers[cells.name] = read_numbers(cells, advice="A range needs numbers.")
                values = self._numbers[cells.name]
                allowed &= values >= (-np.inf if condition.min is None else condition.min)
                allowed &= values <= (np.inf if condition.max is None else condition.max)
            else:
                wanted = label_keys(
                    [str(value) for value in (condition if isinstance(condition, list) else [condition])]
                )
                allowed &= np.isin(self._keyed(name), wanted)
        return allowed

    def row(self, place: int) -> dict[str, Any]:
        return {name: column[place].as_py() for name, column in self.chunk.columns.items()}

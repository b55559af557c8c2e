"""The items that a server can rank by id, and the filter on their columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.keyed_table import KeyedTable
from clickleaf.data.parsing.arrow import text_array
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells, fold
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
        self._table = KeyedTable(path, ITEM)
        self.chunk, self.ids = self._table.chunk, self._table.ids.array
        self._keys: dict[str, U64] = {}
        self._numbers: dict[str, F64] = {}
        bids = self.chunk.find([BID])
        self.bids = np.full(self.chunk.rows, np.nan) if bids is None else read_amounts(bids, "a bid")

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
        return [c.name for c in schema.columns if not c.is_derived and self._gives(schema, c.name)]

    def fields_of(self, schema: Schema) -> list[str]:
        """The same of what a row must hold itself, which includes side tables' keys."""
        return [name for name in schema.own_fields if self._gives(schema, name)]

    def _gives(self, schema: Schema, name: str) -> bool:
        if column := schema.looked_up.get(fold(name)):
            return self._gives(schema, schema.own_name(column.table.key))
        return self.chunk.find(schema.spellings(name)) is not None

    def batch(self, schema: Schema) -> Batch:
        return schema.batch(replace(self.chunk, table_rows={}), labelled=False, time=np.zeros(self.chunk.rows))

    def places(self, ids: Sequence[Any]) -> I64:
        places = self._table.places(Cells(ITEM, text_array(list(map(str, ids))), str))
        if places[unknown := int(places.argmin())] < 0:
            raise InputError(f"candidates[{unknown}]: the catalog has no item {shown(ids[unknown])}.")
        return places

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

"""The segments of impressions that no model has read: every plain column of theirs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from clickleaf.data.hashing import seed_of
from clickleaf.data.inference import OWN_COLUMNS
from clickleaf.data.outcomes.segments import MOST_CATEGORIES, codes_of
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells, fold
from clickleaf.data.parsing.numbers import try_numbers
from clickleaf.runtime.arrays import U32

_GLANCE = 100


@dataclass(frozen=True)
class RawSegments:
    categories: list[str]
    numbers: list[str]

    @classmethod
    def of(cls, sample: Mapping[str, pa.Array], but: Collection[str]) -> RawSegments:
        unused = {*OWN_COLUMNS, "click", *map(fold, but)}
        plain = [name for name, array in sample.items() if fold(name) not in unused and not array.type.num_fields]
        names = [name for name in plain if not pa.types.is_temporal(sample[name].type)][:MOST_CATEGORIES]
        glances = {name: _cells(name, sample[name][:_GLANCE]) for name in names}
        return cls(names, [name for name, cells in glances.items() if not try_numbers(cells, np.empty(len(cells)))])

    def codes(self, columns: Mapping[str, pa.Array], rows: int) -> U32:
        keys, numbers = np.zeros((len(self.categories), rows), np.uint64), np.full((len(self.numbers), rows), np.nan)
        usable = {name for name in self.categories if name in columns and not columns[name].type.num_fields}
        for name, out in zip(self.categories, keys, strict=True):
            if name in usable:
                read_keys(_cells(name, columns[name]), seed_of(""), out)
        for name, values in zip(self.numbers, numbers, strict=True):
            if name in usable:
                try_numbers(_cells(name, columns[name]), values)
        return codes_of(keys, numbers)


def _cells(name: str, array: pa.Array) -> Cells:
    return Cells(name, array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array, lambda _: name)

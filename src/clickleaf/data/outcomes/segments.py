"""The segments that delays and values differ by: each column's values as codes, and the choice of columns."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.runtime.arrays import I64, U32, U64, Array

MOST_CATEGORIES, _MOST_NUMBERS = 64, 32
_MOST_STAGES, _LEAST_ROWS = 8, 3


def segment_codes(batch: Batch) -> U32:
    """Shape (columns, rows)."""
    return codes_of(batch.keys, batch.numbers)


def codes_of(keys: U64, numbers: Array) -> U32:
    """A number stands twice, by its octave and by its quarter of one, which needs no fitted bins."""
    bits = numbers[:_MOST_NUMBERS].clip(-1e38, 1e38).astype(np.float32).view(np.uint32)
    return np.concatenate([keys[:MOST_CATEGORIES] >> 32, bits >> 23, bits >> 21], dtype=np.uint32, casting="unsafe")


class Segments(NamedTuple):
    """The frequent codes of one column."""

    column: int
    codes: U32
    of_row: I64
    """Each row's place among them, or their count."""

    @classmethod
    def of(cls, column: int, codes: U32) -> Segments:
        distinct, of_row, counts = np.unique(codes, return_inverse=True, return_counts=True)
        frequent = counts >= _LEAST_ROWS
        return cls(column, distinct[frequent], np.where(frequent, np.cumsum(frequent) - 1, frequent.sum())[of_row])

    def holds(self, finer: Segments) -> bool:
        """Whether each of the finer segments lies within one of these, as campaigns do within advertisers."""
        known, owners = finer.of_row < len(finer.codes), np.zeros(len(finer.codes) + 1, np.int64)
        owners[finer.of_row] = self.of_row
        return len(self.codes) < len(finer.codes) and bool((owners[finer.of_row] == self.of_row)[known].all())


def in_stages(codes: U32, gain: Callable[[Segments], float]) -> Iterator[Segments]:
    """Columns that have a gain, the best first. The caller fits each before the next is chosen.

    Those that hold it go before it, so that a new campaign starts out like its advertiser.
    """
    left = [found for found in map(Segments.of, range(len(codes)), codes, strict=False) if len(found.codes) > 1]
    for _ in range(_MOST_STAGES):
        gains = {found.column: gain(found) for found in left}
        ranked = sorted((found for found in left if gains[found.column] > 0), key=lambda found: -gains[found.column])
        if not ranked:
            return
        chosen = ranked[0]
        while wider := next((found for found in ranked if found.holds(chosen)), None):
            chosen = wider
        left = [found for found in left if found is not chosen]
        yield chosen

"""What the guard measures, and in which segments of traffic."""

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.parsing.labels import label_keys
from clickleaf.data.schema import Column, Schema
from clickleaf.runtime.arrays import F64, U64, Bools

_FEW_LEVELS = 12
_MOST_SEGMENTS, _MOST_COLUMNS = 48, 100


class Signals:
    """Segment 0 is all traffic. The others are the major values of the columns that have few.

    Within one of many values, such as an advertiser, a new campaign would look like a broken feature.
    """

    def __init__(self, schema: Schema, medians: F64) -> None:
        keyed = [(place, c) for place, c in enumerate(schema.key_columns[:_MOST_COLUMNS]) if not c.clock]
        numeric = [(place, c) for place, c in enumerate(schema.number_columns[:_MOST_COLUMNS]) if not c.clock]
        few = [(place, c) for place, c in keyed if c.few_values and len(c.levels) <= _FEW_LEVELS]
        few.sort(key=lambda pair: len(pair[1].levels))
        major = [(place, column, level) for place, column in few for level in column.levels][:_MOST_SEGMENTS]
        usual = [(place, column, column.levels[0]) for place, column in keyed if column.levels and column.levels[0]]
        self.segments = ["all traffic", *(f"traffic with {c.name} = {level or 'missing'}" for _, c, level in major)]
        self.shares = [
            "Clicks match no impression",
            *(f"{column.name} is missing" for _, column in keyed),
            *(f"{column.name} is {level}" for _, column, level in usual),
            *(f"{column.name} has a usual value" for _, column in keyed if column.levels),
            *(f"{column.name} is {what}" for what in ("missing", "above its usual median") for _, column in numeric),
        ]

        def tests(triples: list[tuple[int, Column, str]]) -> tuple[list[int], U64]:
            keys = [label_keys([level], schema.key_seeds[place])[0] for place, _, level in triples]
            return [place for place, _, _ in triples], np.array(keys, np.uint64)

        self._segments = tests(major)
        self._equalities = tests([*((place, column, "") for place, column in keyed), *usual])
        self._levels = tests([(place, column, level) for place, column in keyed for level in column.levels])
        self._level_starts = np.flatnonzero(np.diff(self._levels[0], prepend=-1))
        self._numbers = [place for place, _ in numeric]
        self._medians = medians[self._numbers, None]

    def in_segment(self, batch: Batch, segment: int) -> Bools | bool:
        places, keys = self._segments
        return np.asarray(batch.keys[places[segment - 1]] == keys[segment - 1]) if segment else True

    def measure(self, batch: Batch, expected: F64, orphan_share: float) -> tuple[F64, F64]:
        """Each row's membership of the segments, and its values: clicks, expectation, 1, then the shares."""
        ones, numbers = np.ones((1, len(batch))), batch.numbers[self._numbers]
        tests = self._segments, self._equalities, self._levels
        segments, equalities, levels = (_equal(batch, places, keys) for places, keys in tests)
        usual = np.logical_or.reduceat(levels, self._level_starts) if len(levels) else levels
        totals = [batch.clicks], [expected], ones, orphan_share * ones
        return np.concatenate([ones, segments]), np.concatenate(
            [*totals, equalities, usual, np.isnan(numbers), numbers > self._medians]
        )


def _equal(batch: Batch, places: list[int], keys: U64) -> Bools:
    """A row at a time, which spares copying each column once for every value."""
    rows = [batch.keys[place] == key for place, key in zip(places, keys, strict=True)]
    return np.array(rows, bool).reshape(len(rows), len(batch))

"""The parts of the traffic whose click rates the guard watches."""

from typing import NamedTuple

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import Bools

_FEW_LEVELS = 12
_MOST_SEGMENTS, MOST_COLUMNS = 48, 100


class Segment(NamedTuple):
    name: str
    column: int = -1
    """Its row of `Batch.keys`, or -1 for all traffic."""
    key: int = 0

    def covers(self, batch: Batch) -> Bools:
        return (
            np.ones(len(batch), bool) if self.column < 0 else np.asarray(batch.keys[self.column] == np.uint64(self.key))
        )


def segments_of(schema: Schema) -> list[Segment]:
    """All traffic, then the major values of the columns that have few. State folders store their numbers.

    Within one of many values, such as an advertiser, every new campaign would be a change of rate.
    """
    columns = enumerate(schema.key_columns[:MOST_COLUMNS])
    few = [(place, c) for place, c in columns if not c.clock and c.few_values and len(c.levels) <= _FEW_LEVELS]
    major = [
        Segment(f"traffic with {column.name} = {level or 'missing'}", place, key)
        for place, column in sorted(few, key=lambda pair: len(pair[1].levels))
        for level, key in zip(column.levels, column.level_keys.tolist(), strict=True)
    ]
    return [Segment("all traffic"), *major[:_MOST_SEGMENTS]]

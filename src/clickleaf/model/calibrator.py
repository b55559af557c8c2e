"""What is added to a head's logit so that its probabilities hold: by its size, and by the row's segments."""

from functools import cached_property

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.table import RateTable
from clickleaf.learners.curve import check_curve
from clickleaf.runtime.arrays import F64, I64, U64, require, within


class Segments(msgspec.Struct, dict=True):
    """An offset for each of some frequent values."""

    columns: I64
    """The rows of `Batch.keys` in which they occur."""
    keys: U64
    offsets: F64

    @cached_property
    def _table(self) -> RateTable:
        return RateTable.of(self.keys, self.offsets)

    def __call__(self, batch: Batch) -> F64:
        return np.asarray(self._table.look_up(batch.keys, self.columns).sum(axis=0, dtype=np.float64))

    def check(self, schema: Schema) -> None:
        require(self.columns.ndim == 1 and within(self.columns, len(schema.key_columns)), "segments")
        require(self.keys.shape == self.offsets.shape == (self.keys.size,) and self.keys.all(), "segments")


class Calibrator(msgspec.Struct):
    curve: F64 = msgspec.field(default_factory=lambda: np.empty(0))
    """It also holds the overall level."""
    segments: Segments | None = None

    def check(self, schema: Schema) -> None:
        check_curve(self.curve)
        if self.segments:
            self.segments.check(schema)


class Level(msgspec.Struct):
    """Changes of rate that a stream has followed. They stay apart from the weights, so that they can end at once."""

    overall: float = 0.0
    segments: Segments | None = None

    def __call__(self, batch: Batch) -> F64 | float:
        return self.overall + self.segments(batch) if self.segments else self.overall

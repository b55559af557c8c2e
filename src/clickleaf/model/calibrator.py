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


class Calibrator(msgspec.Struct):
    curve: F64 = msgspec.field(default_factory=lambda: np.empty(0))
    """It also holds the overall level."""
    segments: Segments | None = None

    def check(self, schema: Schema) -> None:
        check_curve(self.curve)
        if segments := self.segments:
            require(segments.columns.ndim == 1 and within(segments.columns, len(schema.key_columns)), "segments")
            require(segments.keys.shape == segments.offsets.shape == (segments.keys.size,), "segments")
            require(segments.keys.all(), "segments")

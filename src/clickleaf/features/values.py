"""The expected value of a positive: the overall mean, times a factor for the row's segment in each of some columns.

A factor is a sum of values over the sum that was expected of them, so a segment's mean is right however heavy its
tail. Small segments are shrunk towards 1.
"""

from functools import reduce
from typing import NamedTuple, Self

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.outcomes.segments import Segments, in_stages, segment_codes
from clickleaf.features.rates import stack_crosses
from clickleaf.features.table import RateTable
from clickleaf.runtime.arrays import F64, U32, U64, Bools

_STRENGTHS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)  # in positives
_NO_STRENGTH = 1e-9
_SIGNIFICANT = 2.0  # standard errors
_TABLE_BYTES = 64 << 20
_ALL_ROWS = -1


class _Stage(NamedTuple):
    column: int
    strength: float


def has_value(batch: Batch) -> Bools:
    return np.zeros(len(batch), bool) if batch.values is None else (batch.clicks > 0) & (batch.values >= 0)


class Values(msgspec.Struct):
    """Each stage's sums are against the stages before it, so only a last one can go on learning."""

    table: RateTable
    stages: list[_Stage]
    later_table: RateTable
    later_stage: _Stage
    """By the column that tells most on its own."""

    @classmethod
    def fit(cls, positives: Batch, weights: F64) -> Self:
        """All the rows have a value."""
        assert positives.values is not None
        table, later_table = (RateTable.empty(1, _TABLE_BYTES, np.float64) for _ in range(2))
        codes, values, stages = segment_codes(positives), positives.values, [_Stage(_ALL_ROWS, _NO_STRENGTH)]
        _add(table, stages[0], codes, values * weights, weights)
        mean = _after(table, stages[0], codes, np.ones(len(values)))
        expected, gains = mean.copy(), [0.0]
        for segments in in_stages(codes, lambda segments: _best_strength(segments, values, weights, expected)[0]):
            stages.append(stage := _Stage(segments.column, _best_strength(segments, values, weights, expected)[1]))
            gains.append(_best_strength(segments, values, weights, mean)[0])
            _add(table, stage, codes, values * weights, expected * weights)
            expected[:] = _after(table, stage, codes, expected)
        later_stage = stages[int(np.argmax(gains))]
        _add(later_table, later_stage, codes, expected * weights, expected * weights)
        return cls(table, stages, later_table, later_stage)

    def _as_fitted(self, codes: U32) -> F64:
        return reduce(
            lambda expected, stage: _after(self.table, stage, codes, expected), self.stages, np.ones(codes.shape[1])
        )

    def __call__(self, batch: Batch) -> F64:
        codes = segment_codes(batch)
        return _after(self.later_table, self.later_stage, codes, self._as_fitted(codes))

    def learn(self, batch: Batch) -> None:
        if positives := batch.take(has_value(batch)):
            assert positives.values is not None
            codes, weights = segment_codes(positives), positives.clicks
            _add(
                self.later_table, self.later_stage, codes, positives.values * weights, self._as_fitted(codes) * weights
            )

    def forget(self, kept_share: float) -> None:
        self.later_table.slots[:, self.later_table.first :] *= kept_share


def _add(table: RateTable, stage: _Stage, codes: U32, seen: F64, due: F64) -> None:
    table.add(_keys(stage, codes), np.zeros(len(seen), np.uint8), seen, due)


def _after(table: RateTable, stage: _Stage, codes: U32, expected: F64) -> F64:
    seen, due = table.first_pairs(_keys(stage, codes))
    return _shrunk(seen, due, expected, stage.strength)


def _shrunk(seen: F64, due: F64, expected: F64, strength: float) -> F64:
    return np.asarray(expected * (seen + strength * expected) / (due + strength * expected))


def _keys(stage: _Stage, codes: U32) -> U64:
    own = np.zeros(codes.shape[1]) if stage.column == _ALL_ROWS else codes[stage.column]
    pair = np.stack([np.full(len(own), stage.column + 2, np.uint64), own.astype(np.uint64)])
    return np.asarray(stack_crosses(pair, [(0, 1)])[0])


def _best_strength(segments: Segments, values: F64, weights: F64, expected: F64) -> tuple[float, float]:
    """After its gain beyond chance in gamma deviance, on rows that are left out in turn."""
    frequent = segments.of_row < len(segments.codes)
    seen, due = (
        np.maximum(np.bincount(segments.of_row, own)[segments.of_row] - own, 0) * frequent
        for own in (values * weights, expected * weights)
    )

    def gain(strength: float) -> float:
        after = _shrunk(seen, due, expected, strength)
        gains = weights * (values / expected - values / after + np.log(expected / after))
        return float(gains.sum() - _SIGNIFICANT * np.sqrt(gains @ gains))

    return max((gain(strength), strength) for strength in _STRENGTHS)

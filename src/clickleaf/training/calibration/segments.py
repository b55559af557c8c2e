"""Correcting the frequent values of every category, where rows that the correction has not seen bear it out."""

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.features.table import RateTable
from clickleaf.metrics import observed
from clickleaf.model.calibrator import Segments
from clickleaf.runtime.arrays import F32, F64, I64, U16, U64, Bools
from clickleaf.runtime.jit import kernel

_LEAST_SHARE, _COUNTED_ROWS, _MOST_SEGMENTS = 0.005, 10_000, 60_000
_PRIORS = 0.01, 0.03, 0.1, 0.3  # deviations of an offset
_SWEEPS, _TRIAL_SWEEPS = 4, 2


def fit_segments(logits: F64, rows: Batch, columns: int, first_half: Bools) -> Segments | None:
    """For the first so many key columns. Offsets from one half of the rows must lower the loss of the other half.

    A model that has learned the rows leaves the halves' errors opposed, which tells against a needless correction.
    """
    keys, places = _frequent_values(rows, columns)
    if not len(keys) or first_half.all() or not first_half.any():
        return None
    p = observed(logits, rows.kept_negatives, rows.coverage)
    residuals, weights = (a.astype(np.float32) for a in (rows.clicks - p * rows.trials, p * (1 - p) * rows.trials))
    codes = RateTable.of(keys, np.arange(1, len(keys) + 1)).look_up(rows.keys, places).astype(np.uint16)
    first, second = ((codes.compress(half, 1), residuals[half], weights[half]) for half in (first_half, ~first_half))
    best, chosen = 0.0, 0.0
    for prior in _PRIORS:
        if (gain := _gain(_offsets(*first, len(keys), prior, _TRIAL_SWEEPS), *second)) <= best:
            break
        best, chosen = gain, prior
    return Segments(places, keys, _offsets(codes, residuals, weights, len(keys), chosen)[1:]) if chosen else None


def _frequent_values(rows: Batch, columns: int) -> tuple[U64, I64]:
    """With the columns that have any."""
    some = np.random.default_rng(0).permutation(len(rows))[:_COUNTED_ROWS]
    counted = (np.unique(keys[some], return_counts=True) for keys in rows.keys[:columns])
    frequent = [keys[counts >= max(_LEAST_SHARE * len(some), 20)] for keys, counts in counted]
    keys = np.concatenate([np.empty(0, np.uint64), *frequent])[:_MOST_SEGMENTS]
    return keys, np.flatnonzero(list(map(len, frequent)))


def _offsets(codes: U16, residuals: F32, weights: F32, count: int, prior: float, sweeps: int = _SWEEPS) -> F64:
    """One Newton step of a ridge regression. Code 0 is any other value, whose offset stays 0."""
    offsets = np.zeros(count + 1)
    _backfit(codes, residuals.copy(), weights, prior**-2, sweeps, offsets)
    return offsets


@kernel(allocates=True)
def _backfit(codes: U16, residuals: F32, weights: F32, ridge: float, sweeps: int, offsets: F64) -> None:
    curvatures, steps = np.zeros(len(offsets)), np.zeros(len(offsets))
    for column in codes:
        for row in range(len(column)):
            curvatures[column[row]] += weights[row]
    total = weights.sum() + 1e-9
    for _ in range(sweeps):
        residuals -= np.float32(residuals.sum() / total) * weights
        for column in codes:
            first, last = len(offsets), 0
            for row in range(len(column)):
                steps[column[row]] += residuals[row]
                first, last = min(first, column[row] or first), max(last, column[row])
            steps[0] = 0
            for code in range(first, last + 1):
                steps[code] = (steps[code] - ridge * offsets[code]) / (curvatures[code] + ridge)
                offsets[code] += steps[code]
            for row in range(len(column)):
                residuals[row] -= steps[column[row]] * weights[row]
            steps[first : last + 1] = 0


def _gain(offsets: F64, codes: U16, residuals: F32, weights: F32) -> float:
    """The loss saved, to second order, and apart from the overall level."""
    terms = np.zeros(len(weights))
    for column in codes:
        terms += offsets.take(column)
    terms -= terms @ weights / (weights.sum() + 1e-9)
    return float(terms @ (residuals - terms * weights / 2))

"""Correcting the frequent values of every category, where rows that the correction has not seen bear it out."""

from collections.abc import Sequence

import numpy as np

from clickleaf.features.table import RateTable
from clickleaf.model.calibrator import Segments
from clickleaf.runtime.arrays import F32, F64, I64, U16, U64, Bools
from clickleaf.runtime.jit import kernel
from clickleaf.training.calibration.level import Scored

_LEAST_SHARE, _COUNTED_ROWS, _MOST_SEGMENTS = 0.005, 10_000, 60_000
_PRIORS = 0.01, 0.03, 0.1, 0.3  # deviations of an offset
_SWEEPS, _TRIAL_SWEEPS = 4, 2


def fit_segments(learned: Scored, keys: Sequence[U64], first_half: Bools) -> tuple[Segments | None, F64 | float]:
    """With each row's term. `keys` are the rows', in runs. Offsets from one half must lower the other half's loss.

    A model that has learned the rows leaves the halves' errors opposed, which tells against a needless correction.
    """
    values, places = _frequent_values(keys)
    if not len(values) or first_half.all() or not first_half.any():
        return None, 0.0
    p, rows = learned.observed(learned.shift()), learned.rows
    residuals, weights = (a.astype(np.float32) for a in (rows.clicks - p * rows.trials, p * (1 - p) * rows.trials))
    table = RateTable.of(values, np.arange(1, len(values) + 1))
    codes = np.concatenate([table.look_up(run, places).astype(np.uint16) for run in keys], axis=1)
    first, second = ((codes.compress(half, 1), residuals[half], weights[half]) for half in (first_half, ~first_half))
    best, chosen = 0.0, 0.0
    for prior in _PRIORS:
        if (gain := _gain(_offsets(*first, len(values), prior, _TRIAL_SWEEPS), *second)) <= best:
            break
        best, chosen = gain, prior
    if not chosen:
        return None, 0.0
    offsets = _offsets(codes, residuals, weights, len(values), chosen)
    return Segments(places, values, offsets[1:]), sum(map(offsets.take, codes))


def _frequent_values(runs: Sequence[U64]) -> tuple[U64, I64]:
    """With the columns that have any."""
    share, random = _COUNTED_ROWS / sum(run.shape[1] for run in runs), np.random.default_rng(0)
    some = np.concatenate([run[:, random.random(run.shape[1]) < share] for run in runs], axis=1)
    counted = (np.unique(keys, return_counts=True) for keys in some)
    frequent = [keys[counts >= max(_LEAST_SHARE * some.shape[1], 20)] for keys, counts in counted]
    keys = np.concatenate([np.empty(0, np.uint64), *frequent])[:_MOST_SEGMENTS]
    return keys, np.flatnonzero(list(map(len, frequent)))


def _offsets(codes: U16, residuals: F32, weights: F32, count: int, prior: float, sweeps: int = _SWEEPS) -> F64:
    """One Newton step of a ridge regression. Code 0 is any other value, whose offset stays 0."""
    offsets, residuals = np.zeros(count + 1), residuals.copy()
    for _ in range(sweeps):
        residuals -= np.float32(residuals.sum() / (weights.sum() + 1e-9)) * weights
        for column in codes:
            _refit(column, residuals, weights, prior**-2, offsets, np.zeros((count + 1, 2)))
    return offsets


@kernel()
def _refit(codes: U16, residuals: F32, weights: F32, ridge: float, offsets: F64, sums: F64) -> None:
    """One column's offsets, given the others'."""
    for row in range(len(codes)):
        sums[codes[row], 0] += residuals[row]
        sums[codes[row], 1] += weights[row]
    sums[0, 0] = 0
    for code in range(1, len(offsets)):
        if sums[code, 1]:
            sums[code, 0] = (sums[code, 0] - ridge * offsets[code]) / (sums[code, 1] + ridge)
            offsets[code] += sums[code, 0]
    for row in range(len(codes)):
        residuals[row] -= sums[codes[row], 0] * weights[row]


def _gain(offsets: F64, codes: U16, residuals: F32, weights: F32) -> float:
    """The loss saved, to second order, and apart from the overall level."""
    terms = np.zeros(len(weights))
    for column in codes:
        terms += offsets.take(column)
    terms -= terms @ weights / (weights.sum() + 1e-9)
    return float(terms @ (residuals - terms * weights / 2))

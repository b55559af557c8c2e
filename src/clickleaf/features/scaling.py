"""Numbers in a form that a network can take: centred, tamed, and with missing values flagged."""

import msgspec
import numpy as np

from clickleaf.runtime.arrays import F32, F64, I32, Array, require, within
from clickleaf.runtime.jit import kernel

_SAMPLE_ROWS = 10_000
_TILE = 64


class Scaler(msgspec.Struct):
    """Each column is centred, tamed (linear for usual values, logarithmic in the tails), and standardised.

    It is then held within its training range, past which a network's output is arbitrary.
    """

    moments: F32
    """Rows of centre, 1 / spread, mean, 1 / deviation, and the lowest and highest result."""
    sometimes_missing: I32

    def __post_init__(self) -> None:
        require(self.moments.ndim == 2 and len(self.moments) == 6, "scaler")
        require(self.sometimes_missing.ndim == 1 and within(self.sometimes_missing, self.inputs), "scaler")

    @classmethod
    def fit(cls, columns: Array) -> Scaler:
        sample = columns[:, :: columns.shape[1] // _SAMPLE_ROWS + 1].astype(np.float64).clip(-1e30, 1e30)
        moments = np.zeros((6, len(sample)), np.float32)
        for index, values in enumerate(sample):
            known = values[~np.isnan(values)]
            if len(known) and known.min() < known.max():
                centre = np.median(known)
                distances = np.abs(known - centre)
                spread = max(np.median(distances[distances > 0]), 1e-30)
                _tame_all(known, centre, 1 / spread)
                mean, deviation = known.mean(), max(known.std(), 0.3)
                extremes = np.clip((np.array([known.min(), known.max()]) - mean) / deviation, -6, 6)
                moments[:, index] = centre, 1 / spread, mean, 1 / deviation, *extremes
        return cls(moments, np.flatnonzero(np.isnan(sample).any(axis=1)).astype(np.int32))

    @property
    def inputs(self) -> int:
        return int(self.moments.shape[1])

    @property
    def width(self) -> int:
        return self.inputs + len(self.sometimes_missing)

    def __call__(self, columns: Array) -> F32:
        """From (columns, rows) to (rows, width)."""
        out = np.empty((columns.shape[1], self.width), np.float32)
        _scale(np.ascontiguousarray(columns), self.moments, self.sometimes_missing, out)
        return out


@kernel()
def _tamed(value: float, centre: float, per_spread: float) -> np.float32:
    """About log2(1 + |x|) with the sign of x, read off the float's own bits: a logarithm would not vectorise."""
    x = np.float32((value - centre) * per_spread)
    size = np.float32(np.float32(1) + abs(x)).view(np.int32) - np.int32(127 << 23)
    return np.float32(np.copysign(np.float32(np.int32(size)) * np.float32(2.0**-23), x))


@kernel()
def _tame_all(values: F64, centre: float, per_spread: float) -> None:
    for at in range(len(values)):
        values[at] = _tamed(values[at], centre, per_spread)


@kernel(allocates=True)
def _scale(columns: Array, moments: F32, sometimes_missing: I32, out: F32) -> None:
    scaled = np.empty(_TILE, np.float32)
    for start in range(0, len(out), _TILE):
        rows = min(_TILE, len(out) - start)
        for column in range(len(columns)):
            _standardise(columns, column, start, rows, moments, scaled)
            for row in range(rows):
                out[np.uint64(start + row), np.uint64(column)] = scaled[row]
        for flag in range(len(sometimes_missing)):
            for row in range(start, start + rows):
                out[row, len(columns) + flag] = np.isnan(columns[sometimes_missing[flag], row])


@kernel()
def _standardise(columns: Array, column: int, start: int, rows: int, moments: F32, scaled: F32) -> None:
    values, (centre, per_spread, mean, per_deviation, lowest, highest) = columns[column, start:], moments[:, column]
    for row in range(rows):
        z = min(max((_tamed(values[row], centre, per_spread) - mean) * per_deviation, lowest), highest)
        scaled[row] = z if values[row] == values[row] else np.float32(0)

"""Numbers in a form that a network can take: centred, tamed, and with missing values flagged."""

import msgspec
import numpy as np

from clickleaf.arrays import F32, I32, Array, require, within

_SAMPLE_ROWS = 10_000


class Scaler(msgspec.Struct):
    """`arcsinh((x - centre) / spread)`, then standardised: linear for usual values, logarithmic in the tails."""

    moments: F32
    """Rows of centre, 1 / spread, mean and 1 / deviation."""
    sometimes_missing: I32

    def __post_init__(self) -> None:
        require(self.moments.ndim == 2 and len(self.moments) == 4, "scaler")
        require(self.sometimes_missing.ndim == 1 and within(self.sometimes_missing, self.inputs), "scaler")

    @classmethod
    def fit(cls, columns: Array) -> "Scaler":
        sample = columns[:, :: columns.shape[1] // _SAMPLE_ROWS + 1].astype(np.float64).clip(-1e30, 1e30)
        moments = np.zeros((4, len(sample)), np.float32)
        for index, values in enumerate(sample):
            known = values[~np.isnan(values)]
            if len(known) and known.min() < known.max():
                centre = np.median(known)
                distances = np.abs(known - centre)
                spread = max(np.median(distances[distances > 0]), 1e-30)
                tamed = np.arcsinh((known - centre) / spread)
                moments[:, index] = centre, 1 / spread, tamed.mean(), 1 / max(tamed.std(), 0.3)
        return cls(moments, np.flatnonzero(np.isnan(sample).any(axis=1)).astype(np.int32))

    @property
    def inputs(self) -> int:
        return int(self.moments.shape[1])

    @property
    def width(self) -> int:
        return self.inputs + len(self.sometimes_missing)

    def __call__(self, columns: Array) -> F32:
        """From (columns, rows) to (rows, width)."""
        centre, per_spread, mean, per_deviation = self.moments
        out = np.empty((columns.shape[1], self.width), np.float32)
        values = out[:, : self.inputs]
        with np.errstate(over="ignore", invalid="ignore"):
            np.subtract(columns.T, centre, out=values, casting="unsafe")
            values *= per_spread
            np.arcsinh(values, out=values)
            values -= mean
            values *= per_deviation
        missing = np.isnan(values)
        np.clip(values, -6, 6, out=values)
        values[missing] = 0
        out[:, self.inputs :] = missing[:, self.sometimes_missing]
        return out

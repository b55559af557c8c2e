"""vtreat's finished design: no missing values, indicators for levels, a score for each variable, noise pruned."""

import math

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.folds import Folds
from clickleaf.features.treatments import Treatments
from clickleaf.features.variables import Variable
from clickleaf.runtime.arrays import F32, F64, I32, U64, Array, require, within

_SCORED_ROWS = 50_000


def significance(matrix: F32, batch: Batch) -> F64:
    """For each variable, the p-value of the score test of a logistic regression on it alone."""
    clicks, trials = batch.clicks, batch.trials
    rate = clicks.sum() / trials.sum()
    residuals = clicks - rate * trials
    p_values = np.ones(len(matrix))
    for index, values in enumerate(matrix):
        centred = np.nan_to_num(values.astype(np.float64))
        centred -= centred @ trials / trials.sum()
        variance = rate * (1 - rate) * (centred * centred @ trials)
        if variance > 1e-12:
            p_values[index] = math.erfc(abs(centred @ residuals) / math.sqrt(2 * variance))
    return p_values


class Design(msgspec.Struct):
    """Its variables are those of a matrix with gaps filled, then missing-value, level and rare-level indicators."""

    fills: F32
    sometimes_missing: I32
    level_columns: I32
    level_keys: U64
    p_values: F64

    def check(self, schema: Schema, width: int) -> None:
        require(self.fills.shape == (width,) and within(self.sometimes_missing, width), "design")
        require(within(self.level_columns, len(schema.key_columns)), "design")

    @classmethod
    def fit(cls, schema: Schema, sample: Batch, treatments: Treatments, folds: Folds) -> Design:
        batch = sample.take(np.arange(0, len(sample), len(sample) // _SCORED_ROWS + 1))
        matrix = treatments.matrix(batch, folds.of(batch))
        missing = np.isnan(matrix)
        fills = np.where(missing, 0, matrix).sum(axis=1, dtype=np.float64) / np.maximum((~missing).sum(axis=1), 1)
        columns = schema.key_columns
        places = [place for place, column in enumerate(columns) for _ in column.levels]
        keys = [column.level_keys for column in columns]
        design = cls(
            fills.astype(np.float32),
            np.flatnonzero(missing.any(axis=1)).astype(np.int32),
            np.array(places, np.int32),
            np.concatenate([np.empty(0, np.uint64), *keys]),
            np.empty(0),
        )
        design.p_values = significance(design(batch, matrix), batch)
        return design

    def variables(self, schema: Schema, of_matrix: list[Variable]) -> list[Variable]:
        levelled = [column for column in schema.key_columns if column.levels]
        return [
            *of_matrix,
            *(
                Variable(f"{of_matrix[n].name}_missing", of_matrix[n].sources, "missing")
                for n in self.sometimes_missing
            ),
            *(
                Variable(f"{c.name}_is_{level or 'missing'}", (c.name,), "level")
                for c in levelled
                for level in c.levels
            ),
            *(Variable(f"{column.name}_rare", (column.name,), "rare") for column in levelled),
        ]

    def kept(self, prune: bool) -> Array:
        """By vtreat's rule, which lets through one noise variable on average."""
        return (
            np.flatnonzero(self.p_values < min(1 / max(len(self.p_values), 1), 0.05))
            if prune
            else np.arange(len(self.p_values))
        )

    def __call__(self, batch: Batch, matrix: F32) -> F32:
        """Shape (variables, rows)."""
        missing = np.isnan(matrix)
        levels = batch.keys[self.level_columns] == self.level_keys[:, None]
        starts = np.flatnonzero(np.diff(self.level_columns, prepend=-1))
        rare = [~group.any(axis=0) for group in np.split(levels, starts[1:])] if len(starts) else []
        parts = np.where(missing, self.fills[:, None], matrix), missing[self.sometimes_missing], levels
        return np.concatenate([*parts, np.reshape(rare, (len(starts), len(batch)))], dtype=np.float32)

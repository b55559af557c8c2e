"""vtreat's finished design: no missing values, indicators for levels, a score for each variable, noise pruned."""

import math

import msgspec
import numpy as np

from clickleaf.arrays import F32, F64, I32, U64, Array, require, within
from clickleaf.data.batch import Batch
from clickleaf.data.labels import label_keys
from clickleaf.data.schema import Schema
from clickleaf.features.variables import Variable

_SCORED_ROWS = 50_000


def significance(frame: F32, batch: Batch) -> F64:
    """For each variable, the p-value of the score test of a logistic regression on it alone."""
    clicks, trials = batch.clicks, batch.trials
    rate = clicks.sum() / trials.sum()
    residuals = clicks - rate * trials
    p_values = np.ones(len(frame))
    for index, values in enumerate(frame):
        centred = np.nan_to_num(values.astype(np.float64))
        centred -= centred @ trials / trials.sum()
        variance = rate * (1 - rate) * (centred * centred @ trials)
        if variance > 1e-12:
            p_values[index] = math.erfc(abs(centred @ residuals) / math.sqrt(2 * variance))
    return p_values


class Design(msgspec.Struct):
    """Its variables are those of a frame with gaps filled, then missing-value, level and rare-level indicators."""

    fills: F32
    sometimes_missing: I32
    level_columns: I32
    level_keys: U64
    p_values: F64

    def check(self, schema: Schema, width: int) -> None:
        require(self.fills.shape == (width,) and within(self.sometimes_missing, width), "design")
        require(within(self.level_columns, len(schema.key_columns)), "design")

    @classmethod
    def fit(cls, schema: Schema, batch: Batch, cross_frame: F32) -> "Design":
        rows = np.arange(0, len(batch), len(batch) // _SCORED_ROWS + 1)
        batch, frame = batch.take(rows), cross_frame.take(rows, axis=1)
        missing = np.isnan(frame)
        fills = np.where(missing, 0, frame).sum(axis=1, dtype=np.float64) / np.maximum((~missing).sum(axis=1), 1)
        columns = schema.key_columns
        places = [place for place, column in enumerate(columns) for _ in column.levels]
        keys = [label_keys(list(column.levels), schema.seeds[column.name]) for column in columns]
        design = cls(
            fills.astype(np.float32),
            np.flatnonzero(missing.any(axis=1)).astype(np.int32),
            np.array(places, np.int32),
            np.concatenate([np.empty(0, np.uint64), *keys]),
            np.empty(0),
        )
        design.p_values = significance(design(batch, frame), batch)
        return design

    def variables(self, schema: Schema, of_frame: list[Variable]) -> list[Variable]:
        levelled = [column for column in schema.key_columns if column.levels]
        return [
            *of_frame,
            *(Variable(f"{of_frame[n].name}_missing", of_frame[n].sources, "missing") for n in self.sometimes_missing),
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

    def __call__(self, batch: Batch, frame: F32) -> F32:
        """Shape (variables, rows)."""
        missing = np.isnan(frame)
        levels = batch.keys[self.level_columns] == self.level_keys[:, None]
        starts = np.flatnonzero(np.diff(self.level_columns, prepend=-1))
        rare = [~group.any(axis=0) for group in np.split(levels, starts[1:])] if len(starts) else []
        parts = np.where(missing, self.fills[:, None], frame), missing[self.sometimes_missing], levels
        return np.concatenate([*parts, np.reshape(rare, (len(starts), len(batch)))], dtype=np.float32)

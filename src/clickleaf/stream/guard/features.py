"""Noticing an abrupt shift in a column's values."""

from functools import cached_property

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Column, Schema
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, U64
from clickleaf.stream.guard.segments import MOST_COLUMNS

_BLOCK_ROWS, _MEASURED_ROWS = 400, 2000
_MEAN_RATE, _SWING_RATE, _FIRST_SWING, _LEAST_SWING = 0.2, 0.01, 0.03, 0.01
_SHIFTED = 36.0  # a squared standard score


class FeatureShares(msgspec.Struct, dict=True):
    """The shares of rows with some traits. Each block of rows is compared with those just before it, since shares
    swing with the time of day."""

    schema: Schema
    medians: F64
    block: F64 | None = None
    rows: int = 0
    means: F64 | None = None
    swings: F64 | None = None
    """The mean square, beyond chance, of each share's changes."""

    @classmethod
    def of(cls, model: ClickModel) -> FeatureShares:
        numbers = model.probe.numbers if model.probe else np.empty((len(model.schema.number_columns), 0))
        known = (values[~np.isnan(values)] for values in numbers)
        return cls(model.schema, np.array([np.median(values) if len(values) else 0.0 for values in known]))

    @cached_property
    def _categories(self) -> list[tuple[int, Column, U64]]:
        """Each with the keys of a missing value and of its frequent ones."""
        columns = enumerate(self.schema.key_columns[:MOST_COLUMNS])
        return [
            (n, c, msgspec.structs.replace(c, levels=("", *c.levels)).level_keys) for n, c in columns if not c.clock
        ]

    @cached_property
    def _numbers(self) -> list[int]:
        """A vector is watched by its first part."""
        own = [(n, column) for n, column in enumerate(self.schema.number_columns) if not column.part]
        return [n for n, column in own[:MOST_COLUMNS] if not column.clock]

    @cached_property
    def _traits(self) -> list[tuple[str, str]]:
        levels = [
            (column.name, trait)
            for _, column, _ in self._categories
            for trait in ("has an unusual value", *(f"is {level or 'missing'}" for level in ("", *column.levels)))
        ]
        names = [self.schema.number_columns[n].name for n in self._numbers]
        return levels + [(name, f"is {trait}") for trait in ("missing", "above its usual median") for name in names]

    def _count(self, rows: Batch, step: int) -> F64:
        counts = []
        for place, _, keys in self._categories:
            equal = rows.keys[place, ::step] == keys[:, None]
            counts += [np.count_nonzero(~equal.any(axis=0)), *equal.sum(axis=1)]
        numbers = rows.numbers[self._numbers, ::step]
        above = numbers > self.medians[self._numbers, None]
        return np.array([*counts, *np.isnan(numbers).sum(axis=1), *above.sum(axis=1)], np.float64)

    def shifts(self, rows: Batch) -> dict[str, str]:
        """The columns that have shifted, each with how."""
        step = len(rows) // _MEASURED_ROWS + 1
        self.block = self._count(rows, step) + (0 if self.block is None else self.block)
        self.rows += -(-len(rows) // step)
        if self.rows < _BLOCK_ROWS:
            return {}
        shares, size, self.block, self.rows = self.block / self.rows, self.rows, None, 0
        if self.means is None or self.swings is None:
            self.means, self.swings = shares, np.full(len(shares), _FIRST_SWING**2)
        before, middle = self.means, (shares + self.means) / 2
        chance, squares = 2 * middle * (1 - middle) / size, (shares - before) ** 2
        scores = squares / (chance + self.swings)
        excess = np.minimum(squares, _SHIFTED * (chance + self.swings)) - chance
        self.swings = np.maximum(self.swings + _SWING_RATE * (excess - self.swings), _LEAST_SWING**2)
        self.means = np.where(scores > _SHIFTED, shares, before + _MEAN_RATE * (shares - before))
        shifted = sorted(np.flatnonzero(scores > _SHIFTED).tolist(), key=lambda n: scores[n])
        return {
            self._traits[n][
                0
            ]: f"{' '.join(self._traits[n])} in {shares[n]:.0%} of rows, against {before[n]:.0%} before."
            for n in shifted
        }

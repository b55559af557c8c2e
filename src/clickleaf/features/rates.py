"""Impact and prevalence codes for categories, crosses and sets: out of fold in training, frozen after it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import combine
from clickleaf.data.schema import Schema
from clickleaf.features.table import RateTable
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, F64, I64, U8, U16, U64, Array, require
from clickleaf.runtime.jit import kernel

Cross = tuple[int, ...]
"""Rows of `Batch.keys`. A single column is a cross of one."""

_STRENGTH = 2.0
# Where codes are pooled, a value this common in every fold has one for all. Trees have thresholds enough to tell its
# folds' codes apart, and would give a new row the click rate of whichever fold's lies nearest.
_COMMON_SHARE, _COMMON_TRIALS = 0.015, 20
BAG_SUMMARIES = ("impact", "lowest", "highest", "size")


@kernel()
def _cross(keys: U64, crosses: I64, out: U64) -> None:
    for index in range(len(out)):
        crossed, first = out[index], keys[crosses[index, 0]]
        for row in range(len(crossed)):
            crossed[row] = first[row]
        for column in crosses[index, 1:]:
            other = keys[column]
            for row in range(len(crossed) if column >= 0 else 0):
                crossed[row] = combine(crossed[row], other[row])


@lru_cache(maxsize=64)
def _padded(crosses: tuple[Cross, ...]) -> I64:
    return np.array([(*cross, -1, -1)[:3] for cross in crosses])


def cross_keys(keys: U64, cross: Cross) -> U64:
    crossed: U64 = keys[cross[0]] if len(cross) == 1 else stack_crosses(keys, [cross])[0]
    return crossed


def check_crosses(crosses: Sequence[Cross], schema: Schema) -> None:
    require(all(cross and 0 <= min(cross) <= max(cross) < len(schema.key_columns) for cross in crosses), "crosses")


def stack_crosses(keys: U64, crosses: Sequence[Cross]) -> U64:
    """Shape (crosses, rows)."""
    out = np.empty((len(crosses), keys.shape[1]), np.uint64)
    if crosses:
        _cross(keys, _padded(tuple(crosses)), out)
    return out


class Rates(msgspec.Struct):
    table: RateTable
    totals: F64
    """Clicks and trials of all rows, for each fold."""

    def __post_init__(self) -> None:
        require(self.totals.shape == (self.table.pairs, 2), "click totals")

    @classmethod
    def empty(cls, folds: int, budget: int, trials: float) -> Rates:
        precise = trials > 2**24  # past this, adding 1 to a float32 changes nothing
        return cls(RateTable.empty(folds, budget, np.float64 if precise else np.float32), np.zeros((folds, 2)))

    def count_rows(self, batch: Batch, folds: U8) -> None:
        """The totals, and the members of sets."""
        clicks, trials = batch.level_counts()
        self.totals += np.stack([np.bincount(folds, w, len(self.totals)) for w in (clicks, trials)], axis=1)
        if len(batch.bags.keys):
            owners = batch.bags.owners()
            self.table.add(batch.bags.keys, folds[owners], clicks[owners], trials[owners])

    def count(self, batch: Batch, folds: U8, crosses: Sequence[Cross]) -> None:
        """No two crosses share a key, so threads count the known keys side by side. New ones are added in turn."""
        counts = folds, *batch.level_counts()

        def count_known(cross: Cross) -> list[Array]:
            keys = cross_keys(batch.keys, cross)
            new = self.table.add_known(keys, *counts)
            return [values[new] for values in (keys, *counts)]

        for new in list(parallel.in_order(count_known, crosses, None)):
            self.table.add(*new)

    def blank(self) -> Rates:
        table = self.table
        return Rates(RateTable.empty(table.pairs, table.budget, table.slots.dtype.type), np.zeros_like(self.totals))

    def merge(self, others: Iterable[Rates]) -> None:
        for other in others:
            self.table.merge(other.table)
            self.totals += other.totals

    def without(self, folds: Array) -> Rates:
        """As if the rows of these folds had not been counted."""
        totals = self.totals.copy()
        totals[folds] = 0
        return Rates(self.table.without(folds), totals)

    def frozen(self) -> Rates:
        return Rates(self.table.totals(), self.totals.sum(axis=0, keepdims=True))

    def codes(self, keys: U64, folds: U8 | None, impact: F32, prevalence: F32, pooled: bool = False) -> None:
        """The smoothed logit minus the overall one, and log(1 + trials). Both are 0 for an unseen key."""
        left_out = np.full(len(keys), len(self.totals), np.uint8) if folds is None else folds
        trials = self.totals[:, 1]
        common = np.maximum(_COMMON_SHARE * trials, _COMMON_TRIALS) * (trials > 0) if pooled else trials + np.inf
        self.table.read(keys, left_out, _priors(self.totals), _STRENGTH, common, impact, prevalence)
        np.log(impact, out=impact)
        prevalence += 1
        np.log(prevalence, out=prevalence)

    def summarise_bags(self, batch: Batch, folds: U8 | None, out: F32) -> None:
        """Fill `out`, of shape (bag columns, BAG_SUMMARIES, rows)."""
        bags = batch.bags
        impact, prevalence = np.empty((2, len(bags.keys)), np.float32)
        self.codes(bags.keys, None if folds is None else folds[bags.owners()], impact, prevalence)
        out[:] = 0
        _summarise(bags.offsets, bags.columns, impact, out)
        out[:, 0] /= np.sqrt(np.maximum(out[:, 3], 1))


@kernel(allocates=True)
def _priors(totals: F64) -> F64:
    """The click rate without each fold, and then with all."""
    priors = np.empty(len(totals) + 1)
    for left_out in range(len(priors)):
        clicks, trials = 0.5, 1.0
        for fold in range(len(totals)):
            clicks += totals[fold, 0] * (fold != left_out)
            trials += totals[fold, 1] * (fold != left_out)
        priors[left_out] = min(max(clicks / trials, 1e-9), 1 - 1e-9)
    return priors


@kernel()
def _summarise(offsets: I64, columns: U16, impact: F32, out: F32) -> None:
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            column = columns[entry]
            out[column, 0, row] += impact[entry]
            out[column, 1, row] = min(out[column, 1, row], impact[entry])
            out[column, 2, row] = max(out[column, 2, row], impact[entry])
            out[column, 3, row] += 1

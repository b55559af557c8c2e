"""A feature matrix as one byte for each value, which is all that a growing tree needs."""

from collections.abc import Sequence

import numpy as np

from clickleaf.features.binning import count_edges_below
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, I32, U8
from clickleaf.runtime.jit import kernel

BINS = 128
MISSING = BINS - 1
_MOST_EDGES, _MOST_COARSE_EDGES = BINS - 2, 30
_SAMPLED_VALUES, _FEWEST_ROWS, _MOST_ROWS = 1_500_000, 5000, 30_000
_TILE = 512


def find_edges(matrix: F32, coarse: Sequence[bool], threads: int) -> list[F32]:
    """Features that are `coarse` get fewer, which makes growing and scoring quicker."""
    features, rows = matrix.shape
    count = min(rows, int(np.clip(_SAMPLED_VALUES // max(features, 1), _FEWEST_ROWS, _MOST_ROWS)))
    sampled = np.sort(np.random.default_rng(0).choice(rows, count, replace=False))

    def of_feature(feature: int) -> F32:
        return _edges(matrix[feature, sampled], _MOST_COARSE_EDGES if coarse and coarse[feature] else _MOST_EDGES)

    return list(parallel.in_order(of_feature, range(features), threads))


def _edges(values: F32, most: int) -> F32:
    """A frequent value has a bin of its own, and the rest share the other bins evenly."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    gaps = np.arange(len(distinct) - 1)
    if len(gaps) > most:
        frequent = counts > 2 * counts.sum() / most
        beside, others = frequent[:-1] | frequent[1:], counts * ~frequent
        shares = (np.cumsum(others) - others / 2) * (most - beside.sum() + 1) // (others.sum() + 1)
        gaps = gaps[beside | (np.diff(shares) > 0)]
    lower, upper = distinct[gaps], distinct[gaps + 1]
    middle = lower / 2 + upper / 2
    return np.where(middle < upper, middle, lower).astype(np.float32)


def binned(matrix: F32, edges: Sequence[F32], threads: int) -> U8:
    bins = np.empty(matrix.shape, np.uint8)

    def fill(feature: int) -> None:
        _fill(
            np.ascontiguousarray(matrix[feature], np.float32), edges[feature], bins[feature], np.empty(_TILE, np.int32)
        )

    list(parallel.in_order(fill, range(len(edges)), threads))
    return bins


@kernel()
def _fill(values: F32, edges: F32, bins: U8, counts: I32) -> None:
    for start in range(0, len(values), _TILE):
        tile, out = values[start : start + _TILE], bins[start:]
        count_edges_below(tile, edges, counts)
        for row in range(len(tile)):
            out[row] = counts[row] if tile[row] == tile[row] else MISSING

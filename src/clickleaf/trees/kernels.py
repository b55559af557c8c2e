"""Sending rows to leaves, a block at a time. `layout` explains the arrays."""

from typing import Any

import numpy as np

from clickleaf.features.binning import count_edges_below
from clickleaf.runtime.arrays import F64, I32, I64, U8, Array, signed, unsigned
from clickleaf.runtime.jit import kernel
from clickleaf.trees.importers import LIGHTGBM_ZERO
from clickleaf.trees.layout import ADD, LANE, LEFT, LIMIT, MASK, RIGHT, Layout
from clickleaf.trees.sweep import BLOCK, sweep

_SWEPT_SPLITS = 255  # a leaf's number must fit in a byte
_GROUP = 4  # trees whose values are added in one pass over the rows


@kernel()
def _fill_numeric_lanes(x: Array, first: int, rows: int, layout: Layout, lanes: U8, values: Array, bins: I32) -> None:
    for lane in range(len(layout.numeric)):
        feature, zero_is_missing, start, stop = layout.numeric[lane]
        column, out = x[feature, first : first + rows], lanes[lane]
        varies = False
        for row in range(rows):
            values[row] = column[row]
            varies |= column[row] != column[0]
        placed = rows if varies else 1  # what all candidates share is placed once
        count_edges_below(values[:placed], layout.thresholds[start:stop], bins)
        present_above = LIGHTGBM_ZERO if zero_is_missing else -1.0
        for row in range(placed):
            out[row] = bins[row] if abs(values[row]) > present_above else 255
        shared = out[0]
        for row in range(unsigned(placed), unsigned(rows)):
            out[row] = shared


@kernel()
def _fill_categorical_lanes(x: Array, first: int, rows: int, layout: Layout, lanes: U8, starts: I64) -> None:
    for index in range(len(layout.categorical)):
        feature, first_lane, width, categories, start = layout.categorical[index]
        for row in range(rows):
            value = (
                np.float32(x[feature, first + row]) if layout.float32_categories else np.trunc(x[feature, first + row])
            )
            known = 0 <= value < categories
            starts[row] = width * (int(value) if known else categories + np.isnan(value))
        for lane in range(width):
            bits, out = layout.set_bits[start + lane :], lanes[first_lane + lane]
            for row in range(rows):
                out[row] = bits[np.uint64(starts[row])]


@kernel()
def _goes_right(layout: Layout, lanes: U8, split: int, row: int) -> bool:
    byte = lanes[np.uint32(layout.links[split, LANE]), row]
    return bool((byte + layout.tests[split, ADD]) & layout.tests[split, MASK] > layout.tests[split, LIMIT])


@kernel()
def _walk(layout: Layout, lanes: U8, first_tree: int, trees: int, rows: int, walkers: I32, out: I32) -> None:
    """Follow each row's own path, for few rows or huge trees. Taking turns hides each step's latency."""
    active = 0
    for tree in range(trees):
        root = layout.first_split[first_tree + tree]
        for row in range(rows):
            out[tree * rows + row] = 0
            walkers[active, 0], walkers[active, 1], walkers[active, 2] = root, row, tree * rows + row
            active += root < layout.first_split[first_tree + tree + 1]
    while active:
        still = np.uint64(0)
        for walker in range(active):
            split, row, slot = (unsigned(walkers[walker, 0]), unsigned(walkers[walker, 1]), walkers[walker, 2])
            child = layout.links[split, np.uint32(LEFT + _goes_right(layout, lanes, split, row))]
            out[np.uint32(slot)] = ~child
            walkers[still, 0], walkers[still, 1], walkers[still, 2] = child, row, slot
            still += np.uint64(child >= 0)
        active = signed(still)


@kernel()
def _follow_one(layout: Layout, lanes: U8, first: int, scores: F64, leaves: I32) -> int:
    """A lone row has no others to take turns with. Returns the number of trees."""
    score, count = scores[0], len(layout.first_split) - 1
    for tree in range(count):
        root = layout.first_split[tree]
        child = root if root < layout.first_split[tree + 1] else ~0
        while child >= 0:
            split = unsigned(child)
            child = layout.links[split, RIGHT] if _goes_right(layout, lanes, split, 0) else layout.links[split, LEFT]
        score += layout.value[unsigned(root + tree + ~child)]
        if tree < len(leaves):
            leaves[tree, first] = layout.leaf_id[root + tree + ~child]
    scores[0] = score
    return count


@kernel()
def _record(layout: Layout, tree: int, reached: Array, first: int, scores: F64, leaves: I32) -> None:
    first_leaf = layout.first_split[tree] + tree
    value = layout.value[first_leaf:]
    for row in range(len(scores)):
        scores[row] += value[np.uint32(reached[row])]
    _name_leaves(layout, tree, reached, first, leaves)


@kernel()
def _name_leaves(layout: Layout, tree: int, reached: Array, first: int, leaves: I32) -> None:
    if tree < len(leaves):
        leaf_id, out = layout.leaf_id[layout.first_split[tree] + tree :], leaves[tree, first:]
        for row in range(len(reached)):
            out[row] = leaf_id[np.uint32(reached[row])]


@kernel()
def _sweep_group(layout: Layout, lanes: U8, tree: int, reached: U8, first: int, scores: F64, leaves: I32) -> None:
    starts = layout.first_split[tree:]
    for at in range(_GROUP):
        sweep(lanes, layout.tests, layout.links, starts[at], starts[at + 1], reached[at])
        _name_leaves(layout, tree + at, reached[at, : len(scores)], first, leaves)
    value = layout.value[tree:]
    a, b, c, d = value[starts[0] :], value[starts[1] + 1 :], value[starts[2] + 2 :], value[starts[3] + 3 :]
    for row in range(len(scores)):  # in the trees' order, so that the sum is the trainer's to the last bit
        scores[row] = scores[row] + a[reached[0, row]] + b[reached[1, row]] + c[reached[2, row]] + d[reached[3, row]]


@kernel()
def _route(
    x: Array, start: int, stop: int, layout: Layout, scores: F64, leaves: I32, scratch: tuple[Array, ...]
) -> None:
    lanes, values, bins, starts, swept, walkers, walked = scratch
    # Stating the strides lets the compiler make constants of them.
    assert (layout.tests.shape[1], layout.links.shape[1], lanes.shape[1], walkers.shape[1]) == (8, 3, BLOCK, 3)
    first_split = layout.first_split
    count = len(first_split) - 1
    for first in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - first)
        _fill_numeric_lanes(x, first, rows, layout, lanes, values, bins)
        _fill_categorical_lanes(x, first, rows, layout, lanes, starts)
        block_scores = scores[first : first + rows]
        largest_swept = min(_SWEPT_SPLITS, 12 * rows)  # a sweep costs the same for one row as for a block
        tree = 0
        if rows == 1:
            tree = _follow_one(layout, lanes, first, block_scores, leaves)
        while tree < count:
            sweepable = tree + _GROUP <= count
            for at in range(tree, min(tree + _GROUP, count)):
                sweepable &= first_split[at + 1] - first_split[at] <= largest_swept
            if sweepable:
                _sweep_group(layout, lanes, tree, swept, first, block_scores, leaves)
                tree += _GROUP
            else:
                trees = min(BLOCK // rows, count - tree)
                _walk(layout, lanes, tree, trees, rows, walkers, walked)
                for at in range(trees):
                    _record(layout, tree + at, walked[at * rows : at * rows + rows], first, block_scores, leaves)
                tree += trees


@kernel(allocates=True)
def route(x: Array, start: int, stop: int, layout: Layout, scores: F64, leaves: I32) -> None:
    """Add the trees' values to `scores`, and write the leaves of the first `len(leaves)` trees.

    `x` has shape (features, rows) and `leaves` (trees, rows). Only rows `start` to `stop` are touched.
    """
    scratch = (
        np.empty((layout.lanes, BLOCK), np.uint8),
        np.empty(BLOCK, layout.thresholds.dtype),
        np.empty(BLOCK, np.int32),
        np.empty(BLOCK, np.int64),
        np.empty((_GROUP, BLOCK), np.uint8),
        np.empty((BLOCK + 1, 3), np.int32),
        np.empty(BLOCK, np.int32),
    )
    _route(x, start, stop, layout, scores, leaves, scratch)


@kernel(allocates=True)
def predict_one(row: Array, bias: float, steepness: float, *arrays: Any) -> F64:
    """For a single row, where Python's share of the time would otherwise be most of it."""
    scores = np.full(1, bias)
    route(row.T, 0, 1, Layout(*arrays), scores, np.empty((0, 1), np.int32))
    if steepness:
        scores[0] = 1 / (1 + np.exp(-steepness * scores[0]))
    return scores

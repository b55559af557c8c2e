"""Trees rearranged for the kernels, so that every split is one test on one byte.

A numeric feature becomes lanes of bytes: the number of thresholds under the value, 254 thresholds to a lane,
and 255 if missing. A categorical feature becomes lanes of bits, one bit for each set that it is tested
against. A row then goes right if `(byte + add) & mask > limit`. Adding 1 wraps a missing value round to 0,
which sends it left.
"""

from typing import NamedTuple

import numpy as np

from clickleaf.data.batch import offsets_of
from clickleaf.runtime.arrays import F64, I32, I64, U8, Array, allocate
from clickleaf.runtime.jit import kernel
from clickleaf.trees.tree import CATEGORICAL, MEMBERS_GO_RIGHT, MISSING_GOES_RIGHT, ZERO_IS_MISSING, Trees

LANE_THRESHOLDS = 254
ADD, MASK, LIMIT, FIRST_LEAF, RIGHT_LEAF = range(5)
LANE, LEFT, RIGHT = range(3)


class Layout(NamedTuple):
    numeric: I64
    """A row for each numeric lane: its feature, whether zero is missing, and its span of `thresholds`."""
    thresholds: Array
    categorical: I64
    """A row for each categorical feature: it, its first lane, lanes, categories, and start in `set_bits`."""
    set_bits: U8
    """For each category, then for any other value, then for NaN: that feature's lanes."""
    float32_categories: bool
    lanes: int
    first_split: I64
    tests: U8
    """A row for each split, in preorder: ADD, MASK, LIMIT, and the FIRST_LEAF under it and its RIGHT_LEAF."""
    links: I32
    """The split's LANE and its LEFT and RIGHT children, with ~leaf for a leaf."""
    value: F64
    """Leaves are numbered from left to right here."""
    leaf_id: I32


def lay_out(trees: Trees) -> Layout:
    splits = len(trees.feature)
    tests, links = np.zeros((splits, 8), np.uint8), np.zeros((splits, 3), np.int32)
    numeric, thresholds = _numeric_lanes(trees, tests, links)
    categorical, set_bits = _categorical_lanes(trees, len(numeric), tests, links)
    first_split = offsets_of(trees.split_counts)
    split_order, leaf_order = np.empty(splits, np.int64), np.empty(len(trees.value), np.int64)
    _number_in_preorder(first_split, trees.left.copy(), trees.right.copy(), split_order, leaf_order, tests, links)
    return Layout(
        numeric,
        thresholds,
        categorical,
        set_bits,
        trees.float32_categories,
        len(numeric) + int(categorical[:, 2].sum()),
        first_split,
        tests[split_order],
        links[split_order],
        trees.value[leaf_order],
        trees.leaf_id[leaf_order],
    )


def for_float32(layout: Layout) -> Layout:
    """A float32 is above a threshold just if it is above the largest float32 that is not."""
    with np.errstate(over="ignore"):
        nearest = layout.thresholds.astype(np.float32)
        below = np.nextafter(nearest, np.float32(-np.inf))
    return layout._replace(thresholds=np.where(nearest > layout.thresholds, below, nearest))


def _groups(codes: Array, members: Array) -> list[Array]:
    order = np.argsort(codes, kind="stable")
    return np.split(members[order], np.flatnonzero(np.diff(codes[order])) + 1) if len(members) else []


def _numeric_lanes(trees: Trees, tests: U8, links: I32) -> tuple[I64, F64]:
    numeric = np.flatnonzero(trees.flags & CATEGORICAL == 0)
    zero_is_missing = trees.flags & ZERO_IS_MISSING > 0
    lanes: list[tuple[int, int, int, int]] = []
    thresholds, start = [np.empty(0)], 0
    for splits in _groups((2 * trees.feature + zero_is_missing)[numeric], numeric):
        edges, rank = np.unique(trees.threshold[splits], return_inverse=True)
        wraps = trees.flags[splits] & MISSING_GOES_RIGHT == 0
        tests[splits, ADD], tests[splits, MASK], tests[splits, LIMIT] = (wraps, 255, rank % LANE_THRESHOLDS + wraps)
        links[splits, LANE] = len(lanes) + rank // LANE_THRESHOLDS
        stop = start + len(edges)
        source = int(trees.feature[splits[0]]), int(zero_is_missing[splits[0]])
        lanes += [(*source, at, min(at + LANE_THRESHOLDS, stop)) for at in range(start, stop, LANE_THRESHOLDS)]
        thresholds.append(edges)
        start = stop
    return np.array(lanes, np.int64).reshape(-1, 4), np.concatenate(thresholds)


def _categorical_lanes(trees: Trees, lane: int, tests: U8, links: I32) -> tuple[I64, U8]:
    categorical = np.flatnonzero(trees.flags & CATEGORICAL)
    features, tables, start = [], [np.empty(0, np.uint8)], 0
    for splits in _groups(trees.feature[categorical], categorical):
        distinct: dict[tuple[int, bytes], int] = {}
        for split in splits:
            number = int(trees.threshold[split])
            members = trees.set_members[trees.set_offsets[number] : trees.set_offsets[number + 1]]
            bit = distinct.setdefault((int(trees.flags[split]), members.tobytes()), len(distinct))
            tests[split, MASK], links[split, LANE] = 1 << bit % 8, lane + bit // 8
        sets = [(flags, np.frombuffer(members, np.int32)) for flags, members in distinct]
        categories = 1 + max(int(members.max(initial=0)) for _, members in sets)
        shape = (categories + 2, -(-len(sets) // 8))
        table = allocate(shape, np.uint8, "This forest", "Number its categories from 0 without gaps.")
        inverted = np.packbits([not flags & MEMBERS_GO_RIGHT for flags, _ in sets], bitorder="little")
        for bit, (_, members) in enumerate(sets):
            table[members, bit // 8] |= np.uint8(1 << bit % 8)
        table ^= inverted
        table[-1] = np.packbits([flags & MISSING_GOES_RIGHT for flags, _ in sets], bitorder="little")
        features.append((int(trees.feature[splits[0]]), lane, shape[1], categories, start))
        tables.append(table.ravel())
        lane, start = lane + shape[1], start + table.size
    return np.array(features, np.int64).reshape(-1, 5), np.concatenate(tables)


@kernel(allocates=True)
def _number_in_preorder(
    first_split: I64, left: I32, right: I32, split_order: I64, leaf_order: I64, tests: U8, links: I32
) -> None:
    """Children come after their parents, so one pass up counts leaves and one pass down places nodes."""
    leaves_under = np.zeros(len(left), np.int64)
    place, first_leaf = np.zeros(len(left), np.int64), np.zeros(len(left), np.int64)
    for tree in range(len(first_split) - 1):
        start, stop = first_split[tree], first_split[tree + 1]
        leaf_order[start + tree] = start + tree
        for split in range(stop - 1, start - 1, -1):
            for child in (left[split], right[split]):
                leaves_under[split] += 1 if child < 0 else leaves_under[start + child]
        for split in range(start, stop):
            split_order[start + place[split]] = split
            on_left = 1 if left[split] < 0 else leaves_under[start + left[split]]
            tests[split, FIRST_LEAF], tests[split, RIGHT_LEAF] = (first_leaf[split], first_leaf[split] + on_left)
            for side in (LEFT, RIGHT):
                child = left[split] if side == LEFT else right[split]
                leaf = first_leaf[split] + (0 if side == LEFT else on_left)
                if child < 0:
                    leaf_order[start + tree + leaf] = start + tree + ~child
                    links[split, side] = ~leaf
                else:
                    place[start + child] = place[split] + (1 if side == LEFT else on_left)
                    first_leaf[start + child] = leaf
                    links[split, side] = start + place[start + child]

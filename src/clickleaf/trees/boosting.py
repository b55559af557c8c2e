"""The kernels of gradient boosting: histograms of binned rows, and trees that split their best leaf first.

A row's slope and curvature are rounded to integers and packed in one word. One addition then counts both, and sums are
exact, so any number of threads or machines grows the same trees from the same rows.

A tree takes a round for its root and one for each split. First each shard of the rows splits its part of the best leaf,
and counts the smaller child. Then each part of the features finds the best split of both children. Split k, from 1,
makes the nodes 2k - 1 and 2k. Where tasks write to one place, they write the same value.
"""

from typing import NamedTuple

import numpy as np

from clickleaf.data.hashing import combine
from clickleaf.runtime.arrays import F32, F64, I32, I64, U8, U32, signed, unsigned
from clickleaf.runtime.jit import kernel
from clickleaf.runtime.tasks import finish_task, next_task
from clickleaf.trees.bins import BINS, MISSING

COLUMNS_AT_ONCE = 4
NODE_FIELDS = 8
SUMS, ROWS, SLOT, SPLIT, FEATURE, BIN, MISSING_RIGHT, LEFT_SUMS = range(NODE_FIELDS)
"""A node's packed sums, its rows, where its histogram is, and the number of its split, or 0; and that split."""
_GOLDEN = np.uint32(0x9E3779B9)
_LEAST_ODDS, _MOST_ODDS = 1e-15, 1e15


class Rows(NamedTuple):
    bins: U8
    """Shape (features, rows)."""
    odds: F64
    """Of a click, on the true scale, by the trees so far."""
    shares: F32
    """Of a row's trials that were clicks."""
    weights: F32
    coverage: F32
    kept_negatives: float
    order: U32
    """Within a shard, each node's rows stand together."""
    spare: U32
    steps: I64
    """Shape (2, rows): packed slopes and curvatures, and those of one node's rows in their order."""
    spans: I64
    """Shape (shards, nodes, 2): where in `order` each node's rows start and stop."""


class Rules(NamedTuple):
    edge_counts: I64
    rate: float
    scale: float
    """What a weight of 1 is in packed sums."""
    l2: float
    """In those units."""
    least_rows: float
    random_thresholds: bool


class Histograms(NamedTuple):
    of_shards: I64
    """Shape (shards, columns + 1, BINS). The last column starts with the count of rows."""
    of_leaves: I64
    best: I64
    """Shape (parts, nodes, NODE_FIELDS): the best split that each part of the features offers."""
    gains: F64


class Grown(NamedTuple):
    """With a row for each tree."""

    features: I32
    """Those that it may use, padded to whole `COLUMNS_AT_ONCE`."""
    seeds: U32
    nodes: I64
    values: F64
    gains: F64
    losses: F64
    """Summed over the held-out rows."""


@kernel()
def _unpacked(sums: int) -> tuple[float, float]:
    return float(sums >> 32), float(sums & 0xFFFFFFFF)


@kernel()
def _observed(rows: Rows, row: int) -> tuple[float, float]:
    """The rate to expect in the log, and the slope of its logit against the true one."""
    odds, coverage = rows.odds[row], rows.coverage[row]
    uncaught = 1 + (1 - coverage) * odds
    return coverage * odds / (coverage * odds + rows.kept_negatives * uncaught), 1 / uncaught


@kernel()
def _derive(rows: Rows, start: int, stop: int, scale: float, seed: np.uint32) -> None:
    """Rounding up or down by chance keeps sums right where a row is worth less than one unit."""
    steps = rows.steps[0]
    for row in range(unsigned(start), unsigned(stop)):
        p, slope = _observed(rows, row)
        weight, chance = rows.weights[row] * slope * scale, np.uint32(np.uint32(row) * _GOLDEN + seed) * 2.0**-32
        first, second = (p - rows.shares[row]) * weight + chance, p * (1 - p) * slope * weight + chance
        steps[row] = (signed(np.int32(np.floor(first))) << 32) + np.int32(second)


@kernel()
def _loss(rows: Rows) -> float:
    total = 0.0
    for row in range(len(rows.odds)):
        p, share = _observed(rows, row)[0], rows.shares[row]
        if share > 0:
            total -= rows.weights[row] * share * np.log(p)
        if share < 1:
            total -= rows.weights[row] * (1 - share) * np.log(1 - p + _LEAST_ODDS)
    return total


@kernel()
def _count(rows: Rows, start: int, stop: int, features: I32, histogram: I64) -> None:
    order, steps = rows.order[start:stop], rows.steps[1, start:stop]
    for at in range(len(order)):
        steps[at] = rows.steps[0, order[at]]
    for column in range(len(histogram)):
        for at in range(BINS):
            histogram[column, at] = 0
    for column in range(0, len(features), COLUMNS_AT_ONCE):
        a, b = rows.bins[features[column]], rows.bins[features[column + 1]]
        c, d = rows.bins[features[column + 2]], rows.bins[features[column + 3]]
        of_a, of_b, of_c, of_d = histogram[column], histogram[column + 1], histogram[column + 2], histogram[column + 3]
        for at in range(len(order)):
            row, step = order[at], steps[at]
            in_a, in_b, in_c, in_d = a[row], b[row], c[row], d[row]
            of_a[in_a] += step
            of_b[in_b] += step
            of_c[in_c] += step
            of_d[in_d] += step
    histogram[len(features), 0] = len(order)


@kernel()
def _partition(rows: Rows, start: int, stop: int, split: I64) -> int:
    """Returns where the right child's rows start. Adding 1 wraps a missing value round to 0, which sends it left."""
    column, order, spare = rows.bins[split[FEATURE]], rows.order[start:stop], rows.spare[start:stop]
    wraps = 1 - split[MISSING_RIGHT]
    limit, left, right = split[BIN] + wraps, np.uint64(0), np.uint64(0)
    for at in range(len(order)):
        row = order[at]
        goes_right = np.uint64((column[row] + wraps) & MISSING > limit)
        order[left] = spare[right] = row
        left, right = left + np.uint64(1) - goes_right, right + goes_right
    for at in range(right):
        order[left + at] = spare[at]
    return start + signed(left)


@kernel()
def _choose(histograms: Histograms, nodes: I64, gains: F64, number: int) -> int:
    """Record split `number`, of the leaf that gains most. Returns that leaf, or -1 if none gains."""
    most, leaf, part = 0.0, -1, 0
    for node in range(2 * number - 1 if nodes[max(2 * number - 2, 0), ROWS] else 0):
        for offering in range(len(histograms.gains) if not 0 < nodes[node, SPLIT] < number else 0):
            if histograms.gains[offering, node] > most:
                most, leaf, part = histograms.gains[offering, node], node, offering
    if leaf >= 0:
        for field in range(FEATURE, NODE_FIELDS):
            nodes[leaf, field] = histograms.best[part, leaf, field]
        nodes[leaf, SPLIT], gains[leaf] = number, most
        left = nodes[leaf, LEFT_SUMS]
        nodes[2 * number - 1, SUMS], nodes[2 * number, SUMS] = left, nodes[leaf, SUMS] - left
    return leaf


@kernel()
def _smaller(nodes: I64, number: int) -> int:
    return 2 * number - (_unpacked(nodes[2 * number - 1, SUMS])[1] <= _unpacked(nodes[2 * number, SUMS])[1])


@kernel()
def _add_tree(rows: Rows, spans: I64, rules: Rules, nodes: I64, values: F64) -> None:
    splits = 0
    for node in range(len(nodes)):
        splits = max(splits, nodes[node, SPLIT])
    for node in range(1, 2 * splits + 1):
        if not nodes[node, SPLIT]:
            slope, curvature = _unpacked(nodes[node, SUMS])
            values[node] = -rules.rate * slope / (curvature + rules.l2)
            factor = np.exp(values[node])
            for at in range(unsigned(spans[node, 0]), unsigned(spans[node, 1])):
                rows.odds[rows.order[at]] = min(max(rows.odds[rows.order[at]] * factor, _LEAST_ODDS), _MOST_ODDS)


@kernel()
def _advance(rows: Rows, shard: int, rules: Rules, histograms: Histograms, grown: Grown, tree: int, number: int) -> int:
    """A shard's part in a round. Returns the node that is to be counted, or -1."""
    spans, nodes = rows.spans[shard], grown.nodes[tree]
    if number == 0:
        for row in range(unsigned(spans[0, 0]), unsigned(spans[0, 1])):
            rows.order[row] = row
        return 0
    leaf = _choose(histograms, nodes, grown.gains[tree], number)
    if leaf >= 0:
        start, stop = spans[leaf, 0], spans[leaf, 1]
        spans[2 * number - 1, 0], spans[2 * number, 1] = start, stop
        spans[2 * number - 1, 1] = spans[2 * number, 0] = _partition(rows, start, stop, nodes[leaf])
    if 2 * number + 1 == len(nodes):
        _add_tree(rows, spans, rules, nodes, grown.values[tree])
        return -1
    return _smaller(nodes, number) if leaf >= 0 else -1


@kernel()
def _offer(histogram: I64, rules: Rules, rows: int, feature: int, seed: np.uint64, best: I64, most: float) -> float:
    """Put the feature's best split in `best`, if it gains more than `most`. Returns the higher gain.

    Rows are not counted by bin, so a side's share of them is taken to be its share of the curvature.
    """
    sums = below = 0
    for at in range(BINS):
        sums += histogram[at]
    (slope, curvature), missing, l2 = _unpacked(sums), histogram[MISSING], rules.l2
    least, unsplit = max(curvature * (rules.least_rows - 0.5) / rows, 1.0), slope * slope / (curvature + l2)
    first, stop = 0, rules.edge_counts[feature] + (missing != 0)
    if rules.random_thresholds and stop:
        first = signed((combine(seed, np.uint64(feature)) >> np.uint64(32)) * np.uint64(stop) >> np.uint64(32))
        stop = first + 1
        for at in range(unsigned(first)):
            below += histogram[at]
    for at in range(unsigned(first), unsigned(stop)):
        below += histogram[at]
        for missing_left in range(1 + (missing != 0)):
            left = below + missing * missing_left
            own_slope, own = _unpacked(left)
            other_slope, other = slope - own_slope, curvature - own
            gained = own_slope * own_slope * (other + l2) + other_slope * other_slope * (own + l2)
            if gained > (most + unsplit) * (own + l2) * (other + l2) * 0.999999 and min(own, other) >= least:
                gain = gained / ((own + l2) * (other + l2)) - unsplit
                if gain > most:
                    most, best[FEATURE], best[BIN], best[LEFT_SUMS] = gain, feature, at, left
                    best[MISSING_RIGHT] = 1 - missing_left if missing else other > own
    best[SUMS] = sums
    return most


@kernel()
def _find_splits(rules: Rules, histograms: Histograms, grown: Grown, tree: int, number: int, part: int) -> None:
    nodes, features, parent = grown.nodes[tree], grown.features[tree], -1
    for node in range(2 * number - 1):
        parent = node if nodes[node, SPLIT] == number else parent
    if number and (parent < 0 or 2 * number + 1 == len(nodes)):
        return
    counted, rows = _smaller(nodes, number) if number else 0, 0
    for shard in range(len(histograms.of_shards)):
        rows += histograms.of_shards[shard, len(features), 0]
    nodes[counted, ROWS], nodes[counted, SLOT], other = rows, number, 4 * number - 1 - counted
    if number:
        nodes[other, ROWS], nodes[other, SLOT] = nodes[parent, ROWS] - rows, nodes[parent, SLOT]
    parts = len(histograms.gains)
    columns = range(len(features) * part // parts, len(features) * (part + 1) // parts)
    for column in columns:
        own, rest = histograms.of_leaves[number, column], histograms.of_leaves[nodes[max(parent, 0), SLOT], column]
        for at in range(BINS):
            own[at] = 0
        for shard in range(len(histograms.of_shards)):
            for at in range(BINS):
                own[at] += histograms.of_shards[shard, column, at]
        for at in range(BINS if number else 0):
            rest[at] -= own[at]
    for node in range(max(2 * number - 1, 0), 2 * number + 1):
        most, seed, best = 0.0, combine(np.uint64(grown.seeds[tree]), np.uint64(node)), histograms.best[part, node]
        for column in columns:
            histogram = histograms.of_leaves[nodes[node, SLOT], column]
            most = _offer(histogram, rules, nodes[node, ROWS], features[column], seed, best, most)
        histograms.gains[part, node] = most
        if not number and len(columns):
            nodes[0, SUMS] = best[SUMS]


@kernel()
def boost(
    learned: Rows,
    held_out: Rows,
    rules: Rules,
    histograms: Histograms,
    grown: Grown,
    first_round: int,
    first_stage: int,
    counters: I64,
    thread: int,
) -> None:
    """One thread's tasks. The held-out rows are one more shard, which is split and never counted."""
    leaves, shards = (grown.nodes.shape[1] + 1) // 2, len(learned.spans)
    while True:
        turn, task = next_task(counters, thread)
        if turn < 0:
            return
        tree, number = divmod(first_round + turn, leaves)
        if task >= first_stage:
            _find_splits(rules, histograms, grown, tree, number, task - first_stage)
        else:
            rows, shard = (learned, task) if task < shards else (held_out, 0)
            node = _advance(rows, shard, rules, histograms, grown, tree, number)
            if task < shards and node >= 0:
                start, stop = rows.spans[shard, node, 0], rows.spans[shard, node, 1]
                if number == 0:
                    _derive(rows, start, stop, rules.scale, grown.seeds[tree])
                _count(rows, start, stop, grown.features[tree], histograms.of_shards[shard])
            elif task == shards and number == leaves - 1:
                grown.losses[tree] = _loss(rows)
        finish_task(counters)

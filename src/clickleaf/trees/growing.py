"""Growing a boosted forest: its rules, how many trees it gets, and its form for scoring. `boosting` has the kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from clickleaf.metrics import LOGIT_LIMIT, observed
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F32, F64, I64, Array, allocate
from clickleaf.runtime.tasks import share_tasks
from clickleaf.trees import boosting
from clickleaf.trees.bins import BINS, binned, find_edges
from clickleaf.trees.boosting import BIN, COLUMNS_AT_ONCE, FEATURE, MISSING_RIGHT, NODE_FIELDS, SPLIT
from clickleaf.trees.forest import Forest
from clickleaf.trees.tree import MISSING_GOES_RIGHT, Tree, Trees

MOST_TREES = 2000
_MOST_VALIDATED_TREES, _TREES_AT_ONCE = 500, 10
_MOST_LEAST_ROWS, _MOST_L2, _FEWEST_FEATURES = 60, 20, 5
_SHARD_ROWS = 8000  # with fewer, threads mostly wait for one another
_PACKED_TOTAL = 2**30  # of all the rows' weights, so that no sum leaves its half of a word
_ABOVE_ALL = 1e300

SumOverMachines = Callable[[Array], Array]


class TreeRows(NamedTuple):
    matrix: F32
    """Shape (features, rows)."""
    clicks: F64
    trials: F64
    base: F64
    """The true logit that the trees add to."""
    kept_negatives: float = 1.0
    coverage: F64 | float = 1.0

    def observed(self, scores: F64) -> F64:
        """The click rates that these rows should show, given the trees' scores."""
        return observed(self.base + scores, self.kept_negatives, self.coverage)

    def take(self, rows: Array | slice) -> TreeRows:
        coverage = np.full(len(self.base), self.coverage)[rows]
        taken = self.matrix[:, rows], self.clicks[rows], self.trials[rows], self.base[rows]
        return TreeRows(*taken, self.kept_negatives, coverage)

    @classmethod
    def concatenate(cls, parts: Sequence[TreeRows]) -> TreeRows:
        matrix, clicks, trials, base = (np.concatenate(arrays, -1) for arrays in list(zip(*parts, strict=True))[:4])
        coverage = np.concatenate([np.full(len(part.base), part.coverage) for part in parts])
        return cls(matrix, clicks, trials, base, parts[0].kept_negatives, coverage)


@dataclass(frozen=True)
class TreeParameters:
    leaves: int
    rate: float = 0.1
    feature_share: float = 1.0
    random_thresholds: bool = False


class Grower:
    """Bins the rows once, for any number of forests, which may grow at the same time."""

    def __init__(
        self,
        rows: TreeRows,
        seed: int,
        threads: int,
        coarse: Sequence[bool] = (),
        edges: list[F32] | None = None,
        summed: SumOverMachines | None = None,
    ) -> None:
        """Machines that each have some of the rows share their `edges`, and grow the same trees."""
        self.seed, self.threads, self.summed = seed, threads, summed
        self.edges = find_edges(rows.matrix, coarse, threads) if edges is None else edges
        self.learned = self.binned(rows)
        self.rows = len(rows.base)

    def binned(self, rows: TreeRows) -> TreeRows:
        return rows._replace(matrix=binned(rows.matrix, self.edges, self.threads))  # type: ignore[arg-type]

    def grow(self, parameters: TreeParameters, trees: int | None, held_out: TreeRows | None = None) -> Forest:
        """Without a count of `trees`, as many as do best on `held_out`."""
        watched = None if trees or held_out is None else self.binned(held_out)
        booster = _Booster(self, parameters, self.learned, watched)
        with progress.task("Growing trees", trees) as advance:
            count = len(_boost([booster], trees or MOST_TREES, _patience(parameters) if watched else None, advance))
        return Forest(Trees.of([tree for tree in booster.trees[:count] if len(tree.feature)], [], len(self.edges)))

    def cross_validate(self, parameters: TreeParameters, splits: list[tuple[TreeRows, TreeRows]]) -> tuple[int, float]:
        """The best count of trees and its loss, over `binned` pairs of learned and held-out rows."""
        boosters = [_Booster(self, parameters, *split) for split in splits]
        with progress.task("Choosing how many trees to grow") as advance:
            curve = _boost(boosters, _MOST_VALIDATED_TREES, _patience(parameters), advance)
        count = 1 + int(np.argmax(curve <= curve[-1] + 1 / self.rows))  # the last nat gained is mostly luck
        return count, float(curve[count - 1])


def _patience(parameters: TreeParameters) -> int:
    return round(3 / parameters.rate)


def _boost(boosters: list[_Booster], most: int, patience: int | None, advance: Callable[[int], None]) -> F64:
    """The mean held-out loss after each tree, up to the best one if there is a `patience`."""
    curve = np.empty(0)
    while len(curve) < most:
        count = min(_TREES_AT_ONCE, most - len(curve))
        curve = np.append(curve, np.mean([booster.add(count) for booster in boosters], axis=0))
        advance(count)
        best = int(np.argmax(curve <= curve.min() + 1e-6))
        if patience and (len(curve) - best > patience or len(curve) == most):
            return curve[: best + 1]
    return curve


class _Booster:
    """A forest that is growing on binned rows."""

    def __init__(self, grower: Grower, parameters: TreeParameters, rows: TreeRows, held_out: TreeRows | None) -> None:
        self.grower, self.random, self.trees = grower, np.random.default_rng(grower.seed), list[Tree]()
        totals = np.array([len(rows.trials), rows.trials.sum()])
        count, weight = grower.summed(totals) if grower.summed else totals
        weight, least_rows = max(weight, 1e-30), float(np.clip(count // 100, 2, _MOST_LEAST_ROWS))
        l2 = float(np.clip(count / 200, 3, _MOST_L2) * _PACKED_TOTAL / max(count, 1))
        edge_counts = np.array([len(edges) for edges in grower.edges], np.int64)
        rate, scale = float(parameters.rate), float(_PACKED_TOTAL / weight)
        self.rules = boosting.Rules(edge_counts, rate, scale, l2, least_rows, parameters.random_thresholds)
        self.leaves, features = int(np.clip(count // least_rows, 2, parameters.leaves)), len(edge_counts)
        self.offered = min(features, max(round(parameters.feature_share * features), _FEWEST_FEATURES))
        self.threads = min(parallel.thread_count(grower.threads), len(rows.trials) // _SHARD_ROWS + 1)
        self.learned = self._sharded(rows, self.threads)
        self.held_out = self._sharded(held_out or rows.take(slice(0, 0)), 1)
        columns, nodes = math.ceil(self.offered / COLUMNS_AT_ONCE) * COLUMNS_AT_ONCE, 2 * self.leaves - 1
        self.histograms = boosting.Histograms(
            allocate((self.threads, columns + 1, BINS), np.int64, "Growing trees", ""),
            allocate((self.leaves, columns, BINS), np.int64, "Growing trees", "Lower --leaves."),
            np.zeros((self.threads, nodes, NODE_FIELDS), np.int64),
            np.zeros((self.threads, nodes)),
        )

    def _sharded(self, rows: TreeRows, shards: int) -> boosting.Rows:
        count, spans = len(rows.trials), np.zeros((shards, 2 * self.leaves - 1, 2), np.int64)
        spans[:, 0] = np.add.outer(np.arange(shards), (0, 1)) * count // shards
        shares = np.clip(rows.clicks / np.maximum(rows.trials, 1e-300), 0, 1)
        return boosting.Rows(
            np.ascontiguousarray(rows.matrix),
            np.exp(rows.base.clip(-LOGIT_LIMIT, LOGIT_LIMIT)),
            shares.astype(np.float32),
            rows.trials.astype(np.float32),
            np.full(count, rows.coverage, np.float32),
            float(rows.kept_negatives),
            np.empty(count, np.uint32),
            np.empty(count, np.uint32),
            np.empty((2, count), np.int64),
            spans,
        )

    def add(self, count: int) -> F64:
        """So many more trees. Returns the held-out loss after each."""
        columns, shape = self.histograms.of_leaves.shape[1], (count, 2 * self.leaves - 1)
        drawn = (np.sort(self.random.permutation(len(self.grower.edges))[: self.offered]) for _ in range(count))
        grown = boosting.Grown(
            np.array([np.resize(features, columns) for features in drawn], np.int32),
            self.random.integers(2**32, size=count, dtype=np.uint32),
            np.zeros((*shape, NODE_FIELDS), np.int64),
            np.zeros(shape),
            np.zeros(shape),
            np.zeros(count),
        )
        self._run(grown)
        self.trees += map(self._tree, grown.nodes, grown.values, grown.gains, strict=False)
        return grown.losses / max(self.held_out.weights.sum(dtype=np.float64), 1e-30)

    def _run(self, grown: boosting.Grown) -> None:
        def run(first: int, rounds: int, counting: int, finding: int) -> None:
            state = self.learned, self.held_out, self.rules, self.histograms, grown
            share_tasks(partial(boosting.boost, *state, first, counting), self.threads, rounds, counting, finding)

        rounds, shards = len(grown.seeds) * self.leaves, self.threads + bool(len(self.held_out.odds))
        if not (summed := self.grower.summed):
            return run(0, rounds, shards, self.threads)
        counted = self.histograms.of_shards
        for turn in range(rounds):
            run(turn, 1, shards, 0)
            counted[0], counted[1:] = summed(counted.sum(axis=0)), 0
            run(turn, 1, 0, self.threads)

    def _tree(self, nodes: I64, values: F64, gains: F64) -> Tree:
        numbers = nodes[: 2 * nodes[:, SPLIT].max() + 1, SPLIT]
        leaves = np.flatnonzero(numbers == 0)
        splits = np.argsort(numbers)[len(leaves) :]
        children = numbers - 1
        children[leaves] = ~np.arange(len(leaves))
        features, edges = nodes[splits, FEATURE], self.grower.edges
        places = zip(features.tolist(), nodes[splits, BIN].tolist(), strict=True)
        thresholds = [edges[feature][at] if at < len(edges[feature]) else _ABOVE_ALL for feature, at in places]
        flags, links = nodes[splits, MISSING_RIGHT] * MISSING_GOES_RIGHT, (children[1::2], children[2::2])
        gained = gains[splits] / self.rules.scale
        return Tree(
            features, np.array(thresholds, float), flags, *links, gained, values[leaves], np.arange(len(leaves))
        )

"""PageRank of an edge list, as a result in itself and as a feature."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.config.tools import PageRanking
from clickleaf.config.training import Graph
from clickleaf.data.edges import read_edges
from clickleaf.data.parsing.categories import hash_array
from clickleaf.data.schema import Schema
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F32, F64, I32, U64, Array, require
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.jit import kernel


@dataclass(frozen=True)
class Ranks:
    nodes: pa.Array
    ranks: F64
    """They sum to 1."""
    converged: bool
    iterations: int

    def to_dict(self) -> dict[Any, float]:
        return dict(zip(self.nodes.to_pylist(), self.ranks.tolist(), strict=True))


def pagerank(
    edges: Any,
    damping: float = PageRanking.damping,
    restart: Iterable[Any] | Mapping[Any, float] | None = None,
    tolerance: float = 1e-10,
    max_iterations: int = PageRanking.max_iterations,
) -> Ranks:
    """Rank the nodes of a file, frame or array whose columns are source, target and optionally weight.

    `restart` names the nodes, optionally with weights, where the walk restarts: personalised PageRank.
    It stops when a pass moves the ranks by less than `tolerance` in all.
    """
    if not 0 <= damping < 1:
        raise InputError(f"The damping must be at least 0 and under 1, not {damping}.")
    nodes, sources, targets, weights = read_edges(edges)
    restarts = _restart_shares(nodes, restart)
    visits = np.empty(len(nodes))
    iterations, change = _solve(sources, targets, weights, restarts, damping, tolerance, max_iterations, visits)
    if change >= tolerance:
        progress.note(f"PageRank has not converged: pass {iterations} still moved the ranks by {change:.1e}.")
    return Ranks(nodes, visits / visits.sum(), change < tolerance, iterations)


def _restart_shares(nodes: pa.Array, restart: Iterable[Any] | Mapping[Any, float] | None) -> F64:
    if not restart:
        return np.full(len(nodes), 1 / len(nodes))
    wanted = (
        restart
        if isinstance(restart, Mapping)
        else dict.fromkeys([restart] if isinstance(restart, str) else restart, 1.0)
    )
    seed = np.uint64(0)
    keys, named = hash_array(nodes, seed), hash_array(pa.array(map(str, wanted)), seed)
    order = np.argsort(keys)
    places = order[np.searchsorted(keys, named, sorter=order).clip(max=len(keys) - 1)]
    if (keys[places] != named).any():
        raise InputError(f"The restart node {list(wanted)[np.argmax(keys[places] != named)]!r} is in no edge.")
    shares = np.bincount(places, np.array(list(wanted.values()), np.float64), len(nodes))
    if not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise InputError("Restart weights must be finite, at least 0, and not all 0.")
    return np.asarray(shares / shares.sum())


@kernel(allocates=True, reorder=True)
def _solve(
    sources: I32, targets: I32, weights: F64, restarts: F64, damping: float, tolerance: float, most: int, ranks: F64
) -> tuple[int, float]:
    """Gauss-Seidel over each node's in-edges: using a new rank at once halves the passes of power iteration.

    `weights` is empty if all are 1.
    """
    count, weighted = len(ranks), len(weights) > 0
    starts, outflow = np.zeros(count + 2, np.int64), np.zeros(count)
    for edge in range(len(sources)):
        starts[targets[edge] + 2] += 1
        outflow[sources[edge]] += weights[edge] if weighted else 1.0
    starts = np.cumsum(starts)
    inbound, inbound_weights = np.empty(len(sources), np.uint32), np.empty(len(weights))
    for edge in range(len(sources)):
        at = starts[targets[edge] + 1]
        starts[targets[edge] + 1] += 1
        inbound[at] = sources[edge]
        if weighted:
            inbound_weights[at] = weights[edge]
    follow = np.where(outflow > 0, damping / outflow, 0.0)
    ranks[:] = restarts
    passed_on, change = np.empty(count), np.inf
    for iteration in range(1, most + 1):
        total, restarting, change = ranks.sum(), 0.0, 0.0
        for node in range(count):
            ranks[node] /= total
            passed_on[node] = ranks[node] * follow[node]
            restarting += ranks[node] * (1 - damping if outflow[node] > 0 else 1.0)
        for node in range(count):
            rank = restarting * restarts[node]
            for at in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
                rank += passed_on[inbound[at]] * inbound_weights[at] if weighted else passed_on[inbound[at]]
            change += abs(rank - ranks[node])
            ranks[node], passed_on[node] = rank, rank * follow[node]
        if change < tolerance:
            return iteration, change
    return most, change


class NodeRanks(msgspec.Struct):
    """The ranks of a column's values, on a log scale where the average node is 0."""

    column: int
    keys: U64
    values: F32

    def __post_init__(self) -> None:
        require(self.keys.ndim == 1 and len(self.keys) and self.keys.shape == self.values.shape, "PageRank")

    @classmethod
    def of(cls, graph: Graph, schema: Schema) -> NodeRanks:
        names = [column.name for column in schema.key_columns]
        column = schema.key_index(graph.column, "PageRank")
        result = pagerank(graph.edges, graph.damping, graph.restart)
        keys = hash_array(result.nodes, schema.seeds[names[column]])
        order = np.argsort(keys)
        return cls(column, keys[order], np.log(result.ranks[order] * len(keys) + 1e-12).astype(np.float32))

    def look_up(self, keys: U64) -> Array:
        """NaN for a value that is no node."""
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.values[places], np.nan)

"""Placing numbers among sorted edges, which trees and learners both start with."""

import numpy as np

from clickleaf.arrays import F64, Array
from clickleaf.jit import kernel

_FEW_EDGES = 40  # up to here, comparing with each in vector instructions is faster


@kernel()
def count_edges_below(values: Array, edges: F64, out: Array) -> None:
    """`out[i]` becomes the number of edges under `values[i]`, and 0 for NaN.

    A binary search that takes each step for all rows before the next: no branch, and no wait for a load.
    """
    rows = len(values)
    for row in range(rows):
        out[row] = 0
    if len(edges) <= _FEW_EDGES:
        for edge in edges:
            for row in range(rows):
                out[row] += values[row] > edge
        return
    remaining = len(edges) + 1
    while remaining > 1:
        half = remaining // 2
        probes = edges[half - 1 :]
        for row in range(rows):
            out[row] += half * (values[row] > probes[np.uint64(out[row])])
        remaining -= half

"""Placing numbers among sorted edges, which trees and learners both start with."""

import numpy as np

from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.jit import kernel

_FEW_BYTES = 512  # of edges; up to here, comparing with each in vector instructions is faster

_LONG_NUMBER = 100_000


@kernel()
def count_edges_below(values: Array, edges: Array, out: Array) -> None:
    """`out[i]` becomes the number of edges under `values[i]`, and 0 for NaN.

    A binary search that takes each step for all rows before the next: no branch, and no wait for a load.
    """
    rows = len(values)
    for row in range(rows):
        out[row] = 0
    if len(edges) * edges.itemsize <= _FEW_BYTES:
        for edge in edges[len(edges) // 4 * 4 :]:
            for row in range(rows):
                out[row] += values[row] > edge
        for at in range(0, len(edges) - 3, 4):
            a, b, c, d = edges[at], edges[at + 1], edges[at + 2], edges[at + 3]
            for row in range(rows):
                out[row] += (values[row] > a) + (values[row] > b) + (values[row] > c) + (values[row] > d)
        return
    remaining = len(edges) + 1
    while remaining > 1:
        half = remaining // 2
        probes = edges[half - 1 :]
        for row in range(rows):
            out[row] += half * (values[row] > probes[np.uint64(out[row])])
        remaining -= half


def coarsened(values: F64) -> F64:
    """For storing. Long whole numbers may be ids, so those keep only the digits that their spread needs."""
    known = values[np.isfinite(values)]
    long = (np.abs(values) >= _LONG_NUMBER) & (values == np.floor(values))
    if not long.any():
        return values
    unit = 10.0 ** np.floor(np.log10(np.minimum(np.abs(np.where(long, values, 1)), np.ptp(known) + 1)) - 2).clip(0)
    return np.where(long, np.round(values / unit) * unit, values)

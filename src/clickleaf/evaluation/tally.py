"""Sums over any number of scored rows, in bounded memory, which merge across a log's pieces."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from clickleaf.metrics import LOGIT_LIMIT
from clickleaf.runtime.arrays import F64, U64, Array

MOST_CELLS = 1_000_000


@dataclass
class Tally:
    """A row is a cell of its own until there are too many. Then rows of one group with nearly one logit share one.

    The sums stay exact. Only the order of rows within a cell is lost, which hardly moves AUC.
    """

    parts: list[tuple[U64, F64, F64]] = field(default_factory=list)
    """Cells as their group, their logit and a column of sums."""
    width: float = 2.0**-12
    cells: int = 0

    def add(self, groups: U64, logits: F64, sums: F64) -> None:
        self.parts.append((groups, logits, sums))
        self.cells += len(logits)
        if self.cells > 2 * MOST_CELLS:
            self.pool()
            while self.cells > MOST_CELLS:
                self.width *= 4
                self.pool()

    def merge(self, other: Tally) -> None:
        for part in other.parts:
            self.add(*part)

    def whole(self) -> tuple[U64, F64, F64]:
        groups, logits, sums = (np.concatenate(arrays, axis=-1) for arrays in zip(*self.parts, strict=True))
        self.parts = [(groups, logits, sums)]
        return groups, logits, sums

    def pool(self) -> None:
        groups, logits, sums = self.whole()
        known, group = _numbered(groups)
        steps = int(2 * LOGIT_LIMIT / self.width) + 1
        step = ((logits.clip(-LOGIT_LIMIT, LOGIT_LIMIT) + LOGIT_LIMIT) / self.width).astype(np.int64)
        cells, cell = _numbered(group * steps + step)
        middles = (cells % steps + 0.5) * self.width - LOGIT_LIMIT
        self.parts = [(known[cells // steps], middles, np.stack([np.bincount(cell, row) for row in sums]))]
        self.cells = len(cells)

    def by_group(self) -> Iterator[tuple[int, F64, F64]]:
        groups, logits, sums = self.whole()
        order = np.argsort(groups, kind="stable")
        for cells in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            yield int(groups[cells[0]]), logits[cells], sums[:, cells]


def _numbered(values: Array) -> tuple[Array, Array]:
    """`np.unique` with its inverse, and without its sort where the values are small."""
    if values.max() > 4 * MOST_CELLS:
        return np.unique(values, return_inverse=True)
    present = np.bincount(values.view(np.int64)) > 0
    return np.flatnonzero(present).astype(values.dtype), np.cumsum(present)[values] - 1

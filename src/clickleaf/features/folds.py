"""Which rows are held out, and which fold each row falls into. Neither depends on a label."""

from dataclasses import dataclass

import numpy as np

from clickleaf.arrays import U8, Bools
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 1_000_000


@dataclass(frozen=True)
class Folds:
    rows: int
    timed: bool
    seed: int

    @property
    def count(self) -> int:
        return 10 if self.rows < 1_000_000 else 4

    def of(self, batch: Batch) -> U8:
        """Random even in a timed log: folds by period would let trees tell the period from its codes."""
        return (uniform(batch.serial, "folds", self.seed) * self.count).astype(np.uint8)

    def held_out(self, batch: Batch) -> Bools:
        """The latest rows where there is a time, and random ones otherwise."""
        place = (batch.serial + 0.5) / self.rows if self.timed else uniform(batch.serial, "held out", self.seed)
        return np.asarray(place > 1 - min(_HELD_OUT_SHARE, _MOST_HELD_OUT / self.rows))

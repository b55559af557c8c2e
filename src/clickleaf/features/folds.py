"""Which rows are held out, and which fold each row falls into. Neither depends on a label."""

from dataclasses import dataclass

import numpy as np

from clickleaf.arrays import I64, U8, Bools
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.parallel import spans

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
        return self.holds(batch.serial)

    def held_out_rows(self) -> int:
        return sum(int(self.holds(np.arange(span.start, span.stop)).sum()) for span in spans(self.rows, 1 << 20))

    @property
    def first_held_out(self) -> float:
        """No row with a lower serial is held out."""
        return self.rows * self._learned_share - 1 if self.timed else 0

    @property
    def _learned_share(self) -> float:
        return 1 - min(_HELD_OUT_SHARE, _MOST_HELD_OUT / self.rows)

    def holds(self, serial: I64) -> Bools:
        place = (serial + 0.5) / self.rows if self.timed else uniform(serial, "held out", self.seed)
        return np.asarray(place > self._learned_share)

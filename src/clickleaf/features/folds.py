"""Which rows are held out, and which fold each falls into. A group stays together, and labels play no part."""

from dataclasses import dataclass, field, replace

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.features.grouping import Grouping
from clickleaf.runtime.arrays import U8, Array, Bools

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 1_000_000


@dataclass(frozen=True)
class Folds:
    rows: int
    timed: bool
    seed: int
    grouping: Grouping = field(default_factory=Grouping)
    begun: Array | None = None
    """The groups among the latest rows that began earlier. They are not held out."""

    @property
    def count(self) -> int:
        return 10 if self.rows < 1_000_000 else 4

    def of(self, batch: Batch) -> U8:
        """Random even in a timed log: folds by period would let trees tell the period from its codes."""
        return (uniform(self.grouping.keys(batch), "folds", self.seed) * self.count).astype(np.uint8)

    def held_out(self, batch: Batch) -> Bools:
        """The latest groups where there is a time, and random ones otherwise."""
        if not self.timed:
            return np.asarray(uniform(self.grouping.keys(batch), "held out", self.seed) > self._learned_share)
        late = np.asarray((batch.serial + 0.5) / self.rows > self._learned_share)
        return late & ~np.isin(self.grouping.keys(batch), self.begun) if self.begun is not None and late.any() else late

    def keeping_whole(self, sample: Batch) -> Folds:
        """The groups of the sample that a cut by time would split."""
        if not self.timed or self.grouping.by == "row":
            return self
        keys, late = self.grouping.keys(sample), self.held_out(sample)
        return replace(self, begun=np.unique(keys[~late][np.isin(keys[~late], keys[late])]))

    @property
    def held_out_rows(self) -> int:
        """About."""
        return round(self.rows * (1 - self._learned_share))

    @property
    def first_held_out(self) -> float:
        """No row with a lower serial is held out."""
        return self.rows * self._learned_share - 1 if self.timed else 0

    @property
    def _learned_share(self) -> float:
        return 1 - min(_HELD_OUT_SHARE, _MOST_HELD_OUT / self.rows)

"""Which rows are held out, and which fold each row falls into. Neither depends on its label."""

from dataclasses import dataclass

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.runtime.arrays import U8, Array, Bools
from clickleaf.runtime.parallel import spans

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 1_000_000
_MOST_COPIES, _TELLING_GROUPS, _NEARLY_ALL = 8, 10, 0.9


def has_duplicates(sample: Batch) -> bool:
    """Whether rows with the same features tell each other's label: they are copies, or the halves of a weighted count.

    Where most rows are one of many alike, keeping those together would leave a fold nothing to learn them from.
    """
    digests = sample.digests()
    if (np.diff(np.sort(digests)) == 0).sum() < _TELLING_GROUPS:
        return False
    _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    clicked = sample.clicks > 0
    rare = np.bincount(group, clicked if clicked.mean() < 0.5 else ~clicked)
    telling = (sizes > 1) & (sizes <= _MOST_COPIES) & (rare > 0)
    if telling.sum() < _TELLING_GROUPS or (sizes[group] <= _MOST_COPIES).mean() < _NEARLY_ALL:
        return False
    heavy_halves = (sizes[telling] == 2) & (rare[telling] == 1) & (np.bincount(group, sample.trials)[telling] > 2)
    return bool(max((rare == sizes)[telling].mean(), heavy_halves.mean()) > _NEARLY_ALL)


@dataclass(frozen=True)
class Folds:
    rows: int
    timed: bool
    seed: int
    by_content: bool = False
    """Rows with the same features stay together."""

    @property
    def count(self) -> int:
        return 10 if self.rows < 1_000_000 else 4

    def of(self, batch: Batch) -> U8:
        """Random even in a timed log: folds by period would let trees tell the period from its codes."""
        rows = batch.digests() if self.by_content else batch.serial
        return (uniform(rows, "folds", self.seed) * self.count).astype(np.uint8)

    def held_out(self, batch: Batch) -> Bools:
        """The latest rows where there is a time, and random ones otherwise."""
        return self.holds(batch.digests() if self.by_content and not self.timed else batch.serial)

    def held_out_rows(self) -> int:
        return sum(int(self.holds(np.arange(span.start, span.stop)).sum()) for span in spans(self.rows, 1 << 20))

    @property
    def first_held_out(self) -> float:
        """No row with a lower serial is held out."""
        return self.rows * self._learned_share - 1 if self.timed else 0

    @property
    def _learned_share(self) -> float:
        return 1 - min(_HELD_OUT_SHARE, _MOST_HELD_OUT / self.rows)

    def holds(self, serial: Array) -> Bools:
        place = (serial + 0.5) / self.rows if self.timed else uniform(serial, "held out", self.seed)
        return np.asarray(place > self._learned_share)

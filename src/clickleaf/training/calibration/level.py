"""The overall level of some rows' predictions, and of the traffic that follows them."""

from typing import NamedTuple

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.metrics import level_shift, observed
from clickleaf.runtime.arrays import F64

_HALVINGS = 3  # of a row's weight, from the end of the log to its start; on steady traffic it adds 15% to the error


class Scored(NamedTuple):
    logits: F64
    rows: Batch

    def observed(self, shift: float | F64 = 0.0) -> F64:
        return observed(self.logits + shift, self.rows.kept_negatives, self.rows.coverage)

    def shift(self) -> float:
        """What makes the mean prediction right."""
        logits, rows = self
        return level_shift(logits, rows.clicks, rows.trials, rows.kept_negatives, rows.coverage)

    def next_shift(self, learned_negatives: float | None = None) -> float:
        """The same for the next rows, which are likelier to resemble the later of these.

        A head overrates the clicks that it has learned, and underrates the other rows. That cancels only where they are
        mixed as they were learned, so a head that learned more of the negatives than these rows hold names its share.
        """
        logits, rows = self
        kept = learned_negatives or rows.kept_negatives
        trials = rows.clicks + (rows.trials - rows.clicks) * kept / rows.kept_negatives
        weights = np.exp2(_HALVINGS * (rows.serial / (rows.serial.max() + 1) - 1))
        return level_shift(logits, weights * rows.clicks, weights * trials, kept, rows.coverage)

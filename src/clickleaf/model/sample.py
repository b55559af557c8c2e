"""The bounded sample of a log on which trees grow and settings are chosen."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clickleaf.arrays import F32, Array
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.spool import Spool
from clickleaf.errors import InputError
from clickleaf.features.folds import Folds
from clickleaf.trees.growing import Rows

_NEGATIVES_PER_CLICK = 3
_ENOUGH_TO_JUDGE = 60  # held-out rows of the rarer outcome


class Part(NamedTuple):
    batch: Batch
    frame: F32 | None

    def tree_rows(self, bias: float) -> Rows:
        assert self.frame is not None
        batch = self.batch
        return Rows(
            self.frame, batch.clicks, batch.trials, bias + batch.offset + np.log(batch.coverage / batch.kept_negatives)
        )

    def take(self, rows: Array) -> "Part":
        return Part(self.batch.take(rows), None if self.frame is None else self.frame.take(rows, axis=1))


@dataclass(frozen=True)
class Thinning:
    """Negatives go first, as they carry the least. Rows go only once few negatives are left."""

    rows: float
    negatives: float
    seed: int

    @classmethod
    def to_fit(cls, most: int, rows: float, clicked: float, seed: int) -> "Thinning":
        others = max(rows - clicked, 1)
        negatives = min(1.0, max(most - clicked, _NEGATIVES_PER_CLICK * clicked, 1) / others)
        return cls(min(1.0, most / (clicked + negatives * others)), negatives, seed)

    @property
    def keeps_all(self) -> bool:
        return self.rows == self.negatives == 1

    def __call__(self, batch: Batch) -> Batch:
        thinned = sampling.keep_rows(batch, self.rows, self.seed, "sample rows")
        return sampling.keep_negatives(thinned, self.negatives, self.seed, "sample negatives")


def split(sample: Batch, folds: Folds) -> tuple[Batch, Batch]:
    """The rows to learn from, and the held-out ones."""
    held = folds.held_out(sample)
    return sample.take(~held), sample.take(held)


def can_judge(held: Batch) -> bool:
    return held.rarer_outcomes() >= _ENOUGH_TO_JUDGE


def require_both_outcomes(clicks: float, trials: float, label: str | None, where: str = "") -> None:
    if not 0 < clicks < trials:
        which = "no row is a click" if clicks == 0 else "every row is a click"
        raise InputError(
            f"Column {label!r} has one class only{where}: {which}, so there is nothing to learn. "
            "Check the label, --positive, and any weights or sampling."
        )


def table_bits(spool: Spool, inputs_per_row: float) -> int:
    """Room for every input that the log could hold, and for as many again from later updates."""
    return int(np.clip(np.ceil(np.log2(2 * spool.rows * inputs_per_row + 1)), 18, 22 if spool.rows < 10**7 else 24))

"""Sums whose uncertainty allows for rows that arrive together. Each group of rows falls whole into one of some blocks,
and the blocks are independent."""

from dataclasses import dataclass, field

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.data.log import GROUP
from clickleaf.features.grouping import Grouping
from clickleaf.metrics import Interval, losses
from clickleaf.runtime.arrays import F64, I64, Array

BLOCKS = 128
ROWS, TRIALS, CLICKS, EXPECTED, LOSS, OTHER_EXPECTED, OTHER_LOSS = range(7)


def blocks_of(batch: Batch, grouping: Grouping) -> I64:
    """A stated group, such as a request, stands before the one that training found."""
    found, stated = grouping.keys(batch).view(np.uint64), batch.passthrough.get(GROUP)
    keys = found if stated is None else np.where(stated == 0, found, stated)
    return (uniform(keys.view(np.int64), "blocks", 0) * BLOCKS).astype(np.int64)


def row_sums(batch: Batch, p: F64, other: F64 | None = None) -> F64:
    """Shape (sums, rows). `other` is a second model's p."""
    clicks, trials = batch.true_counts()
    of_models = [term for q in (p, other) if q is not None for term in (q * trials, losses(q, clicks, trials))]
    return np.stack([np.ones(len(p)), trials, clicks, *of_models])


@dataclass
class BlockSums:
    by_segment: dict[str, F64] = field(default_factory=dict)
    """Each of shape (sums, blocks)."""

    def add(self, names: list[str], segment: Array, blocks: I64, sums: F64) -> None:
        """`segment` is each row's place among `names`, or past their end for none."""
        cells, size = segment.astype(np.int64) * BLOCKS + blocks, (len(names) + 1) * BLOCKS
        totals = np.stack([np.bincount(cells, values, size).reshape(-1, BLOCKS) for values in sums], axis=1)
        self.merge(BlockSums({name: own for name, own in zip(names, totals, strict=False) if own[ROWS].any()}))

    def merge(self, other: BlockSums) -> None:
        for name, sums in other.by_segment.items():
            self.by_segment[name] = self.by_segment.get(name, 0) + sums


def ratio_with_error(above: F64, below: F64) -> tuple[float, float]:
    """Of two sums over the blocks, with its standard error."""
    total, used = below.sum() + 1e-300, int(np.count_nonzero(below))
    residuals = above - above.sum() / total * below
    return float(above.sum() / total), float(np.sqrt(residuals @ residuals * used / max(used - 1, 1)) / total)


def loss_difference(sums: F64) -> Interval:
    change, error = ratio_with_error(sums[LOSS] - sums[OTHER_LOSS], sums[TRIALS])
    return Interval(change, change - 1.96 * error, change + 1.96 * error)


def calibration_interval(sums: F64) -> Interval | None:
    """Wilson's, so that it holds with few clicks. It is widened as far as the blocks spread beyond chance."""
    trials, clicks, expected = sums[TRIALS : EXPECTED + 1].sum(axis=1).tolist()
    if not expected:
        return None
    spread = (ratio_with_error(sums[CLICKS], sums[EXPECTED])[1] * expected) ** 2 / max(clicks, 1)
    unit = 1.96**2 * max(spread, (1 - expected / trials) * min(trials / sums[ROWS].sum(), 1))
    middle, margin = clicks + unit / 2, np.sqrt(unit * clicks + unit**2 / 4)
    estimate, high = (expected / count if count > 1e-9 else np.inf for count in (clicks, middle - margin))
    return Interval(estimate, float(expected / (middle + margin)), float(high))

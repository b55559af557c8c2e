"""Whether a new model is safe to put in an old one's place."""

from statistics import NormalDist

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import F64, I64
from clickleaf.runtime.errors import GateError
from clickleaf.training.block_sums import (
    CLICKS,
    EXPECTED,
    LOSS,
    OTHER_EXPECTED,
    OTHER_LOSS,
    ROWS,
    TRIALS,
    BlockSums,
    ratio_with_error,
)

ALL_ROWS = "all rows"
_LOSS_MARGIN, _CALIBRATION_MARGIN = 0.005, 0.05
_SEGMENT_LOSS_MARGIN, _SEGMENT_CALIBRATION_MARGIN = 0.03, 0.1
_LARGE_SHARE, _FALSE_ALARMS = 0.05, 0.02
_FEWEST_BLOCKS, ENOUGH_CLICKS = 20, 500


class Verdict(msgspec.Struct, frozen=True):
    passed: bool
    reason: str
    conclusive: bool
    """There were enough clicks for a pass to mean much."""

    def require_pass(self) -> None:
        if not self.passed:
            raise GateError(self.reason)


def add_segments(totals: BlockSums, schema: Schema, batch: Batch, blocks: I64, sums: F64) -> None:
    """All rows, and those of each frequent value of each category."""
    totals.add([ALL_ROWS], np.zeros(len(batch)), blocks, sums)
    for column, keys in zip(schema.key_columns, batch.keys, strict=True):
        if column.levels:
            equal = np.vstack([column.level_keys[:, None] == keys, np.ones(len(keys), bool)])
            totals.add(
                [f"{column.name}={level or '(missing)'}" for level in column.levels], equal.argmax(0), blocks, sums
            )


def judge(totals: BlockSums) -> Verdict:
    """Half of the chance of a false alarm goes to all rows, and the large segments share the rest."""
    if (whole := totals.by_segment.get(ALL_ROWS)) is None:
        return Verdict(True, "There are no rows to judge by.", False)
    rows, trials, clicks = whole[:EXPECTED].sum(axis=1).tolist()
    others = ((name, sums) for name, sums in totals.by_segment.items() if name != ALL_ROWS)
    large = {name: sums for name, sums in others if sums[ROWS].sum() >= _LARGE_SHARE * rows}
    faults = _faults(ALL_ROWS, whole, _FALSE_ALARMS / 4, _LOSS_MARGIN, _CALIBRATION_MARGIN)
    for name, sums in large.items():
        faults += _faults(name, sums, _FALSE_ALARMS / 4 / len(large), _SEGMENT_LOSS_MARGIN, _SEGMENT_CALIBRATION_MARGIN)
    conclusive = min(clicks, trials - clicks) * rows / max(trials, rows) >= ENOUGH_CLICKS
    if faults:
        return Verdict(False, f"The gate refuses the new model. {' '.join(faults[:3])}", True)
    change = ratio_with_error(whole[LOSS] - whole[OTHER_LOSS], whole[OTHER_LOSS])[0]
    reason = f"On {rows:,.0f} rows its log loss differs by {change:+.2%}, and it is not clearly worse there"
    weak = "" if conclusive else f" With under {ENOUGH_CLICKS} clicks, only a gross fault would show."
    return Verdict(
        True, f"The gate passes the new model. {reason} or in any of {len(large)} large segments.{weak}", conclusive
    )


def _faults(name: str, sums: F64, chance: float, loss_margin: float, calibration_margin: float) -> list[str]:
    if np.count_nonzero(sums[TRIALS]) < _FEWEST_BLOCKS or not sums[CLICKS].any():
        return []
    faults, bar = [], NormalDist().inv_cdf(1 - chance)
    change, error = ratio_with_error(sums[LOSS] - sums[OTHER_LOSS], sums[OTHER_LOSS])
    if change > max(loss_margin, bar * error):
        faults.append(
            f"For {name}, its log loss is {change:.1%} higher (± {2 * error:.1%}; the margin is {loss_margin:.1%})."
        )
    new, old = (sums[which].sum() / sums[CLICKS].sum() for which in (EXPECTED, OTHER_EXPECTED))
    # It is the further off just if the clicks lie on the old model's side of the two models' midpoint.
    seen, error = ratio_with_error(sums[CLICKS], (sums[EXPECTED] + sums[OTHER_EXPECTED]) / 2)
    if abs(new - 1) - abs(old - 1) > calibration_margin and (1 - seen) * np.sign(new - old) > bar * error:
        faults.append(
            f"For {name}, its calibration is {new:.2f} against {old:.2f} (the margin is {calibration_margin})."
        )
    return faults

"""Why a segment's clicks have changed: a few ids, broken plumbing, or neither."""

from typing import NamedTuple

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.metrics import level_shift, losses, sigmoid
from clickleaf.runtime.arrays import F64
from clickleaf.stream.guard.rates import CLICKS, EXPECTED, LATE, UNMATCHED, contrast, deviance
from clickleaf.stream.guard.segments import MOST_COLUMNS
from clickleaf.stream.guard.timeline import Ids, Timeline

IMPLAUSIBLE = 5.0
"""People do not suddenly click this many times more, or less."""

_SIGNIFICANT, _MOST_IDS = 20.0, 100
_UNEXPLAINED = 1 / 3


class Culprits(NamedTuple):
    ids: Ids
    reason: str
    broken: bool
    minor: bool
    """They are a small part of the traffic, or their outcomes' delays may be all that differs."""


def find_ids(timeline: Timeline, rows: Batch, expected: F64) -> Culprits | None:
    """A few values of one column that differ from the other rows, and without which those are as expected."""
    excess, best, found = rows.clicks.sum() - expected.sum(), _SIGNIFICANT, None
    overall = (rows.clicks.sum() + 0.5) / (expected.sum() + 0.5)
    watched = np.array([segment.key for segment in timeline.segments], np.uint64)
    for place, column in enumerate(timeline.schema.key_columns[:MOST_COLUMNS]):
        keys, value = np.unique(rows.keys[place], return_inverse=True)
        clicks, due = np.bincount(value, rows.clicks), np.bincount(value, expected)
        leading = (clicks - due * overall) * excess > 0
        surprise = contrast(clicks, due, clicks.sum() - clicks, due.sum() - due) * leading * ~np.isin(keys, watched)
        few = np.argsort(-surprise)[:_MOST_IDS]
        few = few[surprise[few] > _SIGNIFICANT]
        seen, wanted = clicks[few].sum(), due[few].sum()
        others = clicks.sum() - seen, due.sum() - wanted
        apart = float(contrast(*np.array([seen, wanted, *others])))
        remaining = np.log((others[0] + 0.5) / (others[1] + 0.5))
        if not column.clock and apart > best and remaining / np.log(overall) < _UNEXPLAINED:
            what = f"{len(few)} value{'s' * (len(few) > 1)} of {column.name}"
            reason = (
                f"Rows with {what} get {seen:,.0f} clicks where {wanted:,.0f} were expected. The rest are as usual."
            )
            broken = not 1 / IMPLAUSIBLE < seen / wanted < IMPLAUSIBLE
            if rows.delays is not None:  # too few outcomes may be slow ones, and too many may be those coming at last
                broken = bool((rows.clicks * (rows.coverage > 0))[np.isin(value, few)].sum() > IMPLAUSIBLE * wanted)
            best, found = (
                apart,
                Culprits(
                    Ids(place, tuple(keys[few].tolist()), bool(excess > 0)),
                    reason,
                    broken,
                    rows.delays is not None or bool(wanted < others[1] * _UNEXPLAINED),
                ),
            )
    return found


def ids_healing(clicks: float, expected: float, clicky: bool) -> float:
    """The deviance in favour of ids that were set aside being ordinary again."""
    ordinary, broken = deviance(np.array(clicks), expected * np.array([1, IMPLAUSIBLE if clicky else 1 / IMPLAUSIBLE]))
    return float(broken - ordinary)


def lost_as_unmatched(totals: F64, due: float, usual_misses: F64) -> bool:
    return bool(0 < (due - totals[CLICKS]) / 2 < totals[UNMATCHED] - usual_misses[0] * totals[EXPECTED])


def broken_plumbing(totals: F64, due: float, change: float, usual_misses: F64, rows: Batch, logits: F64) -> str | None:
    """What is broken, if anything. `due` is the clicks that the served level expects, and `change` is in the logit."""
    late = totals[LATE] - usual_misses[1] * totals[EXPECTED]
    missing, silent = due - totals[CLICKS], change < -np.log(IMPLAUSIBLE)
    # The slow outcomes of rows from before the stream match nothing either.
    if lost_as_unmatched(totals, due, usual_misses) and (silent or rows.delays is None):
        return "Clicks match no impression, as when their ids or their clock are wrong,"
    if silent and late > missing / 2:
        return "Clicks come after the window, as when their clock is ahead,"
    if silent:
        return "Too few clicks arrive" if totals[CLICKS] else "No clicks arrive"
    if change > np.log(IMPLAUSIBLE) or (change > 0 and _fall_anywhere(rows, logits)):
        return "A flood of clicks arrives"
    return None


def _fall_anywhere(rows: Batch, logits: F64) -> bool:
    """Whether the extra clicks pay no heed to p. People's go where clicks were likely already."""
    p, (clicks, trials) = sigmoid(logits), rows.true_counts()
    shifted = sigmoid(logits + level_shift(logits, clicks, trials, 1.0, 1.0))
    anywhere = p + (1 - p) * (clicks.sum() - p @ trials) / ((1 - p) @ trials + 1e-12)
    return bool(2 * np.sum(losses(shifted, clicks, trials) - losses(anywhere, clicks, trials)) > _SIGNIFICANT)

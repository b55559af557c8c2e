"""The guard's checks. Each finds one kind of fault in its recent totals, and knows when that has healed."""

import sys
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.runtime.arrays import F64
from clickleaf.stream.guard.guard import CLICKS, EXPECTED, PRIOR_CLICKS, ROWS, SHARES, Fault, Guard

# Deviances, which are about chi-squared with one degree of freedom on a healthy stream.
_SUSPICIOUS, _BROKEN, _HEALED = 12.0, 36.0, 16.0
_LEAST_LOG_RATIO, _SWINGS = 0.35, 4.0
_SHARE_WINDOWS, _SHARE_CONTEXT = np.array([1, 2, 4, 8]), 12
_LEAST_SHARE_SHIFT, _SHARE_BROKEN = 0.3, 100.0


class Check(NamedTuple):
    signals: Container[int]
    """The totals that it watches, and no other check does. Its faults name one as their `signal`."""
    find: Callable[[Guard, F64], Fault | None]
    healing: Callable[[Fault, F64, float], float]
    """The deviance in favour of health that a segment's totals show, over so many seconds. It is summed."""


def watch(guard: Guard, batch: Batch, expected: F64, orphan_share: float, coming: F64) -> Fault | None:
    """Take in released rows, and return a fault if one has just been found.

    `coming` is the clicks so far, and the expectation, of the impressions that still wait.
    """
    in_segments, values = guard.signals.measure(batch, expected, orphan_share)
    through = float(batch.time.max()) + 1e-6
    for fault in (fault for fault in guard.open_faults if not fault.by_operator):
        (check,) = (check for check in CHECKS if fault.signal in check.signals)
        gain = check.healing(fault, values @ in_segments[fault.segment], float(np.ptp(batch.time)))
        fault.evidence = max(fault.evidence + gain, 0.0)
        fault.end = through if fault.evidence > _HEALED else None
    guard.add(in_segments * ~guard.suspects(batch) @ values.T, float(batch.time.min()))
    found = next(filter(None, (check.find(guard, coming) for check in CHECKS)), None)
    if found:
        guard.faults.append(found)
        guard.trips, guard.suspicious = guard.trips + 1, False
        clean = guard.starts < found.start
        guard.starts, guard.cells = guard.starts[clean], guard.cells[clean]
    return found


def _surprise(guard: Guard, run: F64, before: F64) -> tuple[F64, F64]:
    """How unlike the clicks `before` it a run's are, as a deviance that is 0 for a usual swing, and as a ratio."""
    clicks, expected = run[..., CLICKS], run[..., EXPECTED] + 1e-9
    pooled = (clicks + before[..., CLICKS]) / (expected + before[..., EXPECTED])
    deviance = _deviance(clicks, expected * pooled) + _deviance(before[..., CLICKS], before[..., EXPECTED] * pooled)
    ratio = (clicks + 0.5) / (expected * before[..., CLICKS] / before[..., EXPECTED] + 0.5)
    return deviance * (np.abs(np.log(ratio)) >= max(_LEAST_LOG_RATIO, _SWINGS * guard.volatility)), ratio


def _shifted_clicks(guard: Guard, coming: F64) -> Fault | None:
    if not len(guard.starts):
        return None
    trailing = np.cumsum(guard.cells[::-1, :, :ROWS], axis=0)
    before = guard.baseline + trailing[-1] - trailing + PRIOR_CLICKS
    clicks, expected = trailing[..., CLICKS], trailing[..., EXPECTED]
    usual = before[..., CLICKS] / before[..., EXPECTED]
    deviance, ratio = _surprise(guard, trailing, before)
    run, segment = np.unravel_index(np.argmax(deviance), deviance.shape)
    # Impressions that still wait can only gain clicks, so a flood among them is a warning a window early.
    early, early_ratio = _surprise(guard, trailing[:, 0] + coming, before[:, 0])
    guard.suspicious = bool(max(deviance[run, segment], (early * (early_ratio > 1)).max()) > _SUSPICIOUS)
    if deviance[run, segment] <= _BROKEN:
        return None
    if deviance[run, 0] > 0.7 * deviance[run, segment]:  # a large segment is only the likeliest to show it
        segment = np.intp(0)
    seen, due, times = clicks[run, segment], (expected * usual)[run, segment], float(ratio[run, segment])
    what = "No clicks arrive" if not seen else "Too few clicks arrive" if times < 1 else "Too many clicks arrive"
    reason = f"{what} for {guard.signals.segments[segment]}: {seen:,.0f} where {due:,.0f} were expected."
    level = float(usual[run, segment])
    return Fault(reason, _onset(guard, int(run) + 1), None, int(segment), False, CLICKS, level, level * times)


def _shifted_share(guard: Guard, coming: F64) -> Fault | None:
    """Shares swing with the time of day, so they are compared with the cells just before."""
    runs = _SHARE_WINDOWS[len(guard.starts) > _SHARE_WINDOWS]
    if not len(runs):
        return None
    sums = np.cumsum(guard.cells[: -1 - _SHARE_WINDOWS[-1] - _SHARE_CONTEXT : -1], axis=0)
    now, before = sums[runs - 1], sums[np.minimum(runs + _SHARE_CONTEXT, len(sums)) - 1] - sums[runs - 1]
    rows, earlier = now[..., ROWS:SHARES] + 1e-9, before[..., ROWS:SHARES] + 1e-9
    shift, pooled = now / rows - before / earlier, (now + before) / (rows + earlier)
    chance = (np.abs(pooled * (1 - pooled)) + 0.01) * (1 / rows + 1 / earlier)
    unusual = np.abs(shift) > np.maximum(_LEAST_SHARE_SHIFT, _SWINGS * np.sqrt(guard.swings))
    deviance = (shift**2 / chance * unusual)[..., SHARES:]
    run, segment, share = np.unravel_index(np.argmax(deviance), deviance.shape)
    if deviance[run, segment, share] <= _SHARE_BROKEN:
        guard.swings += 0.003 * (np.clip(shift[-1] ** 2 - chance[-1], 0, 0.1) - guard.swings)
        return None
    if deviance[run, 0, share] > 0.5 * deviance[run, segment, share]:
        segment = np.intp(0)
    signal = SHARES + int(share)
    healthy, faulty = (float(part[run, segment, signal] / (part[run, segment, ROWS] + 1e-9)) for part in (before, now))
    what, where = guard.signals.shares[share], guard.signals.segments[segment]
    reason = f"{what} in {faulty:.0%} of {where}, against {healthy:.0%} before."
    return Fault(reason, _onset(guard, int(runs[run])), None, int(segment), False, signal, healthy, faulty)


def _onset(guard: Guard, run: int) -> float:
    """Earlier than the likeliest start: leaving out good rows does less harm than keeping bad ones."""
    return float(guard.starts[max(len(guard.starts) - run - 1 - run // 2, 0)])


def _deviance(count: F64, expected: F64) -> F64:
    return np.asarray(2 * (count * np.log((count + 1e-12) / (expected + 1e-12)) - count + expected))


def _clicks_healing(fault: Fault, totals: F64, seconds: float) -> float:
    """The healthy level against one between it and the fault's."""
    other = fault.healthy * np.clip(fault.faulty / fault.healthy, 0.5, 2)
    return float(2 * (totals[CLICKS] * np.log(fault.healthy / other) - totals[EXPECTED] * (fault.healthy - other)))


def _share_healing(fault: Fault, totals: F64, seconds: float) -> float:
    gap = fault.healthy - fault.faulty
    return float(8 * gap * (totals[fault.signal] - totals[ROWS] * (fault.healthy - gap / 3)))


CHECKS = (
    Check(range(SHARES, sys.maxsize), _shifted_share, _share_healing),
    Check([CLICKS], _shifted_clicks, _clicks_healing),
)
"""The first fault found stands."""

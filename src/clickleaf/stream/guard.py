"""Noticing that the stream has broken, in all traffic or in one segment, and that it has healed."""

from functools import cached_property

import msgspec
import numpy as np

from clickleaf.arrays import F64, Bools, require
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.stream.signals import Signals

_CELLS = 72
_CELL_SECONDS, _CELL_CLICKS = 300.0, 60.0
_BASELINE_HALF_LIFE = 86_400.0
_PRIOR_CLICKS = 10.0
# Deviances, which are about chi-squared with one degree of freedom on a healthy stream.
_SUSPICIOUS, _BROKEN, _HEALED = 12.0, 36.0, 16.0
_LEAST_LOG_RATIO, _SWINGS = 0.35, 4.0
_SHARE_WINDOWS, _SHARE_CONTEXT = np.array([1, 2, 4, 8]), 12
_LEAST_SHARE_SHIFT, _SHARE_BROKEN = 0.3, 100.0
CLICKS, EXPECTED, ROWS, SHARES = range(4)


class Fault(msgspec.Struct, omit_defaults=True):
    """A period whose rows, in one segment or in all, are not to be learned from."""

    reason: str
    start: float
    end: float | None = None
    segment: int = 0
    by_operator: bool = False
    signal: int = CLICKS
    healthy: float = 0.0
    faulty: float = 0.0
    """The signal's level before the fault and during it."""
    evidence: float = 0.0
    """The deviance gathered in favour of having healed."""


class Guard(msgspec.Struct, dict=True):
    """It keeps recent totals in short cells, and tests every trailing run of cells against what came before.

    Clicks are compared with a slow model's expectation: the fresh model would follow a fault and hide it.
    """

    schema: Schema
    medians: F64
    volatility: float
    """The standard deviation, beyond chance, of the log of an hour's clicks over their expectation."""
    starts: F64
    cells: F64
    """Shape (cells, segments, CLICKS to the last share)."""
    baseline: F64
    """Clicks and expectation of each segment before the first cell, fading over days."""
    swings: F64
    """For each share, the mean square of its usual changes."""
    faults: list[Fault] = []
    trips: int = 0
    suspicious: bool = False

    def __post_init__(self) -> None:
        require(self.cells.shape == (len(self.starts), *self.swings.shape), "guard")

    @classmethod
    def watching(cls, schema: Schema, medians: F64, volatility: float) -> "Guard":
        signals = Signals(schema, medians)
        shape = (len(signals.segments), SHARES + len(signals.shares))
        return cls(
            schema, medians, volatility, np.empty(0), np.empty((0, *shape)), np.zeros((shape[0], 2)), np.zeros(shape)
        )

    @cached_property
    def signals(self) -> Signals:
        return Signals(self.schema, self.medians)

    @property
    def open_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.end is None]

    def suspects(self, batch: Batch) -> Bools:
        suspect = np.zeros(len(batch), bool)
        first, last = batch.time.min(initial=np.inf), batch.time.max(initial=-np.inf)
        for fault in self.faults:
            end = np.inf if fault.end is None else fault.end
            if fault.start <= last and first < end:
                suspect |= (
                    (batch.time >= fault.start) & (batch.time < end) & self.signals.in_segment(batch, fault.segment)
                )
        return suspect

    def watch(self, batch: Batch, expected: F64, orphan_share: float, coming: F64) -> Fault | None:
        """Take in released rows, and return a fault if one has just been found.

        `coming` is the clicks so far, and the expectation, of the impressions that still wait.
        """
        members, values = self.signals.measure(batch, expected, orphan_share)
        through = float(batch.time.max()) + 1e-6
        for ailing in self.open_faults:
            if not ailing.by_operator and _has_healed(ailing, values @ members[ailing.segment]):
                ailing.end = through
        self._add(members * ~self.suspects(batch) @ values.T, float(batch.time.min()))
        fault = self._shifted_share() or self._shifted_clicks(coming)
        if fault:
            self.faults.append(fault)
            self.trips, self.suspicious = self.trips + 1, False
            clean = self.starts < fault.start
            self.starts, self.cells = self.starts[clean], self.cells[clean]
        return fault

    def forget_usual(self) -> None:
        """Take the stream as it is now for the usual."""
        self.starts, self.cells, self.suspicious = self.starts[:0], self.cells[:0], False
        self.baseline[:] = -0.99 * _PRIOR_CLICKS

    def _add(self, totals: F64, start: float) -> None:
        if len(self.starts) and start < self.starts[-1] + _CELL_SECONDS and self.cells[-1, 0, EXPECTED] < _CELL_CLICKS:
            self.cells[-1] += totals
        elif totals[0, ROWS]:
            dropped = int(len(self.starts) == _CELLS)
            if dropped:
                self.baseline *= 0.5 ** ((self.starts[1] - self.starts[0]) / _BASELINE_HALF_LIFE)
                self.baseline += self.cells[0, :, :ROWS]
            self.starts, self.cells = (
                np.append(self.starts[dropped:], start),
                np.concatenate([self.cells[dropped:], [totals]]),
            )

    def _surprise(self, run: F64, before: F64) -> tuple[F64, F64]:
        """How unlike the clicks `before` it a run's are, as a deviance that is 0 for a usual swing, and as a ratio."""
        clicks, expected = run[..., CLICKS], run[..., EXPECTED] + 1e-9
        pooled = (clicks + before[..., CLICKS]) / (expected + before[..., EXPECTED])
        deviance = _deviance(clicks, expected * pooled) + _deviance(before[..., CLICKS], before[..., EXPECTED] * pooled)
        ratio = (clicks + 0.5) / (expected * before[..., CLICKS] / before[..., EXPECTED] + 0.5)
        return deviance * (np.abs(np.log(ratio)) >= max(_LEAST_LOG_RATIO, _SWINGS * self.volatility)), ratio

    def _shifted_clicks(self, coming: F64) -> Fault | None:
        if not len(self.starts):
            return None
        trailing = np.cumsum(self.cells[::-1, :, :ROWS], axis=0)
        before = self.baseline + trailing[-1] - trailing + _PRIOR_CLICKS
        clicks, expected = trailing[..., CLICKS], trailing[..., EXPECTED]
        usual = before[..., CLICKS] / before[..., EXPECTED]
        deviance, ratio = self._surprise(trailing, before)
        run, segment = np.unravel_index(np.argmax(deviance), deviance.shape)
        # Impressions that still wait can only gain clicks, so a flood among them is a warning a window early.
        early, early_ratio = self._surprise(trailing[:, 0] + coming, before[:, 0])
        self.suspicious = bool(max(deviance[run, segment], (early * (early_ratio > 1)).max()) > _SUSPICIOUS)
        if deviance[run, segment] <= _BROKEN:
            return None
        if deviance[run, 0] > 0.7 * deviance[run, segment]:  # a large segment is only the likeliest witness
            segment = np.intp(0)
        seen, due, times = clicks[run, segment], (expected * usual)[run, segment], float(ratio[run, segment])
        what = "No clicks arrive" if not seen else "Too few clicks arrive" if times < 1 else "Too many clicks arrive"
        reason = f"{what} for {self.signals.segments[segment]}: {seen:,.0f} where {due:,.0f} were expected."
        level = float(usual[run, segment])
        return Fault(reason, self._onset(int(run) + 1), None, int(segment), False, CLICKS, level, level * times)

    def _shifted_share(self) -> Fault | None:
        """Shares swing with the time of day, so they are compared with the cells just before."""
        runs = _SHARE_WINDOWS[len(self.starts) > _SHARE_WINDOWS]
        if not len(runs):
            return None
        sums = np.cumsum(self.cells[: -1 - _SHARE_WINDOWS[-1] - _SHARE_CONTEXT : -1], axis=0)
        now, before = sums[runs - 1], sums[np.minimum(runs + _SHARE_CONTEXT, len(sums)) - 1] - sums[runs - 1]
        rows, earlier = now[..., ROWS:SHARES] + 1e-9, before[..., ROWS:SHARES] + 1e-9
        shift, pooled = now / rows - before / earlier, (now + before) / (rows + earlier)
        chance = (np.abs(pooled * (1 - pooled)) + 0.01) * (1 / rows + 1 / earlier)
        unusual = np.abs(shift) > np.maximum(_LEAST_SHARE_SHIFT, _SWINGS * np.sqrt(self.swings))
        deviance = (shift**2 / chance * unusual)[..., SHARES:]
        run, segment, share = np.unravel_index(np.argmax(deviance), deviance.shape)
        if deviance[run, segment, share] <= _SHARE_BROKEN:
            self.swings += 0.003 * (np.clip(shift[-1] ** 2 - chance[-1], 0, 0.1) - self.swings)
            return None
        if deviance[run, 0, share] > 0.5 * deviance[run, segment, share]:
            segment = np.intp(0)
        signal = SHARES + int(share)
        healthy, faulty = (
            float(part[run, segment, signal] / (part[run, segment, ROWS] + 1e-9)) for part in (before, now)
        )
        what, where = self.signals.shares[share], self.signals.segments[segment]
        reason = f"{what} in {faulty:.0%} of {where}, against {healthy:.0%} before."
        return Fault(reason, self._onset(int(runs[run])), None, int(segment), False, signal, healthy, faulty)

    def _onset(self, run: int) -> float:
        """Earlier than the likeliest start: leaving out good rows does less harm than keeping bad ones."""
        return float(self.starts[max(len(self.starts) - run - 1 - run // 2, 0)])


def _deviance(count: F64, expected: F64) -> F64:
    return np.asarray(2 * (count * np.log((count + 1e-12) / (expected + 1e-12)) - count + expected))


def _has_healed(fault: Fault, totals: F64) -> bool:
    """A cumulative-sum test of the healthy level against one between it and the fault's."""
    if fault.signal == CLICKS:
        other = fault.healthy * np.clip(fault.faulty / fault.healthy, 0.5, 2)
        gain = 2 * (totals[CLICKS] * np.log(fault.healthy / other) - totals[EXPECTED] * (fault.healthy - other))
    else:
        gap = fault.healthy - fault.faulty
        gain = 8 * gap * (totals[fault.signal] - totals[ROWS] * (fault.healthy - gap / 3))
    fault.evidence = max(fault.evidence + float(gain), 0.0)
    return fault.evidence > _HEALED

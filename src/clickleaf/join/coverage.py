"""Each row's coverage in a running join: the chance that its window catches its click, given its features."""

from collections.abc import Sequence

import msgspec
import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.data.columnar import Columnar
from clickleaf.data.outcomes.delays import Delays, Outcomes
from clickleaf.join.hash_queue import Clicks, draw_of
from clickleaf.runtime.arrays import F64, U32, U64, Bools

Intervals = Sequence[tuple[float, float]]

_MEMORY_SHARE, _MOST_OUTCOMES = 1 / 64, 50_000
_NEW_SHARE, _FEWEST_NEW, _LONGEST_PAUSE = 0.2, 20, 6 * 3600.0


def overall_delays(ages: F64, delays: F64, window: float, horizon: float) -> Delays | None:
    """From clicks' delays and their impressions' ages."""
    return Delays.fit(Outcomes(np.empty((0, len(ages)), np.uint32), delays, ages), window, horizon)


def overall_coverage(delays: Delays | None) -> float:
    return float(delays.coverage(np.empty((0, 1), np.uint32), delays.edges[0])[0]) if delays else 1.0


def outside(intervals: Intervals, time: F64) -> Bools:
    return np.asarray(np.all([np.ones(len(time), bool), *((time < a) | (time >= b) for a, b in intervals)], axis=0))


class SampledRows(Columnar):
    key: U64
    time: F64
    delay: F64
    """NaN while it has no click."""
    codes: U32


class DelaySample(msgspec.Struct):
    """Some of the released rows, by their keys. They keep their segments, so that a late click can be put to those."""

    rows: list[SampledRows] = []
    share: float = 1.0
    late: list[Clicks] = []
    fitted: Delays | None = None
    fitted_at: float = 0.0
    fitted_on: int = 0
    new_clicks: int = 0
    """Both count late clicks."""
    size: int = 0

    def add(self, rows: SampledRows, most_share: float) -> None:
        self.share = min(self.share, most_share)
        if rows := rows.take(draw_of(rows.key) < self.share):
            self.rows.append(rows)
            self.size += rows.nbytes

    def add_late(self, clicks: Clicks) -> None:
        if self.rows and len((clicks := clicks.take(draw_of(clicks.keys) < self.share)).keys):
            self.late.append(clicks)
            self.new_clicks += len(clicks.keys)

    def refit(self, now: float, settings: StreamSettings, prior: Delays | None, distrusted: Intervals = ()) -> None:
        """Only once there is enough that is new."""
        room = settings.memory_bytes * _MEMORY_SHARE
        due = (
            self.new_clicks > _FEWEST_NEW + _NEW_SHARE * self.fitted_on
            or now > self.fitted_at + _LONGEST_PAUSE
            or self.size > room
        )
        if not self.rows or not due:
            return
        rows = self._with_late_clicks(settings.horizon)
        kept_for = np.where(np.isnan(rows.delay), settings.horizon, max(settings.retention, 2 * settings.horizon))
        rows = rows.take((rows.time >= now - kept_for) & (draw_of(rows.key) < self.share))
        while rows.nbytes > 0.75 * room and draw_of(rows.key).any():
            self.share /= 2
            rows = rows.take(draw_of(rows.key) < self.share)
        clicked = rows.take((rows.delay >= 0) & outside(distrusted, rows.time))
        self.rows, self.late, self.size = [rows] if rows else [], [], rows.nbytes
        self.fitted_at, self.fitted_on, self.new_clicks = now, int((clicked.delay > settings.window).sum()), 0
        clicked = clicked.take(slice(None, None, len(clicked) // _MOST_OUTCOMES + 1))
        outcomes = Outcomes(clicked.codes, clicked.delay, now - clicked.time)
        self.fitted = Delays.fit(outcomes, settings.window, settings.horizon, prior)

    def coverages(self, codes: U32, overall: float) -> F64:
        """At the window. Unless segments differ, all clicks tell it better than the sample's."""
        if overall < 1 and self.fitted and self.fitted.by_segment:
            return self.fitted.coverage(codes, self.fitted.edges[0])
        return np.full(codes.shape[1], overall)

    def _with_late_clicks(self, horizon: float) -> SampledRows:
        rows = SampledRows.concatenate(self.rows)
        if self.late:
            clicks, order = (
                Clicks._make(map(np.concatenate, zip(*self.late, strict=True))),
                np.argsort(rows.key, kind="stable"),
            )
            latest = order[np.searchsorted(rows.key[order], clicks.keys, "right") - 1]
            delays = clicks.time - rows.time[latest]
            own = (rows.key[latest] == clicks.keys) & (delays >= 0) & (delays <= horizon)
            np.fmin.at(rows.delay, latest[own], delays[own])
        return rows

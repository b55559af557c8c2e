"""How far time has come in one partition of a source."""

from collections.abc import Iterable

import msgspec
import numpy as np

from clickleaf.join.event_format import FAR_AHEAD, LONG_RUN, SHORT_RUN
from clickleaf.join.transports.base import Position
from clickleaf.runtime.arrays import F64, Bools


class PartitionCursor(msgspec.Struct):
    """A partition. What it says depends on the order of its events alone, not on how polls cut them up."""

    position: Position = []
    recent: list[float] = []
    """The times of the events that no long run has followed yet."""
    watermark: float | None = msgspec.field(default=None, name="reached")
    """The latest time that enough events in a row have reached."""
    confirmed: float | None = msgspec.field(default=None, name="witnessed")
    """The latest plausible time of an event before `recent`."""

    @property
    def latest(self) -> float | None:
        """The time of the last event, passing over any that are far ahead."""
        bound = min(self.recent[-SHORT_RUN:], default=0.0) + FAR_AHEAD
        return latest_of([self.confirmed, *(time for time in self.recent if time <= bound)])

    def arrive(self, time: F64, heartbeats: Bools, disorder: float) -> F64:
        """When each event is due."""
        lacking, known = LONG_RUN - 1 - len(self.recent), np.concatenate([self.recent, time])
        times = np.concatenate([np.full(lacking, known[0]), known])
        many, few = _least_of_runs(times, LONG_RUN), _least_of_runs(times, SHORT_RUN)
        leap = -_least_of_runs(-np.diff(few), LONG_RUN - SHORT_RUN)
        few = few[-len(time) :]
        agreed = np.where(heartbeats | (leap <= (few - many) / 2), few, many)
        agreed[: max(SHORT_RUN - 1 - len(self.recent), 0)] = -np.inf
        oldest = times[lacking : len(time)]
        self.confirmed = _later(self.confirmed, oldest[oldest <= many[lacking:] + FAR_AHEAD])
        before = np.maximum.accumulate(np.append(-np.inf if self.watermark is None else self.watermark, agreed[:-1]))
        self.watermark, self.recent = _later(self.watermark, agreed), known[1 - LONG_RUN :].tolist()
        return np.maximum(time, before - disorder)


def _least_of_runs(times: F64, length: int) -> F64:
    """Of each run of that many, by doubling the runs."""
    covered = 1
    while step := min(covered, length - covered):
        times, covered = np.minimum(times[:-step], times[step:]), covered + step
    return times


def latest_of(times: Iterable[float | None]) -> float | None:
    return max((time for time in times if time is not None), default=None)


def _later(time: float | None, others: F64) -> float | None:
    latest = float(others.max(initial=-np.inf if time is None else time))
    return latest if latest > -np.inf else None

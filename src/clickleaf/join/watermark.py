"""How far time has come in one partition of a source."""

from collections.abc import Iterable

import msgspec
import numpy as np

from clickleaf.join.event_format import FAR_AHEAD, LONG_RUN, SHORT_RUN
from clickleaf.join.transports.base import Position
from clickleaf.runtime.arrays import F64, Bools
from clickleaf.runtime.jit import kernel

_WATERMARK, _CONFIRMED, _AGREED, _LEAP, _LEAPT_TO, _SINCE_LEAP = range(6)


class PartitionCursor(msgspec.Struct):
    """A partition. What it says depends on the order of its events alone, not on how polls cut them up."""

    position: Position = []
    recent: list[float] = []
    """The times of the last few events that were not late."""
    watermark: float | None = msgspec.field(default=None, name="reached")
    """The latest time that enough events in a row have reached."""
    confirmed: float | None = msgspec.field(default=None, name="witnessed")
    """The latest plausible time of any event."""
    leap: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The largest step that time may have taken past the watermark: its size, where it led, and the events since."""

    @property
    def latest(self) -> float | None:
        """The time of the last event, passing over any that are far ahead."""
        bound = min(self.recent[-SHORT_RUN:], default=0.0) + FAR_AHEAD
        return latest_of([self.confirmed, *(time for time in self.recent if time <= bound)])

    def arrive(self, time: F64, heartbeats: Bools, disorder: float) -> F64:
        """When each event is due."""
        votes = np.array([-np.inf] * SHORT_RUN + self.recent)[-SHORT_RUN:].copy()
        known = [-np.inf if moment is None else moment for moment in (self.watermark, self.confirmed)]
        state, due = np.array([*known, votes.min(), *self.leap]), np.empty(len(time))
        _advance(np.ascontiguousarray(time), heartbeats, disorder, votes, state, due)
        self.watermark, self.confirmed = (t if t > -np.inf else None for t in state[:_AGREED].tolist())
        self.recent, self.leap = votes[votes > -np.inf].tolist(), tuple(state[_LEAP:].tolist())
        return due

    def move_to(self, time: float) -> None:
        """Forget what its events said of the time."""
        self.watermark = self.confirmed = time
        self.recent, self.leap = [time] * SHORT_RUN, (0.0, 0.0, 0.0)


@kernel()
def _advance(times: F64, heartbeats: Bools, disorder: float, votes: F64, state: F64, due: F64) -> None:
    """The last few events agree on the least of their times. A late event has no vote, so that a clock that is
    behind stops nothing. A leap must last, with no event from before it, so that one that is ahead moves nothing."""
    for row in range(len(times)):
        watermark = state[_WATERMARK]
        due[row] = max(times[row], watermark - disorder)
        if due[row] > times[row]:
            continue
        agreed = times[row]
        for place in range(1, len(votes)):
            agreed = min(agreed, votes[place])
            votes[place - 1] = votes[place]
        votes[-1] = times[row]
        step, state[_AGREED] = agreed - max(state[_AGREED], watermark), agreed
        if watermark > -np.inf and step > state[_LEAP]:
            state[_LEAP], state[_LEAPT_TO], state[_SINCE_LEAP] = step, agreed, len(votes) - 1
        state[_SINCE_LEAP] += 1
        lasted = agreed - state[_LEAPT_TO] >= disorder and (heartbeats[row] or state[_SINCE_LEAP] >= LONG_RUN)
        if agreed <= watermark + disorder or step < -disorder or state[_LEAP] <= (agreed - watermark) / 2 or lasted:
            state[_WATERMARK], state[_LEAP], state[_LEAPT_TO], state[_SINCE_LEAP] = max(watermark, agreed), 0, 0, 0
        if times[row] <= state[_WATERMARK] + FAR_AHEAD:
            state[_CONFIRMED] = max(state[_CONFIRMED], times[row])


def latest_of(times: Iterable[float | None]) -> float | None:
    return max((time for time in times if time is not None), default=None)

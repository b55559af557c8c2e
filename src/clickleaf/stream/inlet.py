"""One side of the join: a source's partitions, read so that the events due by a given time are all in hand."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec
import numpy as np

from clickleaf.arrays import F64, Bools
from clickleaf.data.batch import Batch
from clickleaf.errors import InputError
from clickleaf.stream.events import FAR_AHEAD, FEW_WITNESSES, NO_IMPRESSION, WITNESSES
from clickleaf.stream.sources.base import Parcel, Position

Converted = TypeVar("Converted")
DUE = "due"
"""The note that holds when an event counts as having arrived: its time, or later if it was delivered late."""


class Lane(msgspec.Struct):
    """A partition. What it says depends on the order of its events alone, not on how polls cut them up."""

    position: Position = []
    recent: list[float] = []
    """The times of the events that lack some of their witnesses."""
    reached: float | None = None
    """The latest time that enough events in a row have reached."""
    witnessed: float | None = None
    """The latest plausible time of an event before `recent`."""

    @property
    def latest(self) -> float | None:
        """The time of the last event, passing over any that are far ahead."""
        bound = min(self.recent[-FEW_WITNESSES:], default=0.0) + FAR_AHEAD
        return latest_of([self.witnessed, *(time for time in self.recent if time <= bound)])

    def arrive(self, time: F64, heartbeats: Bools, disorder: float) -> F64:
        """When each event is due."""
        lacking, known = WITNESSES - 1 - len(self.recent), np.concatenate([self.recent, time])
        times = np.concatenate([np.full(lacking, known[0]), known])
        many, few = _least_of_runs(times, WITNESSES), _least_of_runs(times, FEW_WITNESSES)
        leap = -_least_of_runs(-np.diff(few), WITNESSES - FEW_WITNESSES)
        few = few[-len(time) :]
        agreed = np.where(heartbeats | (leap <= (few - many) / 2), few, many)
        agreed[: max(FEW_WITNESSES - 1 - len(self.recent), 0)] = -np.inf
        oldest = times[lacking : len(time)]
        self.witnessed = _later(self.witnessed, oldest[oldest <= many[lacking:] + FAR_AHEAD])
        before = np.maximum.accumulate(np.append(-np.inf if self.reached is None else self.reached, agreed[:-1]))
        self.reached, self.recent = _later(self.reached, agreed), known[1 - WITNESSES :].tolist()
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


class Inlet(msgspec.Struct):
    lanes: dict[str, Lane] = {}
    buffered: list[Batch] = []
    """Events read but not yet due. Each batch is in order of DUE."""

    def put(self, lane: Lane, events: Batch, disorder: float) -> None:
        time, heartbeats = events.notes.get("arrival", events.time), events.notes["slot"] == NO_IMPRESSION
        due = events.notes[DUE] = lane.arrive(time, heartbeats, disorder)
        self.buffered.append(events if (np.diff(due) >= 0).all() else events.take(np.argsort(due, kind="stable")))

    def latest(self) -> float | None:
        return latest_of(lane.latest for lane in self.lanes.values())

    @property
    def has_delivered(self) -> bool:
        return any(lane.recent for lane in self.lanes.values())

    def next_due(self) -> float:
        return min((float(batch.notes[DUE][0]) for batch in self.buffered), default=np.inf)

    def take(self, now: float) -> Batch | None:
        """Events due before `now`, by time, and within a time by key: the order of polls leaves no trace."""
        due, rest = [], []
        for batch in self.buffered:
            cut = int(np.searchsorted(batch.notes[DUE], now))
            due += [batch.view(0, cut)] if cut else []
            rest += [batch.view(cut, len(batch))] if cut < len(batch) else []
        self.buffered = rest
        if not due:
            return None
        width = max(len(batch.history) for batch in due)
        for batch in (batch for batch in due if len(batch.history) < width):  # it came without logged readings
            batch.history = np.full((width, len(batch)), np.nan, np.float32)
        events = Batch.concatenate(due)
        return events.take(np.lexsort((events.notes["key"], events.time)))


def convert_or_set_aside(
    parcel: Parcel, convert: Callable[[Parcel], Converted], set_aside: Callable[[Parcel, InputError], None]
) -> list[Converted]:
    """Halve a parcel that has a malformed event until that event stands alone."""
    try:
        return [convert(parcel)] if len(parcel) else []
    except InputError as error:
        if len(parcel) == 1:
            set_aside(parcel, error)
            return []
    halves = parcel.part(0, len(parcel) // 2), parcel.part(len(parcel) // 2, len(parcel))
    return [batch for half in halves for batch in convert_or_set_aside(half, convert, set_aside)]

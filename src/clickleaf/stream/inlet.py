"""One side of the join: a source's partitions, read so that the events due by a given time are all in hand."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.errors import InputError
from clickleaf.stream.events import FAR_AHEAD, WITNESSES
from clickleaf.stream.sources.base import Parcel, Position

Converted = TypeVar("Converted")
DUE = "due"
"""The note that holds when an event counts as having arrived: its time, or later if it was delivered late."""


class Lane(msgspec.Struct):
    """A partition. What it says depends on the order of its events alone, not on how polls cut them up."""

    position: Position = []
    recent: list[float] = []
    reached: float | None = None
    """The latest time that several events in a row have reached."""
    latest: float | None = None

    def arrive(self, time: np.ndarray, disorder: float) -> np.ndarray:
        """When each event is due."""
        earlier = [-np.inf] * (WITNESSES - 1 - len(self.recent)) + self.recent
        agreed = np.lib.stride_tricks.sliding_window_view(np.concatenate([earlier, time]), WITNESSES).min(axis=1)
        reached = np.maximum.accumulate(np.concatenate([[-np.inf if self.reached is None else self.reached], agreed]))
        self.recent = [*self.recent, *time[-WITNESSES:].tolist()][1 - WITNESSES :]
        self.reached = float(reached[-1]) if reached[-1] > -np.inf else None
        plausible = time[time <= (np.inf if self.reached is None else self.reached + FAR_AHEAD)]
        if len(plausible):
            self.latest = min(max(self.latest or -np.inf, float(plausible.max())), (self.reached or np.inf) + FAR_AHEAD)
        return np.asarray(np.maximum(time, reached[:-1] - disorder))


class Inlet(msgspec.Struct):
    lanes: dict[str, Lane] = {}
    buffered: list[Batch] = []
    """Events read but not yet due. Each batch is in order of DUE."""

    def put(self, lane: Lane, events: Batch, disorder: float) -> None:
        due = events.notes[DUE] = lane.arrive(events.notes.get("arrival", events.time), disorder)
        self.buffered.append(events if (np.diff(due) >= 0).all() else events.take(np.argsort(due, kind="stable")))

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

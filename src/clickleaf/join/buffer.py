"""One side of the join: a source's partitions, read so that the events due by a given time are all in hand."""

import msgspec
import numpy as np

from clickleaf.join.event_format import NO_IMPRESSION
from clickleaf.join.events import Events
from clickleaf.join.watermark import PartitionCursor, latest_of


class EventBuffer[Kind: Events](msgspec.Struct):
    cursors: dict[str, PartitionCursor] = msgspec.field(default={}, name="lanes")
    buffered: list[Kind] = []
    """Events read but not yet due, each part in the order in which they are."""

    def put(self, cursor: PartitionCursor, events: Kind, disorder: float) -> None:
        due = events.due = cursor.arrive(events.due, events.slot == NO_IMPRESSION, disorder)
        self.buffered.append(events if (np.diff(due) >= 0).all() else events.take(np.argsort(due, kind="stable")))

    def latest(self) -> float | None:
        return latest_of(cursor.latest for cursor in self.cursors.values())

    @property
    def has_delivered(self) -> bool:
        return any(cursor.recent for cursor in self.cursors.values())

    def next_due(self) -> float:
        return min((float(events.due[0]) for events in self.buffered), default=np.inf)

    def before(self, moment: float) -> Kind | None:
        parts = [events.take(early) for events in self.buffered if (early := events.time < moment).any()]
        return parts[0].concatenate(parts) if parts else None

    def rewind(self, latest: float) -> None:
        """No event counts as late any more, and no partition as having got past `latest`."""
        self.buffered = [events.take(np.argsort(events.time, kind="stable")) for events in self.buffered]
        for events in self.buffered:
            events.due = events.time
        for cursor in self.cursors.values():
            if (cursor.latest or latest) > latest:
                cursor.move_to(latest)

    def take(self, now: float) -> Kind | None:
        """Events due before `now`, by time, and within a time by key: the order of polls leaves no trace."""
        due, rest = [], []
        for events in self.buffered:
            cut = int(np.searchsorted(events.due, now))
            due += [events.view(0, cut)] if cut else []
            rest += [events.view(cut, len(events))] if cut < len(events) else []
        self.buffered = rest
        if not due:
            return None
        events = due[0].concatenate(due)
        return events.take(np.lexsort((events.key, events.time)))

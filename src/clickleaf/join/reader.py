"""Reading two sources in step, the lagging partition first."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from clickleaf.data.parsing.chunk import Chunk, require_columns
from clickleaf.data.schema import Schema
from clickleaf.join.buffer import EventBuffer
from clickleaf.join.event_format import (
    FAR_AHEAD,
    HEARTBEAT,
    LONG_RUN,
    NO_IMPRESSION,
    REQUEST,
    TIME,
    EventFormat,
    has_events,
)
from clickleaf.join.events import Events, parse_clicks
from clickleaf.join.intake import convert_or_set_aside, event_format, first_readable, misdated
from clickleaf.join.transports.base import EventBatch, EventSource, GapError, TableEvents, UnreadableError
from clickleaf.join.watermark import PartitionCursor, latest_of
from clickleaf.join.windowed import WindowedJoin
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError

Convert = Callable[[EventBatch, EventFormat], Events]

_ENOUGH_EVENTS = 20
_FORGOTTEN_FILES = 1000  # positions in files that are gone are kept this long, in case they come back
_QUIET_SECONDS = 5.0  # of the wall clock; a server sends ten heartbeats in that time


class Gap(NamedTuple):
    reason: str
    clicks_lost: tuple[float, float] | None
    """Between these times."""


@dataclass
class _Side:
    source: EventSource
    buffer: EventBuffer[Any]
    convert: Convert
    names: list[str] = field(default_factory=list)
    finished: set[str] = field(default_factory=set)
    """The partitions that have no more for now."""
    unreadable: dict[str, InputError] = field(default_factory=dict)
    """Left unread until another partition shows that the source is not just misconfigured."""
    gaps: dict[str, tuple[str, float | None]] = field(default_factory=dict)
    """With the last time before each, until an event after it is read."""

    def list_partitions(self) -> None:
        self.names, self.finished, cursors = self.source.partitions(), set(), self.buffer.cursors
        if len(cursors) > len(self.names) + _FORGOTTEN_FILES:
            self.buffer.cursors = {name: cursors[name] for name in self.names if name in cursors}
        for name in self.names:
            self.buffer.cursors.setdefault(name, PartitionCursor())

    def watermark(self, name: str) -> float:
        return -np.inf if (reached := self.buffer.cursors[name].watermark) is None else reached

    def first_polls(self) -> Iterator[EventBatch | None]:
        for name in self.source.partitions():
            with suppress(UnreadableError, GapError):
                yield self.source.poll(name, self.buffer.cursors.get(name, PartitionCursor()).position)[0]


class Reader:
    def __init__(
        self,
        joiner: WindowedJoin[Any, Any],
        sources: Sequence[EventSource],
        schema: Callable[[], Schema],
        convert: Convert,
        until_end: bool = False,
        complete: bool = False,
    ) -> None:
        """The sources are of impressions, which `convert` takes, and of clicks unless the rows come joined.

        `until_end` reads them as they stand, and `complete` says that they will never get more.
        """
        self.joiner, self._schema, self._until_end, self._complete = joiner, schema, until_end, until_end and complete
        sides = zip(sources, (joiner.impressions, joiner.clicks), (convert, self._clicks), strict=False)
        self._sides = [_Side(*side) for side in sides]
        self.dead_letters: list[bytes] = []
        self.gaps: list[Gap] = []
        self.caught_up, self.awaits_key, self._clicks_stale = True, False, False
        self._started = self._listed_at = time.monotonic()
        self._appeared: dict[str, float] | None = None
        """When each partition of impressions was first listed, by the wall clock."""
        self._delivered: dict[str, float] = {}
        """When each last gave an event that was not late."""

    def _clicks(self, polled: EventBatch, form: EventFormat) -> Events:
        return parse_clicks(polled.chunk(), form, self._schema())

    def next_step(self) -> float | None:
        """The next step's time, once every event due before it is in hand. None if there is none for now.

        A partition stops holding time back only when it has been reached and has no more: clicks are asked last,
        so that none can have been written unseen before an impression that was read.
        """
        if self.caught_up or time.monotonic() > self._listed_at + _QUIET_SECONDS:
            self._list_partitions()
        self.caught_up, self.awaits_key, disorder = False, False, self.joiner.settings.disorder
        while True:
            target = self.joiner.next_boundary()
            lagging = [
                (side.watermark(name), number, name)
                for number, side in enumerate(self._sides)
                for name in side.names
                if name not in side.finished and side.watermark(name) - disorder < target
            ]
            if lagging:
                self._poll(self._sides[min(lagging)[1]], min(lagging)[2])
            elif self._clicks_stale and any(side.finished or not side.names for side in self._sides[1:]):
                self._list_clicks()
            else:
                self._require_readable()
                self.caught_up = not self._shown_until() - disorder >= target
                return None if self.caught_up else target

    def _list_partitions(self) -> None:
        self._sides[0].list_partitions()
        self._list_clicks()
        self._listed_at = time.monotonic()
        first = -np.inf if self._appeared is None else self._listed_at
        self._appeared = {name: (self._appeared or {}).get(name, first) for name in self._sides[0].names}

    def _list_clicks(self) -> None:
        for side in self._sides[1:]:
            side.list_partitions()
        self._clicks_stale = False

    def _require_readable(self) -> None:
        for side in self._sides:
            strict = side is self._sides[0] or not side.source.open_ended
            if side.unreadable and strict and not side.buffer.has_delivered:
                raise next(iter(side.unreadable.values()))

    def _shown_until(self) -> float:
        """Only impressions move time on: clicks that ran ahead would make delayed impressions late.

        A file of them may land before that of their clicks. For one window, it moves time no further than they have.
        And a server that is still writing holds time back to its own clock, against one whose clock is ahead.
        """
        joiner, shown, now = self.joiner, self._sides[0], time.monotonic()
        settled_before = np.inf if joiner.settings.joined else now - joiner.settings.window
        reached = [(shown.watermark(name), at) for name, at in (self._appeared or {}).items()]
        settled = max((mark for mark, at in reached if at <= settled_before), default=-np.inf)
        furthest = max((mark for mark, _ in reached), default=-np.inf)
        until = settled if furthest == settled else max(settled, min(furthest, joiner.clicks.latest() or -np.inf))
        if self._until_end:
            return until
        earliest = -np.inf if joiner.now is None else joiner.now
        if abs(furthest - time.time()) < FAR_AHEAD:  # then it is a clock far behind that is wrong
            earliest = max(earliest, furthest - FAR_AHEAD)
        quiet = ((shown.watermark(name), now - self._delivered.get(name, self._started)) for name in shown.names)
        writing = [mark + seconds for mark, seconds in quiet if seconds < _QUIET_SECONDS and mark > earliest]
        return min([until, *(mark + joiner.settings.disorder for mark in writing)])

    def overtaken(self) -> tuple[float, float] | None:
        """The first and last time of many impressions that are all late: it was the time that was wrong.

        Nothing else may have come for a while, or with `until_end` in this whole run.
        """
        joiner, last = self.joiner, max(self._delivered.values(), default=self._started)
        quiet = (
            not self._delivered
            if self._until_end
            else time.monotonic() - last > _QUIET_SECONDS + joiner.settings.disorder
        )
        if joiner.now is None or joiner.settings.joined or not quiet:
            return None
        if not (events := joiner.impressions.before(joiner.now - joiner.settings.window)):
            return None
        late = events.time[~joiner.hash_queue.may_repeat(events.key, events.time) | (events.slot == NO_IMPRESSION)]
        late = late[late > late.max(initial=-np.inf) - joiner.hash_queue.horizon]
        enough = len(late) >= LONG_RUN or (len(late) >= _ENOUGH_EVENTS and np.ptp(late) > joiner.settings.window)
        return (float(late.min()), float(late.max())) if enough else None

    def newest(self) -> float | None:
        """The time of the last impression in the source, whether or not it has been read."""
        shown, form = self._sides[0], self.joiner.form
        unread = [] if self.caught_up else [name for name in shown.names if name not in shown.finished]
        polled = shown.source.newest(max(unread, key=shown.watermark)) if unread else None
        times = (
            convert_or_set_aside(polled, lambda p: form.times(p.chunk()), lambda *_: None) if polled and form else []
        )
        return latest_of([shown.buffer.latest(), *(float(np.median(part)) for part in times)])

    def _poll(self, side: _Side, name: str) -> None:
        cursor, polled = side.buffer.cursors[name], None
        try:
            if name not in side.unreadable:
                polled, position = side.source.poll(name, cursor.position)
                if polled and not self._put(side, name, polled):
                    polled, position = None, cursor.position
                cursor.position = position
        except GapError as gap:
            progress.note(f"{gap} Going on from what is left.")
            side.gaps[name], cursor.position = (str(gap), cursor.latest), gap.resume
            self.gaps.append(Gap(str(gap), None))
            return
        except UnreadableError as error:
            if side.buffer.has_delivered:
                self._set_aside(side, name, error)
                cursor.position = error.resume or position
            else:
                side.unreadable[name] = error
            polled = None
        if polled is None:
            side.finished.add(name)
        self._clicks_stale |= polled is not None and side is self._sides[0]

    def _put(self, side: _Side, name: str, polled: EventBatch) -> bool:
        """False if these events cannot be read yet."""
        joiner, untried = self.joiner, not side.buffer.has_delivered
        if untried or isinstance(polled, TableEvents):
            self._require_columns(side, polled.chunk() if isinstance(polled, TableEvents) else first_readable(polled))
        if joiner.form is None and not self._settle_format(side, polled):
            self.awaits_key = True
            return False
        form, failed = joiner.form or EventFormat((REQUEST,), (TIME,)), []
        batches = convert_or_set_aside(polled, lambda part: side.convert(part, form), lambda *pair: failed.append(pair))
        if untried and not batches and len(failed) >= _ENOUGH_EVENTS:
            raise UnreadableError(f"None of the first {len(failed):,} events can be read. {failed[0][1]}", [])
        for event, error in failed:
            self._set_aside(side, event.text(), error)
        for events in filter(len, batches):
            self._buffer(side, name, events)
        if side.buffer.has_delivered:
            side.finished, side.unreadable = side.finished - side.unreadable.keys(), {}
        return True

    def _settle_format(self, side: _Side, polled: EventBatch) -> bool:
        """Heartbeats and malformed events need none."""
        shown, *clicked = ([polled] if other is side else other.first_polls() for other in self._sides)
        settings, config = self.joiner.settings, self._schema().config
        self.joiner.form = event_format(shown, clicked[0] if clicked else None, settings, config)
        if self.joiner.form is None and self._complete:
            self.joiner.form = event_format(self._sides[0].first_polls(), None, settings, config)
        sample, key = first_readable(polled), (settings.key or (REQUEST,))[:1]
        return bool(self.joiner.form) or not (sample and has_events(sample) and sample.find(key))

    def _buffer(self, side: _Side, name: str, events: Events) -> None:
        joiner, cursor, wall = self.joiner, side.buffer.cursors[name], time.time()
        if (wrong := misdated(events.time, joiner.end(), wall)).any():
            joiner.misdated_events += int(wrong.sum())
            if not (events := events.take(~wrong)):
                return
        first, last = float(events.time.min()), float(events.time.max())
        reason, before = side.gaps.pop(name, ("", None))
        if before is not None and before < first and side is not self._sides[0]:
            self.gaps.append(Gap(reason, (before, first)))
        if side is self._sides[0] and last >= (joiner.now or last) - joiner.settings.window:
            self._delivered[name] = time.monotonic()
        side.buffer.put(cursor, events, joiner.settings.disorder)
        if abs(last - wall) < _QUIET_SECONDS and (cursor.watermark or wall) < wall - FAR_AHEAD:
            cursor.move_to(last)  # a clock far behind had the first word

    def _set_aside(self, side: _Side, event: str, error: InputError) -> None:
        letter = {"source": side.source.name, "reason": str(error), "event": event[:10_000]}
        self.dead_letters.append(msgspec.json.encode(letter) + b"\n")
        self.joiner.dead_letters += 1

    def _require_columns(self, side: _Side, sample: Chunk | None) -> None:
        """A table that lacks a column, or a source that does so from its start, is wrong as a whole."""
        if sample is None or sample.rows < _ENOUGH_EVENTS * sample.may_lack_columns or sample.find([HEARTBEAT]):
            return
        schema, settings = self._schema(), self.joiner.settings
        wanted = [(settings.key or (REQUEST,))[:1], tuple(filter(None, (settings.time, schema.config.time, TIME)))]
        if side is self._sides[0] and not side.buffer.has_delivered:
            wanted += [("click",)] * settings.joined + list(map(schema.spellings, schema.required_features))
        try:
            require_columns(sample.source, wanted, sample.columns)
        except InputError as error:
            raise UnreadableError(str(error), []) from None

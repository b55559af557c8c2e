"""Reading two sources in step, the lagging partition first."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.config.training import Config
from clickleaf.data.parsing.chunk import Chunk, require_columns
from clickleaf.data.schema import Schema
from clickleaf.join.buffer import EventBuffer
from clickleaf.join.event_format import HEARTBEAT, REQUEST, TIME, EventFormat, default_key, has_events
from clickleaf.join.events import Events, event_fields
from clickleaf.join.transports.base import EventBatch, EventSource
from clickleaf.join.watermark import PartitionCursor
from clickleaf.join.windowed import WindowedJoin
from clickleaf.runtime.errors import InputError

Convert = Callable[[EventBatch, EventFormat], Events]
Converted = TypeVar("Converted")

_OPENING_EVENTS, _ENOUGH_EVENTS = 500, 20
_FORGOTTEN_FILES = 1000  # positions in files that are gone are kept this long, in case they come back


class Reader:
    def __init__(
        self,
        joiner: WindowedJoin[Any, Any],
        sources: Sequence[EventSource],
        schema: Callable[[], Schema],
        convert: Convert,
    ) -> None:
        """The sources are of impressions, which `convert` takes, and of clicks unless the rows come joined."""
        self.joiner, self._schema = joiner, schema
        self.sides = list(zip(sources, (joiner.impressions, joiner.clicks), (convert, _clicks), strict=False))
        self.dead_letters: list[bytes] = []
        self.caught_up = False
        self._partitions: list[list[str]] | None = None
        self._finished: set[tuple[int, str]] = set()
        self._appeared: dict[str, float] = {}
        """When each partition of impressions was first listed, by the wall clock."""

    def next_step(self) -> float | None:
        """The next step's time, once every event due before it is in hand. None if there is none for now.

        A partition stops holding time back only when it has been reached and has no more: clicks are asked last,
        so that none can have been written unseen before an impression that was read.
        """
        disorder = self.joiner.settings.disorder
        if self._partitions is None or self.caught_up:
            now = -np.inf if self._partitions is None else time.monotonic()
            self._partitions, self._finished = [source.partitions() for source, _, _ in self.sides], set()
            self._appeared = {name: self._appeared.get(name, now) for name in self._partitions[0]}
            for (_, buffer, _), names in zip(self.sides, self._partitions, strict=True):
                gone = len(buffer.cursors) > len(names) + _FORGOTTEN_FILES
                buffer.cursors = (
                    {name: cursor for name, cursor in buffer.cursors.items() if name in names}
                    if gone
                    else buffer.cursors
                )
        self.caught_up = False
        while True:
            cursors = [
                (side, name, self.sides[side][1].cursors.setdefault(name, PartitionCursor()))
                for side, names in enumerate(self._partitions)
                for name in names
            ]
            target = self.joiner.next_boundary()
            lagging = [
                entry
                for entry in cursors
                if entry[:2] not in self._finished and not _watermark(entry[2]) - disorder >= target
            ]
            if not lagging:
                self.caught_up = not self._shown_until() - disorder >= target
                return None if self.caught_up else target
            side, name, cursor = min(lagging, key=lambda entry: (_watermark(entry[2]), entry[0]))
            if not self._poll(side, name, cursor):
                self._finished.add((side, name))
            elif side == 0:
                self._partitions[1:] = [source.partitions() for source, _, _ in self.sides[1:]]
                self._finished = {entry for entry in self._finished if entry[0] == 0}

    def _shown_until(self) -> float:
        """Only impressions move time on: clicks that ran ahead would make delayed impressions late.

        A file of them may land before that of their clicks. For one window, it moves time no further than they have.
        """
        joiner = self.joiner
        settled_before = np.inf if joiner.settings.joined else time.monotonic() - joiner.settings.window
        reached = [(_watermark(joiner.impressions.cursors[name]), at) for name, at in self._appeared.items()]
        settled = max((shown for shown, at in reached if at <= settled_before), default=-np.inf)
        furthest = max((shown for shown, _ in reached), default=-np.inf)
        return settled if furthest == settled else max(settled, min(furthest, joiner.clicks.latest() or -np.inf))

    def _poll(self, side: int, name: str, cursor: PartitionCursor) -> bool:
        source, buffer, convert = self.sides[side]
        polled, position = source.poll(name, cursor.position)
        if polled is not None:
            self._put(buffer, cursor, polled, convert, source.name)
        cursor.position = position
        return polled is not None

    def _put(
        self, buffer: EventBuffer[Any], cursor: PartitionCursor, polled: EventBatch, convert: Convert, source: str
    ) -> None:
        joiner, of_impressions = self.joiner, buffer is self.joiner.impressions
        if joiner.form is None:
            others = [] if joiner.settings.key else [s for s, side, _ in self.sides if side is not buffer]
            firsts = (other.poll(name, [])[0] for other in others for name in other.partitions()[:8])
            joiner.form = event_format([polled, *firsts], joiner.settings, self._schema().config)
        form = joiner.form or EventFormat((REQUEST,), (TIME,))

        untried, failed = not buffer.has_delivered, []
        if untried and of_impressions:
            self._require_columns(_first_readable(polled), form)
        batches = convert_or_set_aside(polled, lambda part: convert(part, form), lambda *pair: failed.append(pair))
        if untried and not batches and len(failed) >= _ENOUGH_EVENTS:  # it is misconfigured, not malformed
            raise InputError(f"None of the first {len(failed):,} events can be read. {failed[0][1]}")
        for event, error in failed:
            letter = {"source": source, "reason": str(error), "event": event.text()[:10_000]}
            self.dead_letters.append(msgspec.json.encode(letter) + b"\n")
        joiner.dead_letters += len(failed)
        for batch in filter(len, batches):
            buffer.put(cursor, batch, joiner.settings.disorder)

    def _require_columns(self, sample: Chunk | None, form: EventFormat) -> None:
        """A source that lacks a column from the start is misconfigured, not malformed."""
        if sample is None or sample.rows < _ENOUGH_EVENTS * sample.may_lack_columns or sample.find([HEARTBEAT]):
            return
        schema, label = self._schema(), [("click",)] * self.joiner.settings.joined
        wanted = (form.key[:1], form.time, *label, *map(schema.spellings, schema.required_features))
        require_columns(sample.source, wanted, sample.columns)


def event_format(polls: Sequence[EventBatch | None], settings: StreamSettings, config: Config) -> EventFormat | None:
    """None unless the first poll has a readable event that is no heartbeat."""
    samples = list(map(_first_readable, polls))
    if not samples[0] or not has_events(samples[0]):
        return None
    times = tuple(dict.fromkeys(filter(None, (settings.time, config.time, TIME))))
    spelled = config.time_format if not config.time or samples[0].find([config.time]) else None
    return EventFormat(
        settings.key or default_key(filter(None, samples)), times, config.timezone, settings.time_format or spelled
    )


def _clicks(polled: EventBatch, form: EventFormat) -> Events:
    return Events(*event_fields(polled.chunk(), form))


def _watermark(cursor: PartitionCursor) -> float:
    return -np.inf if cursor.watermark is None else cursor.watermark


def _first_readable(polled: EventBatch | None) -> Chunk | None:
    chunks = (
        convert_or_set_aside(polled.part(0, min(len(polled), _OPENING_EVENTS)), lambda p: p.chunk(), lambda *_: None)
        if polled
        else []
    )
    return max(chunks, key=len, default=None)


def convert_or_set_aside(
    polled: EventBatch, convert: Callable[[EventBatch], Converted], set_aside: Callable[[EventBatch, InputError], None]
) -> list[Converted]:
    """Halve a batch that has a malformed event until that event stands alone."""
    try:
        return [convert(polled)] if len(polled) else []
    except InputError as error:
        if len(polled) == 1:
            set_aside(polled, error)
            return []
    halves = polled.part(0, len(polled) // 2), polled.part(len(polled) // 2, len(polled))
    return [batch for half in halves for batch in convert_or_set_aside(half, convert, set_aside)]

"""Reading two sources in step, the lagging partition first."""

import time
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from clickleaf.config import Config
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Chunk, require_columns
from clickleaf.data.schema import Schema
from clickleaf.errors import InputError
from clickleaf.stream.conversion import keyed
from clickleaf.stream.events import HEARTBEAT, REQUEST, TIME, EventFormat, default_key, has_events
from clickleaf.stream.inlet import Inlet, Lane, convert_or_set_aside
from clickleaf.stream.joining import Joining
from clickleaf.stream.settings import Settings
from clickleaf.stream.sources.base import Parcel, Source

Convert = Callable[[Parcel, EventFormat], Batch]

_OPENING_EVENTS, _TELLING = 500, 20
_FORGOTTEN_FILES = 1000  # positions in files that are gone are kept this long, in case they come back


class Reader:
    def __init__(
        self, joining: Joining, sources: Sequence[Source], schema: Callable[[], Schema], convert: Convert
    ) -> None:
        """The sources are of impressions, which `convert` takes, and of clicks unless the rows come joined."""
        self.joining, self._schema = joining, schema
        self.sides = list(zip(sources, (joining.impressions, joining.clicks), (convert, _clicks), strict=False))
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
        disorder = self.joining.settings.disorder
        if self._partitions is None or self.caught_up:
            now = -np.inf if self._partitions is None else time.monotonic()
            self._partitions, self._finished = [source.partitions() for source, _, _ in self.sides], set()
            self._appeared = {name: self._appeared.get(name, now) for name in self._partitions[0]}
            for (_, inlet, _), names in zip(self.sides, self._partitions, strict=True):
                gone = len(inlet.lanes) > len(names) + _FORGOTTEN_FILES
                inlet.lanes = (
                    {name: lane for name, lane in inlet.lanes.items() if name in names} if gone else inlet.lanes
                )
        self.caught_up = False
        while True:
            lanes = [
                (side, name, self.sides[side][1].lanes.setdefault(name, Lane()))
                for side, names in enumerate(self._partitions)
                for name in names
            ]
            target = self.joining.next_boundary()
            lagging = [
                entry
                for entry in lanes
                if entry[:2] not in self._finished and not _reached(entry[2]) - disorder >= target
            ]
            if not lagging:
                self.caught_up = not self._shown_until() - disorder >= target
                return None if self.caught_up else target
            side, name, lane = min(lagging, key=lambda entry: (_reached(entry[2]), entry[0]))
            if not self._poll(side, name, lane):
                self._finished.add((side, name))
            elif side == 0:
                self._partitions[1:] = [source.partitions() for source, _, _ in self.sides[1:]]
                self._finished = {entry for entry in self._finished if entry[0] == 0}

    def _shown_until(self) -> float:
        """Only impressions move time on: clicks that ran ahead would make delayed impressions late.

        A file of them may land before that of their clicks. For one window, it moves time no further than they have.
        """
        joining = self.joining
        settled_before = np.inf if joining.settings.joined else time.monotonic() - joining.settings.window
        reached = [(_reached(joining.impressions.lanes[name]), at) for name, at in self._appeared.items()]
        settled = max((shown for shown, at in reached if at <= settled_before), default=-np.inf)
        furthest = max((shown for shown, _ in reached), default=-np.inf)
        return settled if furthest == settled else max(settled, min(furthest, joining.clicks.latest() or -np.inf))

    def _poll(self, side: int, name: str, lane: Lane) -> bool:
        source, inlet, convert = self.sides[side]
        parcel, position = source.poll(name, lane.position)
        if parcel is not None:
            self._put(inlet, lane, parcel, convert, source.name)
        lane.position = position
        return parcel is not None

    def _put(self, inlet: Inlet, lane: Lane, parcel: Parcel, convert: Convert, source: str) -> None:
        joining, of_impressions = self.joining, inlet is self.joining.impressions
        if joining.events is None:
            others = [] if joining.settings.key else [s for s, side, _ in self.sides if side is not inlet]
            firsts = (other.poll(name, [])[0] for other in others for name in other.partitions()[:8])
            joining.events = event_format([parcel, *firsts], joining.settings, self._schema().config)
        events = joining.events or EventFormat((REQUEST,), (TIME,))

        untried, failed = not inlet.has_delivered, []
        if untried and of_impressions:
            self._require_columns(_first_readable(parcel), events)
        batches = convert_or_set_aside(parcel, lambda part: convert(part, events), lambda *pair: failed.append(pair))
        if untried and not batches and len(failed) >= _TELLING:  # it is misconfigured, not malformed
            raise InputError(f"None of the first {len(failed):,} events can be read. {failed[0][1]}")
        for event, error in failed:
            letter = {"source": source, "reason": str(error), "event": event.text()[:10_000]}
            self.dead_letters.append(msgspec.json.encode(letter) + b"\n")
        joining.dead_letters += len(failed)
        for batch in filter(len, batches):
            inlet.put(lane, batch, joining.settings.disorder)

    def _require_columns(self, sample: Chunk | None, events: EventFormat) -> None:
        """A source that lacks a column from the start is misconfigured, not malformed."""
        if sample is None or sample.rows < _TELLING * sample.may_lack_columns or sample.find([HEARTBEAT]):
            return
        schema, label = self._schema(), [("click",)] * self.joining.settings.joined
        wanted = (events.key[:1], events.time, *label, *map(schema.spellings, schema.required_features))
        require_columns(sample.source, wanted, sample.columns)


def event_format(parcels: Sequence[Parcel | None], settings: Settings, config: Config) -> EventFormat | None:
    """None unless the first parcel has a readable event that is no heartbeat."""
    samples = list(map(_first_readable, parcels))
    if not samples[0] or not has_events(samples[0]):
        return None
    times = tuple(dict.fromkeys(filter(None, (settings.time, config.time, TIME))))
    spelled = config.time_format if not config.time or samples[0].find([config.time]) else None
    return EventFormat(
        settings.key or default_key(filter(None, samples)), times, config.timezone, settings.time_format or spelled
    )


def _clicks(parcel: Parcel, events: EventFormat) -> Batch:
    return keyed(parcel.chunk(), events)


def _reached(lane: Lane) -> float:
    return -np.inf if lane.reached is None else lane.reached


def _first_readable(parcel: Parcel | None) -> Chunk | None:
    chunks = (
        convert_or_set_aside(parcel.part(0, min(len(parcel), _OPENING_EVENTS)), lambda p: p.chunk(), lambda *_: None)
        if parcel
        else []
    )
    return max(chunks, key=len, default=None)

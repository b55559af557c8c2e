"""Reading two sources in step, the lagging partition first."""

from collections.abc import Callable

import msgspec
import numpy as np

from clickleaf.config import Config
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Chunk, fixed_width, is_list, nulls
from clickleaf.data.numbers import read_numbers
from clickleaf.data.schema import Schema
from clickleaf.errors import InputError, suggest
from clickleaf.metrics import logit
from clickleaf.stream.events import HEARTBEAT, REQUEST, TIME, EventFormat, default_key
from clickleaf.stream.inlet import Inlet, Lane, convert_or_set_aside
from clickleaf.stream.loop import Loop
from clickleaf.stream.sources.base import Parcel, Source
from clickleaf.stream.trainer import SERVED

LOGGED_P, READINGS = "logged_p", "history_readings"
_MOST_DEAD_LETTER_BYTES = 100 << 20
_FORGOTTEN_FILES = 1000  # positions in files that are gone are kept this long, in case they come back
_NO_COLUMNS = Schema(Config(), [])


class Reader:
    def __init__(self, loop: Loop, impressions: Source, clicks: Source) -> None:
        self.loop = loop
        self.sides = ((impressions, loop.impressions, self._impressions), (clicks, loop.clicks, self._clicks))
        self.dead_letters: list[bytes] = []
        self.caught_up = False
        self._partitions: list[list[str]] | None = None
        self._finished: set[tuple[int, str]] = set()

    def next_step(self) -> float | None:
        """The next step's time, once every event due before it is in hand. None if there is none for now.

        A partition stops holding time back only when it has been reached and has no more: clicks are asked last,
        so that none can have been written unseen before an impression that was read.
        """
        disorder = self.loop.settings.disorder
        if self._partitions is None or self.caught_up:
            self._partitions, self._finished = [source.partitions() for source, _, _ in self.sides], set()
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
            target = self.next_boundary()
            lagging = [
                entry
                for entry in lanes
                if entry[:2] not in self._finished and not _reached(entry[2]) - disorder >= target
            ]
            if not lagging:
                # Only impressions move time on: clicks that ran ahead would make delayed impressions late.
                shown = max((_reached(lane) for side, _, lane in lanes if side == 0), default=-np.inf)
                self.caught_up = not shown - disorder >= target
                return None if self.caught_up else target
            side, name, lane = min(lagging, key=lambda entry: (_reached(entry[2]), entry[0]))
            if not self._poll(side, name, lane):
                self._finished.add((side, name))
            elif side == 0:
                self._partitions[1] = self.sides[1][0].partitions()
                self._finished = {entry for entry in self._finished if entry[0] == 0}

    def next_boundary(self) -> float:
        """The first multiple of the interval by which anything can have happened."""
        loop, interval = self.loop, self.loop.settings.interval
        closing = loop.waiting[0].time[0] + loop.settings.window if loop.waiting else np.inf
        soonest = min(loop.impressions.next_due(), loop.clicks.next_due(), closing)
        soonest = max(soonest, -np.inf if loop.now is None else loop.now + 1e-4)
        return float((soonest // interval + 1) * interval) if soonest < np.inf else np.inf

    def end(self) -> float | None:
        lanes = (*self.loop.impressions.lanes.values(), *self.loop.clicks.lanes.values())
        return max((lane.latest for lane in lanes if lane.latest is not None), default=None)

    def _poll(self, side: int, name: str, lane: Lane) -> bool:
        source, inlet, convert = self.sides[side]
        parcel, position = source.poll(name, lane.position)
        if parcel is not None:
            self._put(inlet, lane, parcel, convert, source.name)
        lane.position = position
        return parcel is not None

    def _put(self, inlet: Inlet, lane: Lane, parcel: Parcel, convert: Callable[[Chunk], Batch], source: str) -> None:
        loop, letters = self.loop, []
        if loop.events is None and (sample := _first_readable(parcel)):
            loop.events = self._event_format(sample, inlet is loop.impressions)

        def set_aside(event: Parcel, error: InputError) -> None:
            letter = {"source": source, "reason": str(error), "event": event.text()[:10_000]}
            letters.append(msgspec.json.encode(letter) + b"\n")

        if inlet is loop.impressions and not loop.joiner.size and not inlet.buffered:
            self._require_columns(_first_readable(parcel))
        for batch in convert_or_set_aside(parcel, lambda part: convert(part.chunk()), set_aside):
            inlet.put(lane, batch, loop.settings.disorder)
        loop.dead_letters += len(letters)
        self.dead_letters += letters if loop.dead_letter_bytes < _MOST_DEAD_LETTER_BYTES else []

    def _event_format(self, sample: Chunk, of_impressions: bool) -> EventFormat:
        settings, config = self.loop.settings, self.loop.model.config
        samples = [sample]
        other = self.sides[of_impressions][0]
        for name in other.partitions()[:8] if not settings.key else ():
            samples += filter(None, [_first_readable(other.poll(name, [])[0])])
        times = tuple(dict.fromkeys(filter(None, (settings.time, config.time, TIME))))
        spelled = config.time_format if config.time and sample.find([config.time]) else None
        return EventFormat(settings.key or default_key(samples), times, config.timezone, spelled)

    def _require_columns(self, sample: Chunk | None) -> None:
        """A source that lacks a column from the start is misconfigured, not malformed."""
        schema, events = self.loop.model.schema, self.loop.events
        if sample is None or events is None or sample.rows < 20 * sample.may_lack_columns or sample.find([HEARTBEAT]):
            return
        wanted = [schema.spellings(name) for name in schema.needed(labelled=False) if name != schema.config.time]
        for spellings in (events.key[:1] or (REQUEST,), events.time, *wanted):
            if sample.find(spellings) is None:
                raise InputError(
                    f"{sample.source} has no column {spellings[0]!r}. {suggest(spellings[0], sample.columns)}"
                )

    def _clicks(self, chunk: Chunk) -> Batch:
        assert self.loop.events
        batch = _NO_COLUMNS.blank_batch(self.loop.events.times(chunk), np.zeros(chunk.rows))
        batch.notes = {"key": self.loop.events.keys(chunk), "slot": self.loop.events.slots(chunk)}
        return batch

    def _impressions(self, chunk: Chunk) -> Batch:
        events, model = self.loop.events, self.loop.model
        assert events
        batch = model.schema.batch(chunk, labelled=False, time=events.times(chunk))
        p = chunk.find([LOGGED_P])
        served = np.full(chunk.rows, np.nan) if p is None else logit(read_numbers(p))
        batch.notes = {
            "key": events.keys(chunk),
            "content": _digest(batch, model.schema),
            SERVED: served,
            "slot": events.slots(chunk),
        }
        if model.history:
            batch.history = _logged_readings(chunk, 1 + model.history.width)
        return batch


def _digest(batch: Batch, schema: Schema) -> np.ndarray:
    """Equal for an impression and its resent copy, whose time may differ."""
    clock = sum(bool(column.clock) for column in schema.columns[-2:])
    numbers = np.nan_to_num(batch.numbers[: len(batch.numbers) - clock]).view(np.uint64)
    return np.asarray(batch.keys[: len(batch.keys) - clock].sum(axis=0) + numbers.sum(axis=0))


def _reached(lane: Lane) -> float:
    return -np.inf if lane.reached is None else lane.reached


def _first_readable(parcel: Parcel | None) -> Chunk | None:
    chunks = (
        convert_or_set_aside(parcel.part(0, min(len(parcel), 500)), lambda p: p.chunk(), lambda *_: None)
        if parcel
        else []
    )
    return max(chunks, key=len, default=None)


def _logged_readings(chunk: Chunk, width: int) -> np.ndarray:
    """NaN for an impression that came without them, or with another model's."""
    readings = np.full((chunk.rows, width), np.nan, np.float32)
    cells = chunk.find([READINGS])
    if cells is not None and is_list(cells.array):
        lengths = np.where(nulls(cells.array), 0, fixed_width(cells.array.value_lengths(), np.int64))
        values = np.empty(int(lengths.sum()))
        read_numbers(type(cells)(READINGS, cells.array.flatten(), lambda _: chunk.locate(0)), values)
        readings[lengths == width] = np.nan_to_num(values[np.repeat(lengths == width, lengths)]).reshape(-1, width)
    return np.ascontiguousarray(readings.T)

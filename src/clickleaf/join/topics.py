"""One of several joiners that share two Kafka topics' partitions, and write joined rows to a third.

A joiner has no state of its own. Whoever is given a partition reads it again from a horizon before the last step
that was sent, which the consumer group keeps, and sends the steps after that.
"""

import threading
import time
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from typing import Any

import msgspec
import numpy as np
from confluent_kafka import Consumer, KafkaException, TopicPartition

from clickleaf.config.streaming import StreamSettings
from clickleaf.config.training import Config, configure
from clickleaf.data.readers.json_lines import rows_of
from clickleaf.data.schema import Schema
from clickleaf.join import joined_rows
from clickleaf.join.coverage import DelaySample, SampledRows
from clickleaf.join.event_format import EventFormat, has_events
from clickleaf.join.events import RawImpressions, event_fields
from clickleaf.join.hash_queue import Counts
from clickleaf.join.intake import convert_or_set_aside, event_format
from clickleaf.join.raw_segments import RawSegments
from clickleaf.join.reader import Reader
from clickleaf.join.transports.base import Decoder, EventBatch, Messages, Position, SourceDownError
from clickleaf.join.transports.kafka import Kafka
from clickleaf.join.transports.kafka_client import client_settings
from clickleaf.join.transports.kafka_writers import OrderedWriter
from clickleaf.join.watermark import PartitionCursor
from clickleaf.join.windowed import WindowedJoin
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError

_IDLE_SECONDS, _OUTAGE_SECONDS, _TURN_SECONDS, _CHECK_SECONDS = 0.1, 2.0, 0.5, 60.0
_MARKS_PER_HORIZON = 20
_COMPARED_EVENTS, _MISPLACED_SHARE, _WORRYING_ORPHANS = 5000, 0.2, 0.3


class _Progress(msgspec.Struct):
    """What the consumer group keeps beside a partition's offset."""

    window: float
    interval: float
    sent_until: float | None = None
    replay_from: tuple[Position, Position] = ([], [])


class _Share:
    """One partition of both topics."""

    def __init__(
        self, number: int, sources: list[Kafka], settings: StreamSettings, config: Config, done: _Progress
    ) -> None:
        if (done.window, done.interval) != (settings.window, settings.interval):
            raise InputError(
                "--window and --interval must stay as they were. To change them, name another --out topic."
            )
        self.number, self.done, self.unsaved = number, done, False
        self.joiner = WindowedJoin[RawImpressions, RawImpressions].empty(settings)
        self.cursors = list(map(PartitionCursor, done.replay_from))
        self.joiner.impressions.cursors[str(number)], self.joiner.clicks.cursors[str(number)] = self.cursors
        self._marks = [deque([(-np.inf, position)]) for position in done.replay_from]
        self._sources = [source.only(str(number), steps=_MARKS_PER_HORIZON) for source in sources]
        self.reader = Reader(self.joiner, self._sources, lambda: Schema(config, []), self._as_they_came)
        self._sample = DelaySample()
        self._segments: RawSegments | None = None

    def step(self, now: float) -> list[bytes]:
        joiner = self.joiner
        _require_room(joiner)
        if admitted := joiner.take_in(now):
            joiner.waiting.append(admitted)
        released, coverages = joiner.release(now), np.empty(0)
        if released:
            rows = released.impressions
            coverages = self._sample.coverages(rows.codes, joiner.coverage)
            self._sample.add(
                SampledRows(rows.key, rows.time, released.delays, rows.codes), joiner.hash_queue.remembered_share
            )
        self._sample.add_late(joiner.late)
        self._sample.refit(now, joiner.settings, joiner.delays)
        self._mark(now - joiner.hash_queue.horizon - 3 * joiner.settings.window - joiner.settings.disorder)
        if self.done.sent_until is not None and now <= self.done.sent_until:
            joiner.hash_queue.counts = Counts()
            return []
        self.done.sent_until, self.unsaved = now, True
        return joined_rows.messages_of(released, now, coverages, self.number)

    def _mark(self, needed_from: float) -> None:
        for cursor, marks in zip(self.cursors, self._marks, strict=True):
            latest = cursor.latest
            if latest is not None and latest > marks[-1][0] + self.joiner.hash_queue.horizon / _MARKS_PER_HORIZON:
                marks.append((latest, cursor.position))
            while len(marks) > 1 and marks[1][0] < needed_from:
                marks.popleft()
        self.done.replay_from = self._marks[0][0][1], self._marks[1][0][1]

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def _as_they_came(self, polled: EventBatch, form: EventFormat) -> RawImpressions:
        assert isinstance(polled, Messages)
        chunk, messages = polled.chunk(), polled.as_json()
        if chunk.rows != len(messages):
            messages = [msgspec.json.encode(row) for line in messages for row in rows_of(msgspec.json.decode(line))]
        fields = *event_fields(chunk, form), form.contents(chunk), np.array(messages, object)
        if self._segments is None and has_events(chunk):
            self._segments = RawSegments.of(chunk.columns, [form.key[0], *form.time])
        return RawImpressions(*fields, (self._segments or RawSegments([], [])).codes(chunk.columns, chunk.rows))


def _require_room(joiner: WindowedJoin[RawImpressions, RawImpressions]) -> None:
    if sum(rows.nbytes for rows in joiner.waiting) > joiner.settings.memory_bytes:
        raise InputError(
            f"A partition's window needs over the {joiner.settings.memory:g} GB that --memory allows. "
            "Nothing is lost: run again with more."
        )


class TopicJoiner:
    def __init__(
        self,
        impressions: str,
        clicks: str,
        window: str,
        out: str,
        *,
        decoder: Decoder | None = None,
        timezone: str | None = None,
        time_format: str | None = None,
        **settings: Any,
    ) -> None:
        if not all(str(address).startswith("kafka://") for address in (impressions, clicks, out)):
            raise InputError("Joiners that share a stream read and write Kafka: give all three as kafka://host/topic.")
        self._addresses, self._decoder = (impressions, clicks, out), decoder
        self._config = configure(timezone=timezone, time_format=time_format)
        self._settings = StreamSettings.of(self._config, window=window, **settings)
        self._settings = msgspec.structs.replace(self._settings, late_outcomes=False)  # a joiner keeps nothing on disk
        self.stopping = threading.Event()
        self._shares: dict[int, _Share] = {}
        self._counts: list[Counts] = []
        self._assigned, self._checked_at = False, -np.inf

    def run(self, until_end: bool = False, complete: bool = False) -> dict[str, Any]:
        """Until `stopping` is set, or with `until_end` until its partitions have no more. Returns its counts."""
        with ExitStack() as stack:
            self._sources = [stack.enter_context(closing(Kafka(name, self._decoder))) for name in self._addresses[:2]]
            self._writer = stack.enter_context(closing(OrderedWriter(self._addresses[2], self.stopping)))
            self._group = stack.enter_context(closing(self._join_group()))
            stack.callback(self._keep_only, ())
            while not self.stopping.is_set():
                try:
                    self._follow_group()
                    busy = [self._turn(share, until_end, complete) for share in self._shares.values()]
                except (SourceDownError, KafkaException) as error:
                    progress.note(f"Cannot reach Kafka ({error}). Trying again in {_OUTAGE_SECONDS:g} s.")
                    self.stopping.wait(_OUTAGE_SECONDS)
                    continue
                if not any(busy) and ((until_end and self._assigned) or self.stopping.wait(_IDLE_SECONDS)):
                    break
            coverages = [share.joiner.coverage for share in self._shares.values()]
        return msgspec.structs.asdict(Counts.total(self._counts)) | {
            "click_coverage": float(np.mean(coverages or [1.0]))
        }

    def _join_group(self) -> Any:
        settings, topic = client_settings(self._addresses[0])
        defaults = {"group.id": f"clickleaf-join-{self._writer.topic.name}", "session.timeout.ms": 10_000}
        defaults |= {"topic.metadata.refresh.interval.ms": 10_000}  # so that a new partition is soon dealt out
        fixed = {"enable.auto.commit": False, "partition.assignment.strategy": "cooperative-sticky"}
        group = Consumer(defaults | settings | fixed)
        group.subscribe([topic], on_assign=lambda *_: setattr(self, "_assigned", True))
        return group

    def _follow_group(self) -> None:
        """The group only deals out partitions, so they are paused there."""
        if self._checked_at == -np.inf:
            self._check_partitioning()
        self._group.poll(0)
        given = {part.partition: part for part in self._group.assignment()}
        self._keep_only(given)
        if new := [part for number, part in given.items() if number not in self._shares]:
            self._check_partitioning()
            self._group.pause(new)
            for part in self._group.committed(new, timeout=10):
                fresh = _Progress(self._settings.window, self._settings.interval)
                done = msgspec.json.decode(part.metadata, type=_Progress) if part.metadata else fresh
                self._shares[part.partition] = _Share(part.partition, self._sources, self._settings, self._config, done)

    def _keep_only(self, numbers: Collection[int]) -> None:
        for share in [self._shares.pop(number) for number in list(self._shares) if number not in numbers]:
            self._counts.append(share.joiner.counts)
            share.close()

    def _turn(self, share: _Share, until_end: bool, complete: bool) -> bool:
        """Whether it has more to do."""
        deadline, joiner = time.monotonic() + _TURN_SECONDS, share.joiner
        while (now := share.reader.next_step() or (_last_steps(joiner, complete) if until_end else None)) is not None:
            if joiner.orphan_share > _WORRYING_ORPHANS and time.monotonic() > self._checked_at + _CHECK_SECONDS:
                self._check_partitioning()
            self._writer.write(share.number, share.step(now))
            if time.monotonic() > deadline:
                break
        for letter in share.reader.dead_letters:
            progress.note(f"Set aside: {letter.decode().rstrip()}")
        share.reader.dead_letters.clear()
        share.reader.gaps.clear()
        if share.unsaved and self._writer.flush():
            offset, done = (share.cursors[0].position or [0])[0], msgspec.json.encode(share.done).decode()
            with suppress(KafkaException):  # partitions are being dealt again; the next owner repeats a little
                self._group.commit(
                    offsets=[TopicPartition(self._sources[0].topic.name, share.number, offset, done)],
                    asynchronous=False,
                )
                share.unsaved = False
        return now is not None

    def _check_partitioning(self) -> None:
        shown, clicked = self._sources
        counts = len(shown.partitions()), len(clicked.partitions())
        if counts[0] != counts[1] and self._shares:
            raise SourceDownError(f"{shown.name} and {clicked.name} have not both gained their new partitions")
        if counts[0] != counts[1]:
            raise InputError(
                f"{shown.name} has {counts[0]} partitions and {clicked.name} has {counts[1]}, so a click would not "
                "reach the joiner that has its impression. Give both topics the same number."
            )
        recent = [[source.newest(name, _COMPARED_EVENTS) for name in source.partitions()] for source in self._sources]
        samples = [next(filter(None, polls), None) for polls in recent]
        if events := all(samples) and event_format(samples[:1], samples[1:], self._settings, self._config):
            impressions, clicks = ([_keys(polled, events) for polled in polls] for polls in recent)
            anywhere = np.isin(np.concatenate(clicks), np.concatenate(impressions)).sum()
            misplaced = anywhere - sum(np.isin(*pair).sum() for pair in zip(clicks, impressions, strict=True))
            if misplaced > 2 + _MISPLACED_SHARE * anywhere:
                raise InputError(
                    f"{shown.name} and {clicked.name} are partitioned differently: of {anywhere:,} recent clicks, "
                    f"{misplaced:,} are in another partition than their impression. Key both by {events.key[0]}, with "
                    "one partitioner: librdkafka's default is not Java's, which it calls murmur2_random."
                )
        self._checked_at = time.monotonic()


def _keys(polled: EventBatch | None, events: EventFormat) -> np.ndarray:
    parts = convert_or_set_aside(polled, lambda part: events.keys(part.chunk()), lambda *_: None) if polled else []
    return np.concatenate([np.empty(0, np.uint64), *parts])


def _last_steps(joiner: WindowedJoin[Any, Any], complete: bool) -> float | None:
    """No later event can be out of order, so time runs on to the last one: in whole steps, as a replay would."""
    end, now = joiner.end(), joiner.next_boundary()
    beyond = joiner.settings.window + joiner.settings.interval if complete else 0
    return now if end is not None and now <= end + beyond else None

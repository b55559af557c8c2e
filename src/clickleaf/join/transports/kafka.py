"""Reading a Kafka topic. Offsets live in our checkpoint, not in a consumer group."""

import copy
import time
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from clickleaf.join.transports.base import (
    MESSAGES_PER_POLL,
    NEWEST_MESSAGES,
    Decoder,
    EventBatch,
    GapError,
    Messages,
    Position,
    SourceDownError,
)
from clickleaf.join.transports.kafka_client import TIMEOUT, Topic

_FEWEST_POLLED, _FETCH_SECONDS, _LISTING_SECONDS = 100, 0.05, 2.0
_DEFAULTS = {"group.id": "clickleaf", "fetch.wait.max.ms": 100, "queued.max.messages.kbytes": 16_384}
_FIXED = {"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True}


class Kafka:
    """Where all partitions end is asked at once, when they are listed, so that an idle one costs no round trip."""

    open_ended = False

    def __init__(self, address: str, decoder: Decoder | None) -> None:
        self.topic, self.decoder = Topic(address), decoder
        self.name = self.topic.address
        # A committed read would end at an open transaction, and the events behind that would seem not to exist.
        self._lookup = self.topic.client(Consumer, _DEFAULTS, _FIXED | {"isolation.level": "read_uncommitted"})
        self._numbers, self._listed_at = list[int](), -float("inf")
        self._only, self._steps = False, 1
        self._consumers: dict[int, Any] = {}
        self._next: dict[int, int] = {}
        self._ends: dict[int, int] = {}

    def only(self, partition: str, steps: int = 1) -> Kafka:
        """The same topic, as if it had that one partition. It must be closed before this.

        A poll takes one of so many `steps` through the backlog.
        """
        part = copy.copy(self)
        part._only, part._numbers, part._steps = True, [int(partition)], steps
        part._consumers, part._next, part._ends = {}, {}, {}
        return part

    def partitions(self) -> list[str]:
        if not self._only and time.monotonic() > self._listed_at + _LISTING_SECONDS:
            self._numbers, self._listed_at = self.topic.partitions(self._lookup), time.monotonic()
        self._ends = self._offsets(self._numbers, OFFSET_END)
        return list(map(str, self._numbers))

    def _offsets(self, numbers: list[int], which: int) -> dict[int, int]:
        with self.topic.asking(self._lookup):
            found = self._lookup.offsets_for_times(
                [TopicPartition(self.topic.name, n, which) for n in numbers], TIMEOUT
            )
            for error in filter(None, (part.error for part in found)):
                raise KafkaException(error)
        return {part.partition: part.offset for part in found}

    def newest(self, partition: str, count: int = NEWEST_MESSAGES) -> EventBatch | None:
        part, number = self.only(partition), int(partition)
        part._ends = self._ends
        try:
            start = self._offsets([number], OFFSET_BEGINNING)[number]
            return part.poll(partition, [max(start, self._ends[number] - count)])[0]
        finally:
            part.close()

    def poll(self, partition: str, position: Position) -> tuple[EventBatch | None, Position]:
        number, where = int(partition), f"{self.name}, partition {partition}"
        (offset,), end = position or self._offsets([number], OFFSET_BEGINNING).values(), self._ends[number]
        if offset == end:
            return None, [offset]
        if self._next.pop(number, None) != offset or offset > end:
            self._require_kept(number, offset, where)
            self._consumers[number] = self._consumers.get(number) or self.topic.client(Consumer, _DEFAULTS, _FIXED)
            self._consumers[number].assign([TopicPartition(self.topic.name, number, offset)])
        count = min(end - offset, MESSAGES_PER_POLL, max((end - offset) // self._steps, _FEWEST_POLLED))
        values, reached = self._fetch(self._consumers[number], offset, max(count, 1))
        self._next[number] = reached
        if reached == offset:
            raise SourceDownError(f"{where} has events that it does not give yet, as behind an open transaction")
        self._ends = self._ends | {number: max(end, reached)}
        return Messages(f"{where}, after offset {offset}", values, self.decoder), [reached]

    def _require_kept(self, number: int, offset: int, where: str) -> None:
        """After an unclean failover, a partition may also end before what was read of it."""
        start, end = (self._offsets([number], which)[number] for which in (OFFSET_BEGINNING, OFFSET_END))
        if not start <= offset <= end:
            raise GapError(where, [start if offset < start else max(start, end - MESSAGES_PER_POLL)])

    def _fetch(self, consumer: Any, offset: int, count: int) -> tuple[list[bytes], int]:
        """A first fetch takes several round trips. Transactions' markers and aborted events take offsets too."""
        values, reached, deadline = list[bytes](), offset, time.monotonic() + TIMEOUT
        with self.topic.asking(self._lookup):
            while reached == offset and time.monotonic() < deadline:
                for message in consumer.consume(count, _FETCH_SECONDS):
                    if not message.error():
                        values.append(message.value() or b"")
                        reached = message.offset() + 1
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        reached = max(reached, message.offset())
                    else:
                        raise KafkaException(message.error())
        return values, reached

    def close(self) -> None:
        for consumer in (*([] if self._only else [self._lookup]), *self._consumers.values()):
            consumer.close()

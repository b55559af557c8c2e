"""Events in a Kafka topic. Offsets live in our checkpoint, not in a consumer group."""

import copy
import os
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from clickleaf.join.transports.base import (
    MESSAGES_PER_POLL,
    Decoder,
    EventBatch,
    Messages,
    Position,
    SourceDownError,
    gap_error,
)
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError, without_secrets

_TIMEOUT, _FEWEST_POLLED = 5.0, 100
_PREFIX = "CLICKLEAF_KAFKA_"


def client_settings(address: str) -> tuple[dict[str, Any], str]:
    """librdkafka's settings and the topic. `CLICKLEAF_KAFKA_SASL_PASSWORD` sets `sasl.password`, and so on."""
    url = urlsplit(address)
    if not url.netloc or not url.path.strip("/"):
        raise InputError("Write a Kafka address as kafka://host:port/topic.")
    environment = {
        name.removeprefix(_PREFIX).lower().replace("_", "."): value
        for name, value in os.environ.items()
        if name.startswith(_PREFIX)
    }
    settings = {"bootstrap.servers": url.netloc, "log_level": 0} | environment | dict(parse_qsl(url.query))
    return settings, url.path.strip("/")


def client_of(kind: Any, settings: dict[str, Any], address: str) -> Any:
    try:
        return kind(settings)
    except KafkaException as error:
        raise InputError(f"Bad Kafka settings for {address}: {error.args[0].name()}.") from None


def _partition_names(client: Any, topic: str, name: str) -> list[str]:
    try:
        found = client.list_topics(topic, _TIMEOUT).topics[topic]
    except KafkaException as error:
        raise SourceDownError(f"{name}: {error.args[0].name()}") from None
    if found.error:
        raise SourceDownError(f"{name}: {found.error.name()}")
    return [str(number) for number in sorted(found.partitions)]


class Kafka:
    def __init__(self, address: str, decoder: Decoder | None) -> None:
        self.name, self.decoder = without_secrets(address), decoder
        settings, self.topic = client_settings(address)
        self._settings = {"group.id": "clickleaf", "fetch.wait.max.ms": 100} | settings
        self._settings |= {"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True}
        self._consumers: dict[str, Any] = {}
        self._next: dict[str, int] = {}
        self._lookup, self._only, self._steps = self._consumer(), list[str](), 1

    def _consumer(self) -> Any:
        return client_of(Consumer, self._settings, self.name)

    def only(self, partition: str, steps: int = 1) -> "Kafka":
        """The same topic, as if it had that one partition. It must be closed before this.

        A poll takes one of so many `steps` through the backlog.
        """
        part = copy.copy(self)
        part._only, part._steps, part._consumers, part._next = [partition], steps, {}, {}
        return part

    def partitions(self) -> list[str]:
        return self._only or _partition_names(self._lookup, self.topic, self.name)

    def _offsets(self, partition: str) -> tuple[int, int]:
        low, high = self._lookup.get_watermark_offsets(TopicPartition(self.topic, int(partition)), _TIMEOUT)
        return low, high

    def recent(self, partition: str, count: int) -> EventBatch | None:
        (low, high), part = self._offsets(partition), self.only(partition)
        try:
            return part.poll(partition, [max(low, high - count)])[0]
        finally:
            part.close()

    def poll(self, partition: str, position: Position) -> tuple[EventBatch | None, Position]:
        where = f"{self.name}, partition {partition}"
        try:
            low, high = self._offsets(partition)
            offset = position[0] if position else low
            if not low <= offset <= high:
                raise gap_error(where)
            if offset == high:
                return None, [offset]
            if self._next.get(partition) != offset:
                self._consumers[partition] = self._consumers.get(partition) or self._consumer()
                self._consumers[partition].assign([TopicPartition(self.topic, int(partition), offset)])
            count = min(high - offset, MESSAGES_PER_POLL, max((high - offset) // self._steps, _FEWEST_POLLED))
            fetched = self._consumers[partition].consume(count, 1.0)
        except KafkaException as error:
            raise SourceDownError(f"{where}: {error.args[0].name()}") from None
        values, reached = [], offset
        for message in fetched:
            if not message.error():
                values.append(message.value() or b"")
                reached = message.offset() + 1
            elif message.error().code() == KafkaError._PARTITION_EOF:  # transaction markers take offsets too
                reached = max(reached, message.offset())
        self._next[partition] = reached
        if not fetched:
            raise SourceDownError(f"{where} has events, but gave none")
        return Messages(f"{where}, after offset {offset}", values, self.decoder), [reached]

    def close(self) -> None:
        for consumer in (*([] if self._only else [self._lookup]), *self._consumers.values()):
            consumer.close()


class OrderedWriter:
    """Messages arrive in order with no gap, however long an outage lasts, or else writing stops for good."""

    def __init__(self, address: str, stopping: threading.Event) -> None:
        self.name, self._stopping = without_secrets(address), stopping
        settings, self.topic = client_settings(address)
        fixed = {"enable.idempotence": True, "enable.gapless.guarantee": True, "message.timeout.ms": 0}
        self._producer = client_of(Producer, {"compression.type": "lz4"} | settings | fixed, address)
        self._partitions = 0

    def write(self, shard: int, messages: list[bytes]) -> None:
        """A shard always has the same partition."""
        while not self._partitions and not self._stopping.is_set():
            with suppress(SourceDownError):
                self._partitions = len(_partition_names(self._producer, self.topic, self.name))
            if not self._partitions:
                progress.note(f"Waiting for {self.name}. Create the topic if it does not exist.")
                self._stopping.wait(_TIMEOUT)
        try:
            for message in messages:
                while not self._stopping.is_set() and not self._queued(message, shard % self._partitions):
                    self._producer.poll(0.05)
        except (KafkaException, SystemError) as error:
            raise OSError(f"Cannot write to {self.name}: {error}") from None

    def _queued(self, message: bytes, partition: int) -> bool:
        try:
            self._producer.produce(self.topic, message, partition=partition)
        except BufferError:
            return False
        return True

    def flush(self) -> bool:
        """Whether all has arrived. It has not if it was told to stop."""
        try:
            while self._producer.flush(0.2) and not self._stopping.is_set():
                pass
        except (KafkaException, SystemError) as error:
            raise OSError(f"Cannot write to {self.name}: {error}") from None
        return not self._stopping.is_set()

    def close(self) -> None:
        self._producer.purge()

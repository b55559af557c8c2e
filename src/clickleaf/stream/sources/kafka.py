"""Events in a Kafka topic. Offsets live in our checkpoint, not in a consumer group."""

import os
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from clickleaf.errors import InputError
from clickleaf.stream.sources.base import (
    MESSAGES_PER_POLL,
    Decoder,
    Messages,
    Parcel,
    Position,
    SourceDownError,
    gap_error,
    without_secrets,
)

_TIMEOUT = 5.0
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
    return {"bootstrap.servers": url.netloc, "log_level": 0} | environment | dict(parse_qsl(url.query)), url.path.strip(
        "/"
    )


class Kafka:
    def __init__(self, address: str, decoder: Decoder | None) -> None:
        self.name, self.decoder = without_secrets(address), decoder
        settings, self.topic = client_settings(address)
        self._settings = {"group.id": "clickleaf", "fetch.wait.max.ms": 100} | settings
        self._settings |= {"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True}
        self._consumers: dict[str, Any] = {}
        self._next: dict[str, int] = {}
        self._lookup = self._consumer()

    def _consumer(self) -> Any:
        try:
            return Consumer(self._settings)
        except KafkaException as error:
            raise InputError(f"Bad Kafka settings for {self.name}: {error.args[0].name()}.") from None

    def partitions(self) -> list[str]:
        try:
            topic = self._lookup.list_topics(self.topic, _TIMEOUT).topics[self.topic]
        except KafkaException as error:
            raise SourceDownError(f"{self.name}: {error.args[0].name()}") from None
        if topic.error:
            raise SourceDownError(f"{self.name}: {topic.error.name()}")
        return [str(number) for number in sorted(topic.partitions)]

    def poll(self, partition: str, position: Position) -> tuple[Parcel | None, Position]:
        where = f"{self.name}, partition {partition}"
        try:
            low, high = self._lookup.get_watermark_offsets(TopicPartition(self.topic, int(partition)), _TIMEOUT)
            offset = position[0] if position else low
            if not low <= offset <= high:
                raise gap_error(where)
            if offset == high:
                return None, [offset]
            if self._next.get(partition) != offset:
                self._consumers[partition] = self._consumers.get(partition) or self._consumer()
                self._consumers[partition].assign([TopicPartition(self.topic, int(partition), offset)])
            fetched = self._consumers[partition].consume(min(high - offset, MESSAGES_PER_POLL), 1.0)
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
        for consumer in (self._lookup, *self._consumers.values()):
            consumer.close()

"""Where a server writes its events. `write` returns only once they would survive the death of the process."""

import os
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

import msgspec

from clickleaf.join.event_format import REQUEST
from clickleaf.runtime.errors import InputError, needs_extra

FILE_SECONDS = 3600
_encoder = msgspec.json.Encoder()


class Sink(Protocol):
    blocks: bool
    """It waits for the network, so it belongs on a thread."""

    def write(self, events: list[dict[str, Any]]) -> None: ...


def open_sink(address: str) -> Sink:
    kinds = {"kafka": _KafkaSink, "redis": _RedisSink, "rediss": _RedisSink}
    if "://" in address and address.partition("://")[0] not in kinds:
        raise InputError(f"Cannot write events to {address}. Name a folder, or a kafka:// or redis:// address.")
    sink: Sink = kinds.get(address.partition("://")[0], _FileSink)(address)  # type: ignore[assignment]
    return sink


class _FileSink:
    """A new file for each process and hour, so that no two writers meet and old events can be removed."""

    blocks = False

    def __init__(self, folder: str) -> None:
        self._folder, self._hour, self._file = Path(folder), -1, -1
        self._folder.mkdir(parents=True, exist_ok=True)

    def write(self, events: list[dict[str, Any]]) -> None:
        if (hour := int(time.time() // FILE_SECONDS)) != self._hour:
            opened = os.open(
                self._folder / f"{hour}-{uuid.uuid4().hex[:8]}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666
            )
            if self._file >= 0:
                os.close(self._file)
            self._file, self._hour = opened, hour
        lines = _encoder.encode_lines(events)
        if os.write(self._file, lines) < len(lines):
            self._hour = -1  # nothing may follow a torn line
            raise OSError("The disk is full.")


class _KafkaSink:
    blocks = True

    def __init__(self, address: str) -> None:
        with needs_extra("kafka"):
            from confluent_kafka import Producer

            from clickleaf.join.transports.kafka import client_of, client_settings

        settings, self._topic = client_settings(address)
        # Java's partitioner, so that other producers put a request's events in the same partition.
        defaults = {"partitioner": "murmur2_random", "enable.idempotence": True, "message.timeout.ms": 5000}
        self._producer = client_of(Producer, defaults | settings, address)

    def write(self, events: list[dict[str, Any]]) -> None:
        results: list[Any] = []
        try:
            for event in events:
                self._producer.produce(
                    self._topic, _encoder.encode(event), str(event[REQUEST]), on_delivery=lambda e, _: results.append(e)
                )
        except BufferError:
            raise OSError("Kafka's send queue is full.") from None
        while len(results) < len(events):
            self._producer.poll(0.005)
        if failed := next(filter(None, results), None):
            raise OSError(f"Kafka did not take the events: {failed.name()}")


class _RedisSink:
    blocks = True

    def __init__(self, address: str) -> None:
        with needs_extra("redis"):
            from clickleaf.join.transports.redis import connect

        self._client, self._stream = connect(address)

    def write(self, events: list[dict[str, Any]]) -> None:
        from redis import RedisError

        together = self._client.pipeline()
        for event in events:
            together.xadd(self._stream, {"event": _encoder.encode(event)})
        try:
            together.execute()
        except RedisError as error:
            raise OSError(f"Redis did not take the events: {type(error).__name__}") from None

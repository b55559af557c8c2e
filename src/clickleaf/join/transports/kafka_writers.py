"""Writing to a Kafka topic. A message counts only on its delivery report: an empty queue may mean that all failed."""

import threading
from collections.abc import Sequence
from typing import Any

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from clickleaf.join.transports.base import SourceDownError
from clickleaf.join.transports.kafka_client import TIMEOUT, Topic
from clickleaf.runtime import progress


class _Keyed(msgspec.Struct):
    request_id: Any


class _Writer:
    def __init__(self, address: str, defaults: dict[str, Any], fixed: dict[str, Any]) -> None:
        self.topic = Topic(address)
        self.name, self._producer = self.topic.address, self.topic.client(Producer, defaults, fixed)
        self._failures: list[KafkaError] = []
        self._partitions = 0

    def _report(self, error: KafkaError | None, message: object) -> None:
        if error:
            self._failures.append(error)

    def _queued(self, message: bytes, **placement: Any) -> bool:
        try:
            self._producer.produce(self.topic.name, message, on_delivery=self._report, **placement)
        except BufferError:
            self._producer.poll(0.05)
            return False
        except KafkaException as error:
            self._failures.append(error.args[0])
        return True

    def close(self) -> None:
        self._producer.purge()


class KeyedWriter(_Writer):
    """By request, with Java's partitioner, so that other producers put a request's events in the same partition."""

    def __init__(self, address: str) -> None:
        defaults = {"partitioner": "murmur2_random", "enable.idempotence": True, "message.timeout.ms": 5000}
        super().__init__(address, defaults, {})

    def send(self, messages: Sequence[bytes]) -> int:
        self._partitions = self._partitions or len(self.topic.partitions(self._producer))
        self._failures = []
        for message in messages:
            while not self._queued(message, key=str(msgspec.json.decode(message, type=_Keyed).request_id)):
                pass
        self._producer.flush()
        with self.topic.asking(self._producer):
            for failure in self._failures:
                if failure.code() != KafkaError.MSG_SIZE_TOO_LARGE:
                    self._partitions = 0
                    raise KafkaException(failure)
        return len(self._failures)


class OrderedWriter(_Writer):
    """Messages arrive in order with no gap, however long an outage lasts, or else writing stops for good."""

    def __init__(self, address: str, stopping: threading.Event) -> None:
        fixed = {"enable.idempotence": True, "enable.gapless.guarantee": True, "message.timeout.ms": 0}
        super().__init__(address, {"compression.type": "lz4"}, fixed)
        self._stopping = stopping

    def write(self, shard: int, messages: list[bytes]) -> None:
        """A shard always has the same partition."""
        while not self._partitions and not self._stopping.is_set():
            try:
                self._partitions = len(self.topic.partitions(self._producer))
            except SourceDownError as error:
                progress.note(f"Waiting for {error}.")
                self._stopping.wait(TIMEOUT)
        for message in messages:
            while not self._stopping.is_set() and not self._queued(message, partition=shard % self._partitions):
                self._require_delivered()

    def flush(self) -> bool:
        """Whether all has arrived. It has not if it was told to stop."""
        try:
            while self._producer.flush(0.2) and not self._stopping.is_set():
                self._require_delivered()
        except (KafkaException, SystemError) as error:
            raise OSError(f"Cannot write to {self.name}: {error}") from None
        self._require_delivered()
        return not self._stopping.is_set()

    def _require_delivered(self) -> None:
        if self._failures:
            raise OSError(f"Cannot write to {self.name}: {self._failures[0].name()}, {self._failures[0].str()}")

"""Where events come from and go to: files, Kafka or Redis Streams."""

from clickleaf.join.transports.base import Decoder, EventSource, EventWriter
from clickleaf.runtime.errors import InputError, needs_extra
lazy from clickleaf.join.transports.files import Files


def open_source(address: str, decoder: Decoder | None, finished: bool) -> EventSource:
    scheme, marked, _ = address.partition("://")
    if not marked:
        return Files(address, decoder, finished)
    if scheme == "kafka":
        with needs_extra("kafka"):
            from clickleaf.join.transports.kafka import Kafka

        return Kafka(address, decoder)
    if scheme in ("redis", "rediss"):
        with needs_extra("redis"):
            from clickleaf.join.transports.redis import Redis

        return Redis(address, decoder)
    raise InputError(
        f"Cannot read from {scheme}://. A source is a path, kafka://host:port/topic or redis://host:port/stream."
    )


def open_writer(address: str) -> EventWriter:
    scheme = address.partition("://")[0]
    if scheme == "kafka":
        with needs_extra("kafka"):
            from clickleaf.join.transports.kafka_writers import KeyedWriter

        return KeyedWriter(address)
    if scheme in ("redis", "rediss"):
        with needs_extra("redis"):
            from clickleaf.join.transports.redis import RedisWriter

        return RedisWriter(address)
    raise InputError(f"Cannot write events to {address}. Name a folder, or a kafka:// or redis:// address.")

"""Where events come from: files, Kafka or Redis Streams."""

from clickleaf.errors import InputError, needs_extra
from clickleaf.stream.sources.base import Decoder, Source


def open_source(address: str, decoder: Decoder | None, finished: bool) -> Source:
    scheme, marked, _ = address.partition("://")
    if not marked:
        from clickleaf.stream.sources.files import Files

        return Files(address, decoder, finished)
    if scheme == "kafka":
        with needs_extra("kafka"):
            from clickleaf.stream.sources.kafka import Kafka

        return Kafka(address, decoder)
    if scheme in ("redis", "rediss"):
        with needs_extra("redis"):
            from clickleaf.stream.sources.redis import Redis

        return Redis(address, decoder)
    raise InputError(
        f"Cannot read from {scheme}://. A source is a path, kafka://host:port/topic or redis://host:port/stream."
    )

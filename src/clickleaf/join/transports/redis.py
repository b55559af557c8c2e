"""Events in a Redis stream, on Redis or Valkey 7 or later."""

import os
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis

from clickleaf.join.transports.base import (
    MESSAGES_PER_POLL,
    Decoder,
    EventBatch,
    Messages,
    Position,
    SourceDownError,
    gap_error,
)
from clickleaf.runtime.errors import InputError, without_secrets


def connect(address: str) -> tuple[Any, str]:
    """A client and the stream's name. The password may come from `CLICKLEAF_REDIS_PASSWORD`."""
    url = urlsplit(address)
    if not url.hostname or not url.path.strip("/"):
        raise InputError("Write a Redis address as redis://host:port/stream.")
    password = os.environ.get("CLICKLEAF_REDIS_PASSWORD")
    return redis.Redis.from_url(url._replace(path="").geturl(), password=password, socket_timeout=10), url.path[1:]


class Redis:
    """An entry with one field holds the event as its value. An entry with more fields is the event."""

    def __init__(self, address: str, decoder: Decoder | None) -> None:
        self.name, self.decoder = without_secrets(address), decoder
        self._client, self._stream = connect(address)

    def partitions(self) -> list[str]:
        return ["stream"]

    def poll(self, partition: str, position: Position) -> tuple[EventBatch | None, Position]:
        """A position is the last entry's id, and how many entries the stream had had by then."""
        after = "({}-{}".format(*position) if position else "-"
        try:
            if not self._client.exists(self._stream):
                if position:
                    raise gap_error(self.name)
                return None, position
            together = self._client.pipeline()
            info, entries = (
                together.xinfo_stream(self._stream).xrange(self._stream, after, count=MESSAGES_PER_POLL).execute()
            )
        except (redis.AuthenticationError, redis.ResponseError) as error:
            raise InputError(f"{self.name} refused: {error}") from None
        except redis.RedisError as error:
            raise SourceDownError(f"{self.name}: {type(error).__name__}") from None
        removed = info["entries-added"] - info["length"]
        read = position[2] if position else removed
        if not removed <= read <= info["entries-added"]:
            raise gap_error(self.name)
        if not entries:
            return None, position
        messages = [_message(fields) for _, fields in entries]
        last = [int(part) for part in entries[-1][0].split(b"-")]
        return Messages(f"{self.name}, after entry {read}", messages, self.decoder), [*last, read + len(entries)]

    def close(self) -> None:
        self._client.close()


def _message(fields: dict[bytes, bytes]) -> bytes:
    if len(fields) == 1:
        return next(iter(fields.values()))
    return msgspec.json.encode(
        {name.decode(errors="replace"): value.decode(errors="replace") for name, value in fields.items()}
    )

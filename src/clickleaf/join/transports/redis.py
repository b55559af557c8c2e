"""Events in a Redis stream, on Redis or Valkey 7 or later."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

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
from clickleaf.runtime.errors import InputError, without_secrets

_LASTING = ("WRONGTYPE", "unknown command")
_REREAD_MILLISECONDS = 300_000


class _Client:
    """The password may come from `CLICKLEAF_REDIS_PASSWORD`."""

    def __init__(self, address: str) -> None:
        url = urlsplit(address)
        if not url.hostname or not url.path.strip("/"):
            raise InputError("Write a Redis address as redis://host:port/stream.")
        self.name, self._stream = without_secrets(address), url.path[1:]
        self._client: Any = redis.Redis.from_url(
            url._replace(path="").geturl(),
            password=os.environ.get("CLICKLEAF_REDIS_PASSWORD"),
            socket_timeout=5,
            retry=Retry(NoBackoff(), 0),
        )

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A server that is full, loading or only a replica for now is down. One that will never agree has refused."""
        try:
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise InputError(f"{self.name} refused the credentials: {error}") from None
        except redis.RedisError as error:
            reason = str(error).rpartition("caused error: ")[2]  # a pipeline would quote the event
            if any(word in reason for word in _LASTING):
                raise InputError(f"{self.name} refused: {reason}") from None
            raise SourceDownError(f"{self.name}: {reason}") from None

    def close(self) -> None:
        self._client.close()


class Redis(_Client):
    """An entry with one field holds the event as its value. An entry with more fields is the event."""

    open_ended = False

    def __init__(self, address: str, decoder: Decoder | None) -> None:
        super().__init__(address)
        self.decoder = decoder

    def partitions(self) -> list[str]:
        return ["stream"]

    def poll(self, partition: str, position: Position) -> tuple[EventBatch | None, Position]:
        """A position is the last entry's id, and how many entries the stream had had by then."""
        after = "({}-{}".format(*position) if position else "-"
        with self._asking():
            if not self._client.exists(self._stream):
                return None, position and [*position[:2], 0]
            together = self._client.pipeline(transaction=False)  # at `maxmemory`, reads within MULTI are rejected
            entries, info = (
                together.xrange(self._stream, after, count=MESSAGES_PER_POLL).xinfo_stream(self._stream).execute()
            )
        added, last = info["entries-added"], _id(info["last-generated-id"])
        removed, first = added - info["length"], _id(info["first-entry"][0]) if info["length"] else None
        read = position[2] if position else removed
        if position and last < position[:2]:  # a replica took over, and its clock may be behind; repeats are spotted
            return Messages(self.name, [], self.decoder), [max(last[0] - _REREAD_MILLISECONDS, 0), 0, removed]
        if position and read < removed and (not first or first > position[:2]):
            raise GapError(self.name, [*position[:2], removed])
        reached = _id(entries[-1][0]) if entries else position[:2]
        # The count is exact only at the end: a failover or a deletion in the middle shifts it.
        position = reached and [*reached, added if reached == last else read + len(entries)]
        return self._messages(f"{self.name}, after entry {read}", entries), position

    def newest(self, partition: str) -> EventBatch | None:
        with self._asking():
            return self._messages(self.name, self._client.xrevrange(self._stream, count=NEWEST_MESSAGES)[::-1])

    def _messages(self, where: str, entries: list[Any]) -> Messages | None:
        return Messages(where, [_message(fields) for _, fields in entries], self.decoder) if entries else None


class RedisWriter(_Client):
    def send(self, messages: Sequence[bytes]) -> int:
        with self._asking():
            together = self._client.pipeline(transaction=False)
            for message in messages:
                together.xadd(self._stream, {"event": message})
            together.execute()
        return 0


def _id(text: bytes) -> list[int]:
    return [int(part) for part in text.split(b"-")]


def _message(fields: dict[bytes, bytes]) -> bytes:
    if len(fields) == 1:
        return next(iter(fields.values()))
    return msgspec.json.encode(
        {name.decode(errors="replace"): value.decode(errors="replace") for name, value in fields.items()}
    )

"""What every source does, and the batches of events that it delivers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgspec

from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.readers.blocks import Block
from clickleaf.data.readers.json_lines import has_items, parse_block
from clickleaf.runtime.errors import InputError

Decoder = Callable[[bytes], dict[str, Any]]
"""A user's own function from a message to a flat event."""
Position = list[int]
"""How far a partition has been read, in the source's own terms. It starts empty."""

MESSAGES_PER_POLL, NEWEST_MESSAGES = 20_000, 16


class SourceDownError(Exception):
    """The broker cannot be reached just now. It is not idle: it may hold a backlog."""


class GapError(Exception):
    """Events went before they were read. Reading goes on from `resume`."""

    def __init__(self, where: str, resume: Position) -> None:
        super().__init__(f"{where} has lost events that were never read: they were deleted, or it was replaced.")
        self.resume = resume


class UnreadableError(InputError):
    """A file that is damaged, or holds no events. It is passed over by going on from `resume`."""

    def __init__(self, reason: str, resume: Position) -> None:
        super().__init__(reason)
        self.resume = resume


class EventBatch(Protocol):
    """Consecutive events, which can be halved until a malformed one stands alone."""

    def __len__(self) -> int: ...

    def chunk(self) -> Chunk: ...

    def part(self, start: int, stop: int) -> EventBatch: ...

    def text(self) -> str:
        """The first event, for the dead-letter file."""


class EventSource(Protocol):
    name: str
    """Without secrets."""
    open_ended: bool
    """A folder that is still filling, whose only files so far may be strays."""

    def partitions(self) -> list[str]:
        """Polls must then give all that these held at this moment."""

    def poll(self, partition: str, position: Position) -> tuple[EventBatch | None, Position]:
        """The events after `position`, and the position after them. None means that there are no more for now."""

    def newest(self, partition: str) -> EventBatch | None:
        """Its last few events, however far it has been read."""

    def close(self) -> None: ...


class EventWriter(Protocol):
    name: str

    def send(self, messages: Sequence[bytes]) -> int:
        """Returns once the broker has them, with the number that it will never take, as they are too large."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Messages:
    where: str
    messages: list[bytes]
    decoder: Decoder | None

    def __len__(self) -> int:
        return len(self.messages)

    def as_json(self) -> list[bytes]:
        try:
            return [msgspec.json.encode(self.decoder(m)) for m in self.messages] if self.decoder else self.messages
        except Exception as error:  # the user's decoder may raise anything
            raise InputError(f"{self.where}: the decoder failed: {error!r}") from None

    def chunk(self) -> Chunk:
        lines = self.as_json()
        text = b"\n".join(lines)
        if text.count(b"\n") >= len(lines):  # pretty-printed JSON
            text = b"\n".join(line.replace(b"\n", b" ").replace(b"\r", b" ") for line in lines)
        chunk = parse_block(Block(self.where, 1, text))
        if chunk.rows != len(lines) and not has_items(text):
            raise InputError(f"{self.where}: a message must hold one event.")
        chunk.locate = lambda row: self.where
        return chunk

    def part(self, start: int, stop: int) -> Messages:
        return replace(self, messages=self.messages[start:stop])

    def text(self) -> str:
        return self.messages[0].decode(errors="backslashreplace")


@dataclass(frozen=True)
class TableEvents:
    whole: Chunk

    def __len__(self) -> int:
        return self.whole.rows

    def chunk(self) -> Chunk:
        return self.whole

    def part(self, start: int, stop: int) -> TableEvents:
        whole = self.whole
        columns = {name: column[start:stop] for name, column in whole.columns.items()}
        return TableEvents(
            replace(whole, rows=stop - start, columns=columns, locate=lambda row: whole.locate(start + row))
        )

    def text(self) -> str:
        return msgspec.json.encode({name: column[0].as_py() for name, column in self.whole.columns.items()}).decode()

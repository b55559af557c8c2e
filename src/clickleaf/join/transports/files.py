"""Events in files. Each is a partition, and plain JSON Lines may grow and be rotated."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO

import pyarrow as pa
from xxhash import xxh32_intdigest

from clickleaf.config.training import Config
from clickleaf.data.log import Log
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.readers import paths
from clickleaf.data.readers.base import Reading
from clickleaf.data.readers.blocks import BLOCK_BYTES, MAX_LINE_BYTES
from clickleaf.data.readers.formats import format_of, reader_of
from clickleaf.join.event_format import REQUEST, TIME
from clickleaf.join.transports.base import (
    NEWEST_MESSAGES,
    Decoder,
    EventBatch,
    GapError,
    Messages,
    Position,
    TableEvents,
    UnreadableError,
)
from clickleaf.runtime.errors import InputError

_ROTATED = re.compile(r"(\.(?:jsonl?|ndjson|log))[.-]\d[\d_T-]*(?:\.gz|\.zst|\.bz2)?$")
_MARKED_BYTES, _TAIL_BYTES = 4096, 1 << 20


class Files:
    def __init__(self, pattern: str, decoder: Decoder | None, finished: bool) -> None:
        self.name, self.decoder = pattern, decoder
        self.finished = finished
        """No file will grow, so a last line without its line end may be whole."""
        self.open_ended = not finished and not Path(pattern).is_file()
        self._newest: dict[tuple[str, int], EventBatch | None] = {}
        self._reading: dict[tuple[str, int], Iterator[Chunk]] = {}
        self._paths: dict[str, str] = {}
        if not Path(pattern).is_dir():
            paths.expand([pattern])

    def _grows(self, file: str) -> bool:
        return not paths.compression_of(file) and (bool(self.decoder) or format_of(file, None) == "jsonl")

    def partitions(self) -> list[str]:
        """Named from the source's own folder, so that the state survives a change of working directory."""
        try:
            files = paths.expand([self.name])
        except InputError:
            return []
        files = [file for file in files if not _ROTATED.search(file) or file == self.name]
        root = Path(self.name) if Path(self.name).is_dir() else Path(self.name.split("*")[0] + "_").parent
        self._paths = {str(Path(f).relative_to(root) if Path(f).is_relative_to(root) else f): f for f in files}
        return list(self._paths)

    def poll(self, partition: str, position: Position) -> tuple[EventBatch | None, Position]:
        """A position's third part is a size at which the file has no more to give."""
        file = self._paths[partition]
        if position[2:] == [_size(file)]:
            return None, position
        try:
            return self._poll_lines(file, position) if self._grows(file) else self._poll_rows(file, position)
        except FileNotFoundError:  # it is being rotated, or was removed
            return None, position
        except (InputError, OSError, pa.ArrowException) as error:
            raise UnreadableError(str(error), [*(position or [0, 0])[:2], _size(file)]) from None

    def newest(self, partition: str) -> EventBatch | None:
        file = self._paths[partition]
        with suppress(InputError, OSError, pa.ArrowException):
            if self._grows(file):
                with Path(file).open("rb") as stream:
                    stream.seek(max(_size(file) - _TAIL_BYTES, 0))
                    return Messages(file, stream.read(_TAIL_BYTES).split(b"\n")[1:-1][-NEWEST_MESSAGES:], self.decoder)
            if (key := (file, _size(file))) not in self._newest:
                self._newest = {key: _last_rows(file)}
            return self._newest[key]
        return None

    def _poll_rows(self, file: str, position: Position) -> tuple[EventBatch | None, Position]:
        """A position is the rows read and the mark of the first."""
        (done, mark, *_), size = position or (0, 0), _size(file)
        if not (chunks := self._reading.pop((file, done), None)):
            chunks = Log(file, Config()).chunks([REQUEST, TIME])
            opening = list(islice(chunks, 1))
            found = xxh32_intdigest(repr([c[0].as_py() for chunk in opening for c in chunk.columns.values()]).encode())
            if done and found != mark:
                raise GapError(file, [])
            chunks, mark = _after(chain(opening, chunks), done), found
        if (chunk := next(chunks, None)) is None:
            return None, [done, mark, size]
        self._reading[file, done + chunk.rows] = chunks
        return TableEvents(chunk), [done + chunk.rows, mark]

    def _poll_lines(self, file: str, position: Position) -> tuple[EventBatch | None, Position]:
        """A position is the bytes read, and the mark of the first line: by that, a rotated file is found again."""
        offset, mark, *_ = position or (0, 0)
        for path in _from_marked(Path(file), offset, mark) if offset else [Path(file)]:
            with path.open("rb") as stream:
                found = _mark_of(stream)
                if offset and found != mark:  # it was rotated just now
                    break
                stream.seek(offset)
                data = self._whole_lines(stream.read(BLOCK_BYTES // 4) + stream.readline(MAX_LINE_BYTES))
            if data:
                lines = [line for line in data.removeprefix(codecs.BOM_UTF8).split(b"\n") if line.strip()]
                return Messages(f"{path}, after byte {offset}", lines, self.decoder), [offset + len(data), found]
            offset = 0
        return None, position

    def _whole_lines(self, data: bytes) -> bytes:
        """A last line without its line end may be half written."""
        ended, newline, rest = data.rpartition(b"\n")
        if self.finished and rest:
            with suppress(InputError):
                Messages("", [rest.removeprefix(codecs.BOM_UTF8)], self.decoder).chunk()
                return data
        return data if len(data) >= MAX_LINE_BYTES else ended + newline

    def close(self) -> None:
        self._reading.clear()


def _size(file: str) -> int:
    try:
        return Path(file).stat().st_size
    except OSError:
        return -1


def _last_rows(file: str) -> EventBatch | None:
    form = format_of(file, None)
    reader = reader_of(form)
    pending = deque(reader.read(file, Reading(form, span=[None, *reader.cut(file, form)][-1])), maxlen=1)
    events = TableEvents(pending[0]()) if pending else None
    return events and events.part(max(len(events) - NEWEST_MESSAGES, 0), len(events))


def _mark_of(stream: IO[bytes]) -> int:
    return xxh32_intdigest(stream.readline(_MARKED_BYTES).strip())


def _from_marked(live: Path, offset: int, mark: int) -> list[Path]:
    """The file that has been read up to `offset`, and those that have followed it under its name."""

    def is_marked(path: Path) -> bool:
        with path.open("rb") as stream:
            return _mark_of(stream) == mark and stream.seek(0, 2) >= offset

    if is_marked(live):
        return [live]
    copies = (path for path in live.parent.iterdir() if _ROTATED.sub(r"\1", path.name) == live.name != path.name)
    rotated = sorted((p for p in copies if not paths.compression_of(p.name)), key=lambda p: p.stat().st_mtime_ns)
    if unread := list(dropwhile(lambda path: not is_marked(path), rotated)):
        return [*unread, live]
    raise GapError(f"{live}, with any uncompressed copies rotated beside it,", [])


def _after(chunks: Iterator[Chunk], skipped: int) -> Iterator[Chunk]:
    for chunk in chunks:
        if skipped < chunk.rows:
            yield TableEvents(chunk).part(skipped, chunk.rows).whole if skipped else chunk
        skipped = max(skipped - chunk.rows, 0)

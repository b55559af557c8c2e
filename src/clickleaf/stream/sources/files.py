"""Events in files. Each is a partition, and plain JSON Lines may grow."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from clickleaf.config import Config
from clickleaf.data import paths
from clickleaf.data.chunk import Chunk
from clickleaf.data.log import Log
from clickleaf.data.readers.blocks import BLOCK_BYTES, MAX_LINE_BYTES
from clickleaf.errors import InputError
from clickleaf.stream.events import REQUEST, TIME
from clickleaf.stream.sources.base import Decoder, Messages, Parcel, Position, Rows, gap_error


class Files:
    def __init__(self, pattern: str, decoder: Decoder | None, finished: bool) -> None:
        self.name, self.decoder = pattern, decoder
        self.finished = finished
        """No file will grow, so a last line without its line end is whole."""
        self._reading: dict[tuple[str, int], Iterator[Chunk]] = {}
        self._paths: dict[str, str] = {}
        if not Path(pattern).is_dir():
            paths.expand([pattern])

    def _grows(self, file: str) -> bool:
        return not paths.compression_of(file) and (bool(self.decoder) or paths.format_of(file, None) == "jsonl")

    def partitions(self) -> list[str]:
        """Named from the source's own folder, so that the state survives a change of working directory."""
        try:
            files = paths.expand([self.name])
        except InputError:
            return []
        root = Path(self.name) if Path(self.name).is_dir() else Path(self.name.split("*")[0] + "_").parent
        self._paths = {str(Path(f).relative_to(root) if Path(f).is_relative_to(root) else f): f for f in files}
        return list(self._paths)

    def poll(self, partition: str, position: Position) -> tuple[Parcel | None, Position]:
        """A position is the bytes read of a growing file, or the rows read of another and whether that is all."""
        file = self._paths[partition]
        if self._grows(file):
            return self._poll_lines(file, position[0] if position else 0)
        done = position[0] if position else 0
        if position[1:] == [Path(file).stat().st_size]:
            return None, position
        chunks = self._reading.pop((partition, done), None) or _after(
            Log(file, Config()).chunks([REQUEST, TIME]), done, file
        )
        if (chunk := next(chunks, None)) is None:
            return None, [done, Path(file).stat().st_size]
        self._reading[partition, done + chunk.rows] = chunks
        return Rows(chunk), [done + chunk.rows]

    def _poll_lines(self, file: str, offset: int) -> tuple[Parcel | None, Position]:
        with Path(file).open("rb") as stream:
            if stream.seek(0, 2) < offset:
                raise gap_error(file)
            stream.seek(offset)
            data = stream.read(BLOCK_BYTES // 4) + stream.readline(MAX_LINE_BYTES)
        if not self.finished and len(data) < MAX_LINE_BYTES:
            data = data[: data.rfind(b"\n") + 1]
        if not data:
            return None, [offset]
        lines = [line for line in data.removeprefix(codecs.BOM_UTF8).split(b"\n") if line.strip()]
        return Messages(f"{file}, after byte {offset}", lines, self.decoder), [offset + len(data)]

    def close(self) -> None:
        self._reading.clear()


def _after(chunks: Iterator[Chunk], skipped: int, file: str) -> Iterator[Chunk]:
    for chunk in chunks:
        if skipped < chunk.rows:
            yield Rows(chunk).part(skipped, chunk.rows).whole if skipped else chunk
        skipped = max(skipped - chunk.rows, 0)
    if skipped:
        raise gap_error(file)

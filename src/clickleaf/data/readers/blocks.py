"""A text file, compressed or not, as blocks of whole lines."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import IO

import numpy as np
import pyarrow as pa

from clickleaf.config.training import Format
from clickleaf.data.readers.base import Span
from clickleaf.data.readers.paths import STDIN, compression_of
from clickleaf.data.readers.plain_cells import count_lines
from clickleaf.runtime import stores
from clickleaf.runtime.errors import InputError

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 20
PIECE_BYTES = 64 << 20
_UTF_16 = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_COMPRESSED_PIECES = 8  # times as large: each is reached only by unpacking all that comes before it


@dataclass(frozen=True)
class Block:
    source: str
    first_line: int
    data: bytes

    @cached_property
    def lines(self) -> int:
        return count_lines(np.frombuffer(self.data, np.uint8))

    def at(self, lines_in: int) -> str:
        return f"{self.source}, line {self.first_line + lines_in}"

    def check_encoding(self) -> None:
        if not self.data.isascii():
            self.text()

    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError as error:
            where = self.at(self.data.count(b"\n", 0, error.start))
            raise InputError(f"{where}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_blocks(path: str, quoted: bool = False, span: Span | None = None) -> Iterator[Block]:
    """With `quoted`, a block does not end between quotation marks."""
    return (block for block, _ in _blocks(path, quoted, span or Span(0, sys.maxsize, 1)))


def first_bytes(path: str, count: int) -> bytes:
    """Once unpacked. None of a file that cannot be read, whose reader will say why."""
    with suppress(OSError, UnicodeError), _open(path) as stream:
        return stream.read(count)
    return b""


def extent(path: str) -> Span | None:
    """What a file holds now, if it is of a kind that may grow."""
    if stores.is_url(path) or compression_of(path) or stores.first_bytes(path, 2) in _UTF_16:
        return None
    return Span(0, stores.size_of(path), 1)


def cut(path: str, form: Format) -> list[Span | None]:
    """Runs of whole blocks."""
    if stores.size_of(path) <= PIECE_BYTES:
        return [None]
    size, spans = PIECE_BYTES * (_COMPRESSED_PIECES if compression_of(path) else 1), [Span(0, 0, 1)]
    for block, end in _blocks(path, form == "csv", Span(0, sys.maxsize, 1)):
        if spans[-1].stop - spans[-1].start >= size:
            spans.append(Span(spans[-1].stop, end, block.first_line))
        spans[-1] = spans[-1]._replace(stop=end)
    return list(spans)


def _blocks(path: str, quoted: bool, span: Span) -> Iterator[tuple[Block, int]]:
    """Each block, and the byte at which it ends."""
    source = "standard input" if path == STDIN else path
    at, stop, line = span
    try:
        with _open(path) as stream:
            _skip(stream, at)
            while at < stop and (data := stream.read(min(BLOCK_BYTES, stop - at))):
                if at + len(data) < stop or not data.endswith(b"\n"):
                    data += _rest_of_row(stream, source, quoted and b'"' in data and data.count(b'"') % 2 == 1, quoted)
                data = data if b"\n" in data else data.replace(b"\r", b"\n")  # Excel's "CSV (Macintosh)"
                block = Block(source, line, data.removeprefix(codecs.BOM_UTF8) if line == 1 else data)
                line, at = line + block.lines, at + len(data)
                yield block, at
    except UnicodeError as error:
        raise InputError(f"Cannot read {source} from line {line} on as UTF-16: {error}.") from None
    except OSError as error:
        advice = "" if error.errno else " If it is an archive, it is damaged or cut off: copy it again."
        raise InputError(f"Cannot read {source} from line {line} on: {error}.{advice}") from None


def _open(path: str) -> IO[bytes]:
    codec = compression_of(path)
    stream = open(sys.stdin.fileno(), "rb", closefd=False) if path == STDIN else stores.open_bytes(path)  # noqa: SIM115
    stream = io.BufferedReader(pa.CompressedInputStream(stream, codec)) if codec else stream
    utf_16 = stream.peek(2)[:2] in _UTF_16  # type: ignore[attr-defined]
    return (
        io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), "utf-16", "utf-8"))
        if utf_16
        else stream
    )


def _skip(stream: IO[bytes], count: int) -> None:
    if count and stream.seekable():
        stream.seek(count)
        return
    while count and (passed := stream.read(min(count, BLOCK_BYTES))):
        count -= len(passed)


def _rest_of_row(stream: IO[bytes], source: str, in_quotes: bool, quoted: bool) -> bytes:
    rest = bytearray()
    while True:
        line = stream.readline(MAX_LINE_BYTES)
        if len(line) == MAX_LINE_BYTES:
            raise InputError(f"{source} has a line of over {MAX_LINE_BYTES >> 20} MB, which is the limit.")
        rest += line
        in_quotes ^= quoted and line.count(b'"') % 2 == 1
        if not in_quotes or not line or len(rest) > BLOCK_BYTES:  # a lone inch mark never closes
            return bytes(rest)

"""A text file, compressed or not, as blocks of whole lines."""

import codecs
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO

import numpy as np
import pyarrow as pa

from clickleaf.data.paths import STDIN, compression_of
from clickleaf.errors import InputError

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 20


@dataclass(frozen=True)
class Block:
    source: str
    first_line: int
    data: bytes

    @cached_property
    def lines(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == ord("\n")))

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


def read_blocks(path: str, quoted: bool = False) -> Iterator[Block]:
    """With `quoted`, a block does not end between quotation marks."""
    source = "standard input" if path == STDIN else path
    line = 1
    try:
        with _open(path) as stream:
            while data := stream.read(BLOCK_BYTES):
                data += _rest_of_row(stream, source, quoted and b'"' in data and data.count(b'"') % 2 == 1, quoted)
                block = Block(source, line, data.removeprefix(codecs.BOM_UTF8) if line == 1 else data)
                line += block.lines
                yield block
    except OSError as error:
        advice = "" if error.errno else " If it is an archive, it is damaged or cut off: copy it again."
        raise InputError(f"Cannot read {source} from line {line} on: {error}.{advice}") from None


def _open(path: str) -> IO[bytes]:
    if path == STDIN:
        return open(sys.stdin.fileno(), "rb", closefd=False)
    codec = compression_of(path)
    stream = open(path, "rb")  # noqa: PTH123, SIM115
    return io.BufferedReader(pa.CompressedInputStream(stream, codec)) if codec else stream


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

"""The usual block of a log, which has no quotes and no irregular line, read where it lies.

Its cells become numbers and keys a few lines at a time, and only a column that is asked for by name is copied out.
Arrow's parser, which takes any other block, would be most of an online pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import hash_text
from clickleaf.data.parsing.arrow import equal_to, from_spans
from clickleaf.data.parsing.numbers import scan_numbers
from clickleaf.runtime.arrays import F64, I32, I64, U8, U64, Bools, Spans, unsigned
from clickleaf.runtime.intrinsics import lowest_bit, matching_bytes, set_bits
from clickleaf.runtime.jit import kernel

_NEWLINE, _RETURN, _QUOTE = b'\n\r"'
_TILE = 256  # lines, which stay in cache while their columns are read in turn


class _Grid(NamedTuple):
    data: U8
    ends: I32
    """-1, and then the position of each cell's separator or line end."""
    width: int


class PlainCells(Mapping[str, pa.Array]):
    def __init__(self, grid: _Grid, lines: int, names: Sequence[str]) -> None:
        self._grid, self._lines = grid, lines
        self._places = {name: place for place, name in enumerate(names) if name}
        self._copied: dict[str, pa.Array] = {}

    @classmethod
    def split(cls, block: bytes, lines: int, names: Sequence[str], separator: str, quoted: bool) -> PlainCells | None:
        """None unless the block is `lines` whole lines of unquoted cells, one for each name, with no blank line."""
        data, cells = np.frombuffer(block, np.uint8), lines * len(names)
        if len(names) < 2 or not 0 < cells <= len(data) or block[-1] != _NEWLINE:
            return None
        ends = np.empty(cells + 65, np.int32)
        regular = _find_ends(data, ord(separator), _QUOTE if quoted else 0, lines, len(names), ends)
        return cls(_Grid(data, ends, len(names)), lines, names) if regular else None

    def beside(self, columns: dict[str, pa.Array]) -> PlainCells:
        """Adds columns that the block does not hold."""
        self._places = dict.fromkeys(columns, -1) | self._places
        self._copied |= columns
        return self

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._copied:
            self._copied[name] = from_spans(self._spans(name))
        return self._copied[name]

    def _spans(self, name: str) -> Spans:
        starts, stops = np.empty((2, self._lines), np.int32)
        _bound_cells(self._grid, self._places[name], 0, starts, stops)
        return starts, stops, self._grid.data

    def may_repeat_header(self) -> bool:
        return any(equal_to(self._spans(name), name).any() for name in list(self._places)[-1:])

    def fill(self, batch: Batch, targets: Sequence[tuple[str | None, int, int]], seeds: U64, decimal: str) -> Bools:
        """A target is a column, and its row of `Batch.numbers` and of `Batch.keys` or -1.

        Returns which of them are left to the general readers: those absent, or with a value that needs more care.
        """
        places = np.array([(self._places.get(name or "", -1), *rows) for name, *rows in targets], np.int64).reshape(
            -1, 3
        )
        left, scratch = places[:, 0] < 0, np.empty((2, _TILE), np.int32)
        _fill(self._grid, places, seeds, ord(decimal), batch.numbers, batch.keys, left, scratch)
        return left


@kernel()
def count_lines(data: U8) -> int:
    whole, lines = len(data) // 64 * 64, 0
    for start in range(0, whole, 64):
        lines += set_bits(matching_bytes(data, start, _NEWLINE))
    for byte in data[whole:]:
        lines += byte == _NEWLINE
    return lines


@kernel()
def _find_ends(data: U8, separator: int, quote: int, lines: int, columns: int, ends: I32) -> bool:
    """64 bytes at a step. False if the lines are irregular."""
    ends[0], found, cells = -1, np.uint64(1), np.uint64(lines * columns)
    whole, returns = len(data) // 64 * 64, 0
    for start in range(0, whole, 64):
        if found > cells or matching_bytes(data, start, quote):
            return False
        marks = matching_bytes(data, start, separator) | matching_bytes(data, start, _NEWLINE)
        to, found = found, found + np.uint64(set_bits(marks))
        while marks:
            for _ in range(16):  # more than are needed, as a rule: that is cheaper than a mispredicted branch
                ends[to] = start + lowest_bit(marks)
                to, marks = to + np.uint64(1), marks & (marks - np.uint64(1))
        returns += set_bits(matching_bytes(data, start, _RETURN))
    for at in range(whole, len(data)):
        if found > cells or data[at] == quote:
            return False
        ends[found] = at
        found += np.uint64(data[at] == separator or data[at] == _NEWLINE)
        returns += data[at] == _RETURN
    if found != cells + np.uint64(1):
        return False
    for line in range(1, lines + 1):
        end = ends[line * columns]
        if data[end] != _NEWLINE or _is_blank(data[ends[(line - 1) * columns] + 1 : end], separator):
            return False
        returns -= data[end - 1] == _RETURN
    return returns == 0


@kernel()
def _is_blank(line: U8, separator: int) -> bool:
    at = 0
    while at < len(line) and (line[at] <= 32 or line[at] == separator):
        at += 1
    return at == len(line)


@kernel()
def _bound_cells(grid: _Grid, column: int, first_line: int, starts: I32, stops: I32) -> None:
    for line in range(len(starts)):
        cell = unsigned((first_line + line) * grid.width + column)
        starts[line], stops[line] = grid.ends[cell] + 1, grid.ends[cell + unsigned(1)]
    for line in range(len(stops) if column == grid.width - 1 else 0):
        stops[line] -= grid.data[stops[line] - 1] == _RETURN


@kernel()
def _fill(grid: _Grid, places: I64, seeds: U64, mark: int, numbers: F64, keys: U64, left: Bools, scratch: I32) -> None:
    for first in range(0, keys.shape[1], _TILE):
        last = min(first + _TILE, keys.shape[1])
        texts = scratch[0, : last - first], scratch[1, : last - first], grid.data
        for target in range(len(places)):
            if left[target]:
                continue
            number, key = places[target, 1], places[target, 2]
            _bound_cells(grid, places[target, 0], first, texts[0], texts[1])
            if number >= 0 and scan_numbers(texts, mark, numbers[number, first:last]):
                left[target] = True
            if key >= 0 and not hash_text(seeds[key], texts, keys[key, first:last]):
                left[target] = True

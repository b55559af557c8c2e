"""Splitting the usual block of a log, which has no quotes and no irregular line, into Arrow columns.

It is three times as fast as Arrow's parser, which would otherwise be half of an online pass. Any other block
is Arrow's.
"""

import numpy as np
import pyarrow as pa

from clickleaf.arrays import I32, U8, signed
from clickleaf.intrinsics import copy_16_bytes, lowest_bit, matching_bytes, set_bits
from clickleaf.jit import kernel

_NEWLINE, _RETURN, _QUOTE = b'\n\r"'
_SLACK = 16  # a cell is copied in whole steps of this many bytes


def split_plain(block: bytes, lines: int, columns: int, separator: str, quoted: bool) -> list[pa.Array] | None:
    """None unless the block is `lines` whole lines of `columns` unquoted cells."""
    data = np.frombuffer(block, np.uint8)
    if columns < 2 or not 0 < lines * columns <= len(data) or block[-1] != _NEWLINE:
        return None
    ends = np.empty(lines * columns + 65, np.int32)
    if not _find_ends(data, ord(separator), _QUOTE if quoted else 0, lines, columns, ends):
        return None
    offsets, text = np.empty((columns, lines + 1), np.int32), np.empty(len(data) + _SLACK * (columns + 1), np.uint8)
    _gather_columns(data, ends, offsets, text)
    shared = pa.py_buffer(text)
    return [pa.Array.from_buffers(pa.string(), lines, [None, pa.py_buffer(starts), shared], 0) for starts in offsets]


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
    """`ends[1:]` become the positions of the separators and line ends, 64 bytes at a step."""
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
        if data[end] != _NEWLINE:
            return False
        returns -= data[end - 1] == _RETURN
    return returns == 0


@kernel(allocates=True)
def _gather_columns(data: U8, ends: I32, offsets: I32, text: U8) -> None:
    columns, lines = offsets.shape[0], offsets.shape[1] - 1
    sizes = np.zeros(columns, np.int32)
    for line in range(lines):
        _add_lengths(ends[line * columns :], sizes)
    offsets[:, 0] = np.cumsum(sizes + _SLACK) - sizes - _SLACK
    for first in range(0, lines, 64):  # a few lines at a time, so that they stay in the fastest cache
        for column in range(columns):
            _copy_cells(
                data,
                ends[column:],
                columns,
                first,
                min(first + 64, lines),
                column == columns - 1,
                offsets[column],
                text,
            )


@kernel()
def _add_lengths(ends: I32, sizes: I32) -> None:
    for column in range(len(sizes)):
        sizes[column] += ends[column + 1] - ends[column] - 1


@kernel()
def _copy_cells(
    data: U8, ends: I32, columns: int, first: int, last: int, ends_line: bool, offsets: I32, text: U8
) -> None:
    to, last_step = signed(offsets[first]), len(data) - _SLACK
    for line in range(np.uint64(first), np.uint64(last)):
        cell = line * np.uint64(columns)
        start, stop = ends[cell] + 1, signed(ends[cell + np.uint64(1)])
        if ends_line and data[stop - 1] == _RETURN:
            stop -= 1
        if stop > last_step:
            for at in range(stop - start):
                text[to + at] = data[start + at]
        else:
            at = 0
            while True:
                copy_16_bytes(data, start + at, text, to + at)
                if (at := at + _SLACK) >= stop - start:
                    break
        to += stop - start
        offsets[line + np.uint64(1)] = to

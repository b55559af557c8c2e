"""Vowpal Wabbit, libsvm and libffm text: a label, then `name:value` features in namespaces."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from clickleaf.data.batch import Bags
from clickleaf.data.hashing import hash_bytes, hash_integer, read_keyword
from clickleaf.data.parsing.arrow import from_numpy, from_spans
from clickleaf.data.parsing.chunk import Chunk, PendingChunk
from clickleaf.data.parsing.numbers import scan_number
from clickleaf.data.readers.base import RULES, Reading
from clickleaf.data.readers.blocks import Block, read_blocks
from clickleaf.data.readers.blocks import cut as cut
from clickleaf.runtime.arrays import F32, F64, I64, U8, U16, U64, Array
from clickleaf.runtime.errors import InputError, shown
from clickleaf.runtime.intrinsics import bytes_up_to, lowest_bit, matching_bytes
from clickleaf.runtime.jit import kernel

FORMATS = ("vw", "libsvm", "libffm")
MAX_NAMESPACES = 2048
_SLOTS = 2 * MAX_NAMESPACES
_VW, _LIBSVM, _LIBFFM = range(3)
_NEWLINE, _BAR, _COLON, _HASH, _QUOTE, _DOT, _Q, _ONE = b"\n|:#'.q1"
_LABEL, _TAG, _LINE = 0, 2, 4  # columns of a row's `marks`: two spans of bytes, and the line's number
_WEIGHT, _BASE = range(2)
_SHAPES = (
    "label [weight [base]] [tag]|namespace name[:value] ...",
    "label index:value ...",
    "label field:index:value ...",
)


def read(path: str, reading: Reading) -> Iterator[PendingChunk]:
    return (
        partial(parse_block, block, FORMATS.index(reading.form), reading.rules)
        for block in read_blocks(path, span=reading.span)
    )


def parse_block(block: Block, form: int, rules: int = RULES) -> Chunk:
    block.check_encoding()
    data = np.frombuffer(block.data, np.uint8)
    most_rows, most_entries = block.lines + 1, len(data) // 2 + 1
    offsets, marks = np.zeros(most_rows + 1, np.int64), np.zeros((most_rows, 5), np.int64)
    headers, spaces = np.tile([[1.0], [0.0]], most_rows), np.zeros((_SLOTS, 4), np.int64)
    entries: list[Array] = [np.empty(most_entries, dtype) for dtype in (np.uint16, np.uint64, np.float32)]
    scratch = [*entries, np.zeros(32, np.uint8)]
    rows, fault = _scan(data, form, rules, offsets, marks, headers, spaces, *scratch)
    if fault >= 0:
        token = block.data[fault : fault + 200].split()[0]
        line = block.data.count(b"\n", 0, fault)
        raise InputError(
            f"{block.at(line)}: cannot read {shown(token)}. A line of {FORMATS[form]} text is "
            f"`{_SHAPES[form]}`, with finite values, and a file has at most {MAX_NAMESPACES} namespaces."
        )
    found = sorted(spaces[spaces[:, 0] != 0, 1:].tolist())
    columns = {"label": from_spans((marks[:rows, _LABEL], marks[:rows, _LABEL + 1], data))}
    if form == _VW:
        columns["weight"] = from_numpy(headers[_WEIGHT, :rows])
        columns["tag"] = from_spans((marks[:rows, _TAG], marks[:rows, _TAG + 1], data))
    return Chunk(
        block.source,
        rows,
        columns,
        lambda row: block.at(marks[row, _LINE]),
        sparse=Bags(offsets[: rows + 1], *(array[: offsets[rows]].copy() for array in entries)),
        namespaces=[block.data[start:stop].decode() or "features" for _, start, stop in found],
        base=headers[_BASE, :rows].copy() if headers[_BASE].any() else None,
    )


@kernel()
def _token(data: U8, start: int) -> tuple[int, int, int]:
    """Where the token at `start` ends, and its first and last colons, which are its end if it has none.

    The usual token, short and with up to two colons, is found without a loop.
    """
    if start + 64 <= len(data):
        ends = bytes_up_to(data, start, 32) | matching_bytes(data, start, _BAR)
        end = ends & ~(ends - np.uint64(1))
        colons = matching_bytes(data, start, _COLON) & (end - np.uint64(1))
        others = colons & (colons - np.uint64(1))
        if ends and not others & (others - np.uint64(1)):
            first = start + lowest_bit(colons | end)
            return start + lowest_bit(end), first, start + lowest_bit(others) if others else first
    stop, first, last = start, -1, -1
    while stop < len(data):
        byte = data[np.uint64(stop)]
        if byte <= 32 or byte == _BAR:
            break
        if byte == _COLON:
            first, last = stop if first < 0 else first, stop
        stop += 1
    return stop, stop if first < 0 else first, stop if last < 0 else last


@kernel()
def _value(data: U8, colon: int, stop: int) -> float:
    if colon == stop or (colon + 2 == stop and data[colon + 1] == _ONE):
        return 1.0
    return scan_number(data, colon + 1, stop, _DOT)[0]


@kernel()
def _namespace(data: U8, start: int, stop: int, spaces: I64, known: int) -> tuple[np.uint64, int]:
    """A namespace's seed and number. `spaces` is a hash table with rows of (seed, number, start, stop)."""
    seed = hash_bytes(np.uint64(0), data, start, stop)
    slot = np.int64(seed >> np.uint64(8)) % _SLOTS
    while spaces[slot, 0] != 0 and spaces[slot, 0] != np.int64(seed):
        slot = (slot + 1) % _SLOTS
    if spaces[slot, 0] == 0:
        spaces[slot, 0], spaces[slot, 1], spaces[slot, 2], spaces[slot, 3] = (np.int64(seed), known, start, stop)
    return seed, spaces[slot, 1]


@kernel()
def _is_word(data: U8, start: int, stop: int) -> bool:
    """Not a misspelled or missing number."""
    return bool(start < stop and data[start] > _COLON and not np.isnan(read_keyword(data, start, stop)))


@kernel()
def _scan(
    data: U8,
    form: int,
    rules: int,
    offsets: I64,
    marks: I64,
    headers: F64,
    spaces: I64,
    columns: U16,
    keys: U64,
    values: F32,
    digits: U8,
) -> tuple[int, int]:
    """Fill the arrays. Returns the number of rows, and the position of the first bad token or -1."""
    at, row, line, entries, known = 0, 0, 0, 0, 0
    while at < len(data):
        tokens, in_features, scale, seed, column = 0, False, 1.0, np.uint64(0), 0
        line_start, unnamed = at, 0
        while at < len(data) and data[at] != _NEWLINE:
            if data[at] <= 32:
                at += 1
                continue
            if data[at] == _HASH and (form != _VW or not tokens):
                while at < len(data) and data[at] != _NEWLINE:
                    at += 1
                break
            line_start = line_start if tokens else at
            opens_namespace = data[at] == _BAR
            start = at + opens_namespace
            stop, first, last = _token(data, start)
            value = 1.0
            if opens_namespace:
                seed, column = _namespace(data, start, first, spaces, known)
                value = scale = _value(data, first, stop) if form == _VW else np.nan
                in_features, unnamed = True, 0
            elif form == _VW and not in_features:
                touches = stop < len(data) and data[stop] == _BAR
                if data[start] == _QUOTE or (touches and (tokens or np.isnan(scan_number(data, start, stop, _DOT)[0]))):
                    marks[row, _TAG], marks[row, _TAG + 1] = start + (data[start] == _QUOTE), stop
                elif tokens == 0:
                    marks[row, _LABEL], marks[row, _LABEL + 1] = start, stop
                elif tokens <= len(headers):
                    value = headers[tokens - 1, row] = scan_number(data, start, stop, _DOT)[0]
                else:
                    value = np.nan
            elif form != _VW and first == stop:
                marks[row, _LABEL], marks[row, _LABEL + 1] = start, stop
                value = np.nan if tokens else 1.0
            elif form == _VW or data[start] != _Q or (first < last and rules > 1):  # qid:N is no feature
                if form != _VW:
                    seed, column = _namespace(data, start, first if form == _LIBFFM else start, spaces, known)
                    start = first + 1 if form == _LIBFFM else start
                value = scale * _value(data, last, stop) if (first < last) == (form == _LIBFFM) else np.nan
                if form == _VW and np.isnan(value) and first == last and _is_word(data, last + 1, stop):
                    value, last = scale, stop  # as in city:paris
                numbered = form == _VW and start == last and rules > 1
                if value != 0 and start <= last:
                    columns[entries], values[entries] = column, value
                    keys[entries] = (
                        hash_integer(seed, unnamed, digits) if numbered else hash_bytes(seed, data, start, last)
                    )
                    entries += 1
                unnamed += numbered
            known = max(known, column + 1) if seed else known
            if not abs(value) < 3e38 or known > MAX_NAMESPACES:
                return row, at
            tokens, at = tokens + 1, stop
        if tokens and form == _VW and not in_features:
            return row, line_start
        if tokens:
            marks[row, _LINE], offsets[row + 1] = line, entries
            row += 1
        line, at = line + 1, at + 1
    return row, -1

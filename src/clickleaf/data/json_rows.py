"""A JSON array of objects that share one layout, read without making a dict of each.

Programs write every candidate with the same keys in the same order. A kernel then only has to find the values.
"""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import msgspec
import numpy as np

from clickleaf.data.hashing import hash_cell, hash_number, same_bytes
from clickleaf.data.parsing.numbers import scan_number
from clickleaf.runtime.arrays import F64, I32, I64, U8, U64, Bools, signed, unsigned
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.jit import kernel

_QUOTE, _COMMA, _DOT, _OPEN, _CLOSE, _BEGIN, _END, _N = b'",.{}[]n'
_PADDING = bytes(8)  # text is read eight bytes at a time
_MOST_KEYS = 20_000


class JsonRows(Sequence[dict[str, Any]]):
    def __init__(self, text: bytes, names: list[str], spans: I32) -> None:
        self.text, self._data = text, np.frombuffer(text, np.uint8)
        self.places = {name: place for place, name in enumerate(names)}
        self._spans = spans
        """Shape (rows, names, 2): where each value starts and stops."""

    @classmethod
    def of(cls, valid_json: msgspec.Raw, most_rows: int) -> JsonRows | None:
        """None unless it is an array of two or more objects that are laid out alike, with no nesting or escape."""
        text = b"".join((valid_json, _PADDING))
        if not text.startswith(b"[") or b"\\" in text:
            return None
        try:
            text.isascii() or text.decode()
            names = list(msgspec.json.decode(text[1 : text.index(b"}") + 1], type=dict[str, Any]))
        except ValueError, RecursionError:
            return None
        if not 0 < len(names) <= _MOST_KEYS:
            return None
        spans = np.empty((min(most_rows, len(text) // (5 * len(names))), len(names), 2), np.int32)
        rows = _find_values(np.frombuffer(text, np.uint8), spans)
        return cls(text, names, spans[:rows]) if rows > 1 else None

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, row: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return list(self)[row]
        return dict(zip(self.places, self._decode(self._spans[row]), strict=True))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(_decoded(memoryview(self.text)[: -len(_PADDING)]))

    def column(self, name: str) -> list[Any]:
        return self._decode(self._spans[:, self.places[name]].copy())

    def _decode(self, spans: I32) -> list[Any]:
        listed = np.empty(len(self.text), np.uint8)
        return _decoded(listed[: _list_values(self._data, spans, listed)].data)

    def fill(self, names: list[str], places: I64, seeds: U64, numbers: F64, keys: U64) -> list[str]:
        """Fill the columns whose values are all text, null or short numbers, as each takes them. Returns the others."""
        others, members = np.zeros(len(names), bool), np.array([self.places[name] for name in names])
        _fill(self._data, self._spans, members, places, seeds, numbers, keys, others)
        return [names[place] for place in others.nonzero()[0]]


def warm_up() -> None:
    """So that no request waits for a kernel."""
    rows = JsonRows.of(msgspec.Raw(b'[{"a":1},{"a":2}]'), 2)
    assert rows and rows.column("a")
    rows.fill(["a"], np.array([[0, -1]]), np.empty(0, np.uint64), np.empty((1, 2)), np.empty((0, 2), np.uint64))


def _decoded(text: memoryview) -> list[Any]:
    try:
        return msgspec.json.decode(text, type=list[Any])
    except msgspec.DecodeError as error:
        raise InputError(str(error).partition(" - at ")[0]) from None


@kernel()
def _after_value(data: U8, at: int) -> int:
    """-1 for a list or an object."""
    if data[unsigned(at)] == _QUOTE:
        at += 1
        while data[unsigned(at)] != _QUOTE:
            at += 1
        return at + 1
    if data[unsigned(at)] | 32 == _OPEN:
        return -1
    while data[unsigned(at)] > 32 and data[unsigned(at)] != _COMMA and data[unsigned(at)] != _CLOSE:
        at += 1
    return at


@kernel()
def _after_spaces(data: U8, at: int) -> int:
    while at < len(data) - 1 and data[at] <= 32:
        at += 1
    return at


@kernel()
def _after_key(data: U8, at: int) -> int:
    """From the brace or comma before a member to its value, or -1 if no member follows."""
    at = _after_spaces(data, _after_spaces(data, at) + 1)
    return _after_spaces(data, _after_spaces(data, _after_value(data, at)) + 1) if data[at] == _QUOTE else -1


@kernel()
def _find_values(data: U8, spans: I32) -> int:
    """Returns the count of rows, or 0 unless the text between their values is that of the first row."""
    first = at = _after_spaces(data, 1)
    for row in range(len(spans)):
        for member in range(spans.shape[1]):
            gap = spans[0, member - 1, 1] if member else first
            if row == 0:
                start = _after_key(data, at) if data[_after_spaces(data, at)] == (_COMMA if member else _OPEN) else -1
            else:
                start = at + spans[0, member, 0] - gap
                alike = start < len(data) - 8 and same_bytes(data, gap, at, start - at) and data[start] > 32
                start = start if alike else -1
            at = _after_value(data, start) if start >= 0 else -1
            if at < 0:
                return 0
            spans[row, member, 0], spans[row, member, 1] = start, at
        at = _after_spaces(data, at)
        if data[at] != _CLOSE:
            return 0
        at = _after_spaces(data, at + 1)
        if data[at] == _END:
            return row + 1
        at = _after_spaces(data, at + 1)
    return 0


@kernel()
def _list_values(data: U8, spans: I32, out: U8) -> int:
    """Write them as a JSON array. Returns its length."""
    end = 0
    for value in range(len(spans)):
        out[end] = _COMMA if value else _BEGIN
        for at in range(spans[value, 0], spans[value, 1]):
            end += 1
            out[end] = data[at]
        end += 1
    out[end] = _END
    return end + 1


@kernel(allocates=True)
def _fill(data: U8, spans: I32, members: I64, places: I64, seeds: U64, numbers: F64, keys: U64, others: Bools) -> None:
    digits = np.zeros(32, np.uint8)
    for column in range(len(members)):
        others[column] = not _fill_column(data, spans, members[column], places[column], seeds, numbers, keys, digits)


@kernel()
def _fill_column(
    data: U8, spans: I32, member: int, place: I64, seeds: U64, numbers: F64, keys: U64, digits: U8
) -> bool:
    number, key = place[0], place[1]
    for row in range(len(spans)):
        start, stop = signed(spans[row, member, 0]), signed(spans[row, member, 1])
        if data[start] == _QUOTE:
            if number >= 0:
                return False
            keys[key, row] = hash_cell(seeds[key], data, start + 1, stop - 1)
            continue
        value, exact = (np.nan, True) if data[start] == _N else scan_number(data, start, stop, _DOT)
        if not exact or (key >= 0 and not hash_number(seeds[key], value, 2.0**53, keys[key], row, digits)):
            return False
        if number >= 0:
            numbers[number, row] = value
    return True

"""Columns as numbers, however they were spelled."""

import re

import numpy as np
import pyarrow as pa

from clickleaf.data.hashing import first_words, read_keyword, trim, word_length
from clickleaf.data.parsing.arrow import as_text, fixed_width, from_numpy, is_text, nulls, spans_of
from clickleaf.data.parsing.chunk import Cells, Chunk
from clickleaf.runtime.arrays import F64, U8, U64, Spans, signed
from clickleaf.runtime.jit import kernel

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_STORED_AS = {
    pa.from_numpy_dtype(kind).id: kind for kind in (np.float32, np.int32, np.int64)
}  # NumPy widens these faster
_POWERS_OF_TEN = 10.0 ** np.arange(309)
_ZERO, _DOT, _MINUS, _PLUS, _E = b"0.-+e"

_CURRENCY = r"[$€£¥]"
_DASHES = re.compile("[-\u2013\u2014]{1,3}")
_SPACE = "[ '\u00a0\u202f\u2019]"
_GROUPED = {
    ".": re.compile(rf"[-+]?[1-9]\d{{0,2}}((,|{_SPACE})\d{{2,3}})*(,|{_SPACE})\d{{3}}(\.\d*)?"),
    ",": re.compile(rf"[-+]?[1-9]\d{{0,2}}((\.|{_SPACE})\d{{3}})+(,\d*)?"),
}
_PLAIN = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE | re.ASCII)


@kernel()
def scan_number(data: U8, start: int, stop: int, mark: int) -> tuple[float, bool]:
    """A decimal number, or NaN if the bytes are none, and whether it is correctly rounded.

    It is wherever the digits and the power of ten are both exact in a double (Clinger, 1990).
    """
    negative = start < stop and data[start] == _MINUS
    if start < stop and (negative or data[start] == _PLUS):
        start += 1
    mantissa, digits, exponent, in_fraction = 0, 0, 0, False
    while start < stop:
        digit = data[np.uint64(start)] - _ZERO
        if 0 <= digit <= 9:
            digits += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + digit
                exponent -= in_fraction
            else:
                exponent += not in_fraction
        elif data[start] == mark and not in_fraction:
            in_fraction = True
        else:
            break
        start += 1
    if start < stop:
        if data[start] | 32 != _E or start + 1 == stop:
            return np.nan, False
        sign = -1 if data[start + 1] == _MINUS else 1
        start += 2 if start + 2 < stop and (sign < 0 or data[start + 1] == _PLUS) else 1
        power = 0
        for at in range(start, stop):
            if not _ZERO <= data[at] <= _ZERO + 9:
                return np.nan, False
            power = min(power * 10 + data[at] - _ZERO, 9999)
        exponent += sign * power
    if not digits:
        return np.nan, False
    scale = _POWERS_OF_TEN[min(abs(exponent), 308)]
    value = mantissa * scale if exponent >= 0 else mantissa / scale
    return -value if negative else value, mantissa < 2**53 and abs(exponent) <= 22


@kernel()
def _read_short_integers(texts: Spans, words: U64) -> int:
    """Replace each word with the bits of its number, by joining neighbouring lanes three times.

    A value that is not up to eight digits gets infinity. Returns the count of those.
    """
    others = 0
    for row in range(len(words)):
        length, whole = word_length(texts, row)
        unused = np.uint64(32 - 4 * length)
        digits = (words[row] ^ np.uint64(0x3030303030303030)) << unused << unused
        no_digits = (digits | digits + np.uint64(0x7676767676767676)) & np.uint64(0x8080808080808080)
        digits = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
        digits = (digits * np.uint64(100) + (digits >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
        value = float(np.int32(digits * np.uint64(10_000) + (digits >> np.uint64(32)))) if length else np.nan
        short = whole & (no_digits == 0)
        words[row] = np.float64(value if short else np.inf).view(np.uint64)
        others += not short
    return others


@kernel()
def scan_numbers(texts: Spans, mark: int, out: F64) -> int:
    """Fill `out`, with infinity for each value that needs a slower reader. Returns their count."""
    (starts, stops, data), words, left_over = texts, out.view(np.uint64), 0
    first_words(texts, words)
    for row in range(len(out) if _read_short_integers(texts, words) else 0):
        if out[row] != np.inf:
            continue
        start, stop = trim(data, signed(starts[row]), signed(stops[row]))
        value, exact = scan_number(data, start, stop, mark)
        if not exact and start < stop:
            value = read_keyword(data, start, stop)
            if value < 0:
                value = np.inf
                left_over += 1
        out[row] = value
    return left_over


def read_spelled(text: str, decimal: str) -> float | None:
    """A number with thousands separators, a currency, a percent sign or a decimal comma.

    Reports write dashes for none, which is NaN, and `< 10%` for a small share, which counts as its bound.

    >>> read_spelled("$1,234.50", "."), read_spelled("1.234,5 €", ","), read_spelled("1,5", ".")
    (1234.5, 1234.5, None)
    """
    text = re.sub(_CURRENCY, "", text.replace("\u2212", "-")).strip()
    if _DASHES.fullmatch(text):
        return np.nan
    text = text[1:].lstrip() if text.startswith(("<", ">")) and text.endswith("%") else text
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    percent = text.endswith("%")
    text = text.removesuffix("%").strip()
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == ",":
        text = text.replace(".", "?").replace(",", ".")
    return float(text) / (100 if percent else 1) if _PLAIN.fullmatch(text) else None


def decimal_marks(texts: list[str]) -> tuple[set[str], list[str]]:
    """The marks that some value can be read with alone, and the values that the two marks read apart."""
    proven, ambiguous = set(), []
    for text in texts:
        with_point, with_comma = read_spelled(text, "."), read_spelled(text, ",")
        if with_point is None and with_comma is not None:
            proven.add(",")
        elif with_comma is None and with_point is not None:
            proven.add(".")
        elif with_point != with_comma:
            ambiguous.append(text)
    return proven, ambiguous


def is_duration(array: pa.Array) -> bool:
    """A length of time or a time of day, which counts as so many seconds."""
    return bool(pa.types.is_duration(array.type) or pa.types.is_time(array.type))


def try_numbers(cells: Cells, out: F64) -> list[int]:
    """Fill `out`, with NaN for missing and non-finite values. Returns the rows that hold no number."""
    array, decimal = cells.array, cells.decimal or "."
    unreadable = []
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or array.type == pa.bool_():
        out[:] = stored = fixed_width(array, _STORED_AS.get(array.type.id, np.float64))
        if array.null_count:
            out[nulls(array)] = np.nan
        if not np.isinf(stored).any():
            return []
    elif is_duration(array):
        ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
        out[:] = np.where(nulls(array), np.nan, fixed_width(ticks, np.float64) / PER_SECOND[array.type.unit])
    elif pa.types.is_nested(array.type):
        return np.flatnonzero(~nulls(array)).tolist()
    else:
        array = array if is_text(array) else as_text(array)
        if not scan_numbers(spans_of(array), ord(decimal), out):
            return []
        rows = np.flatnonzero(np.isinf(out))
        rest = array.filter(from_numpy(np.isinf(out)))
        if (plain := _cast(rest) if decimal == "." else None) is not None:
            out[rows] = plain
        else:
            distinct = rest.dictionary_encode()
            values = [
                read_spelled(text.decode(errors="replace"), decimal)
                for text in distinct.dictionary.cast("binary").to_pylist()
            ]
            codes = fixed_width(distinct.indices, np.int32)
            out[rows] = np.array(values, np.float64)[codes]
            unreadable = rows[np.array([value is None for value in values])[codes]].tolist()
    out[np.isinf(out)] = np.nan
    return unreadable


def _cast(texts: pa.Array) -> F64 | None:
    try:
        return fixed_width(texts, np.float64)
    except pa.ArrowInvalid:
        return None


def read_numbers(cells: Cells, out: F64 | None = None, advice: str = "Correct it.") -> F64:
    out = np.empty(len(cells)) if out is None else out
    if unreadable := try_numbers(cells, out):
        raise cells.error(unreadable[0], f"is not a number. {advice}")
    return out


def optional_numbers(chunk: Chunk, name: str) -> F64:
    cells = chunk.find([name])
    return np.full(chunk.rows, np.nan) if cells is None else read_numbers(cells)

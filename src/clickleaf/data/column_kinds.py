"""Telling how one column's values are to be read, from a sample of them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.data.batch import offsets_of
from clickleaf.data.hashing import seed_of, with_rules
from clickleaf.data.parsing import labels
from clickleaf.data.parsing.arrow import as_text, is_list, is_text, text_buffers
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import LIST_MARKS, LIST_SEPARATORS, Cells
from clickleaf.data.parsing.lists import split_lists
from clickleaf.data.parsing.numbers import is_duration, read_numbers, try_numbers
from clickleaf.data.schema import MAX_LENGTH, Column, Kind
from clickleaf.runtime.arrays import F64, I64
from clickleaf.runtime.errors import InputError

_FREQUENT_SHARE, _NEARLY_ALL = 0.02, 0.9
_GLANCE, _LOOK = 200, 5000  # rows
_MOST_CODES = 200
_SEED = seed_of("")
_ID_NAME = re.compile(r"(.*[_. -])?(?i:id|uuid|guid)|.*[a-z]I[dD]")
_PERSONAL_NAME = re.compile(
    r"(?i)(.*[_. -])?(user|customer|member|account|visitor|session|cookie|login|e?-?mail|phone|ip|idfa|gaid)(_?name)?"
)
_ID_VALUE = re.compile(r"@|\d{6}|\d+\.\d+\.\d+\.\d+|(?=[a-fA-F:-]*\d)[0-9a-fA-F:-]{12}")
_VERSION_NAME = re.compile(r"(.*[_. -])?(?i:version|ver|osv)|.*[a-z]Version")
# 007 and 12e45678 parse as numbers, but no program writes a number that way.
_ID_TEXT = re.compile(rb"\n\s*(0\d+|\d+[eE]\d{3,}|\d{2,}[eE]\d+|\d{16,})\s*\n")
_ROUNDED_ID = re.compile(rb"\n(\d[.,]\d{1,14}[eE]\+[12]\d)\n")
_CODE = re.compile(rb"[A-Z]{2,5}")
_DATE = re.compile(rb"(\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?)?")
_FLOATS = re.compile(rb"\[[-+\d\s.,;eE]+\]?|[-+\d.eE]+(\|[-+\d.eE]+)+")  # NumPy breaks a long list into lines
_DOTTED_OR_LISTED = re.compile(r"v?\d+([.,;|]\d+)+")


def kind_of(name: str, sample: list[Cells]) -> Kind:
    if any(is_list(cells.array) or _spells_floats(cells) for cells in sample):
        return "set"
    if any(is_duration(cells.array) for cells in sample):
        return "number"
    named = _ID_NAME.fullmatch(name) or _VERSION_NAME.fullmatch(name)
    if named or any(pa.types.is_dictionary(cells.array.type) for cells in sample):
        return "category"
    parts = [np.empty(len(cells)) for cells in sample]
    numbers, words = 0, []
    for cells, values in zip(sample, parts, strict=True):
        if len(try_numbers(_first(cells, _GLANCE), values[:_GLANCE])) > _GLANCE / 2:
            return "category"
        words += [(cells, row) for row in try_numbers(cells, values)]
        numbers += int(np.isfinite(values).sum())
    values = np.concatenate(parts)
    values = values[~np.isnan(values)]
    if not numbers or any(b"." not in lines and _ID_TEXT.search(lines) for lines in map(_lines, sample)):
        return "category"
    if words:
        texts = [labels.texts_at(cells, np.array([row]))[0].strip() for cells, row in words[:_GLANCE]]
        # A slip is rare and happens once. A word that comes again and again is a value, and so is 17.4.1.
        meant = max(map(texts.count, texts)) >= 5 and len(np.unique(values)) <= _MOST_CODES
        if meant or len(words) > max(1, numbers // 50) or numbers < 5 or all(text.count(".") > 1 for text in texts):
            return "category"
        raise words[0][0].error(
            words[0][1],
            f"is not a number, as nearly all the column's values are. Correct it, or pass --categorical {name}",
        )
    if (values != np.floor(values)).any():
        return "category" if any(map(_spells_one_number_twice, sample, parts, strict=False)) else "number"
    return "category" if np.abs(values).max() >= 1e15 else "integer"


def column_of(name: str, kind: Kind, sample: list[Cells]) -> Column:
    if kind == "set" and (length := vector_length(sample)):
        if length > MAX_LENGTH:
            raise InputError(f"Column {name!r} has vectors of {length:,} numbers, and {MAX_LENGTH:,} is the limit.")
        return Column(name, "vector", length=length)
    if kind not in ("category", "integer"):
        return Column(name, kind, spaced=kind == "set" and _is_spaced(sample))
    cells = _first(max(sample, key=len), _LOOK)
    if _ID_NAME.fullmatch(name) and (rounded := _ROUNDED_ID.search(lines := _lines(cells))):
        raise cells.error(
            lines.count(b"\n", 0, rounded.start()),
            "is an id that has lost digits, as a spreadsheet saves a long one. Export the column as text.",
        )
    na_is_value = kind == "category" and _na_is_value(sample)
    levels, share = labels.frequent_labels(cells, _FREQUENT_SHARE, with_rules(_SEED, False, na_is_value))
    distinct = _distinct(cells, _SEED) if kind == "category" else 0
    caseless = kind == "category" and distinct == _distinct(cells, with_rules(_SEED, True, False))
    case: Literal["any", "exact"] = "any" if caseless else "exact"
    by_number = kind == "category" and cells.of_numbers and bool(np.nansum(read_numbers(cells) % 1))
    column = Column(name, kind, None, levels, share > _NEARLY_ALL, case, na_is_value, by_number)
    return with_ids_hashed(column, many_values=distinct > _MOST_CODES)


def _spells_floats(cells: Cells) -> bool:
    """As JSON, NumPy and our own CSV write a list of them."""
    texts = [text for text in _lines(_first(cells, _GLANCE)).split(b"\n") if text.strip(b"[] ")]
    return bool(texts) and _FLOATS.fullmatch(texts[0]) is not None and b"." in texts[0]


def _float_lists(sample: list[Cells]) -> Iterator[tuple[F64, I64]]:
    """The entries and the lengths of each part of the sample that holds lists of floats."""
    for cells in (_first(cells, _LOOK) for cells in sample):
        typed = is_list(cells.array) and pa.types.is_floating(cells.array.type.value_type)
        if typed or _spells_floats(cells):
            entries, offsets = split_lists(cells, spaced=True)
            if not try_numbers(replace(cells, array=entries, decimal=None), values := np.empty(len(entries))):
                yield values, np.diff(offsets_of(~np.isnan(values))[offsets]).astype(bool) * np.diff(offsets)


def has_fractions(sample: list[Cells]) -> bool:
    """Whether it has lists of floats that cannot be ids."""
    return any((values % 1 > 0).any() for values, _ in _float_lists(sample))


def vector_length(sample: list[Cells]) -> int:
    """That of nearly all its lists of floats, or 0. Whole numbers from 0 up are ids, unless they are bits."""
    parts = list(_float_lists(sample))
    lengths = np.concatenate([[0], *(lengths for _, lengths in parts)]).astype(np.int64)
    usual = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
    amounts = any(((values % 1 > 0) | (values < 0)).any() or np.nanmax(values, initial=0) <= 1 for values, _ in parts)
    return usual if amounts and np.sum(lengths == usual) > _NEARLY_ALL * np.count_nonzero(lengths) else 0


def _is_spaced(sample: list[Cells]) -> bool:
    """Text with spaces and no other separator."""
    texts = b"".join(map(_lines, sample))
    return b" " in texts and not re.search(f"{LIST_SEPARATORS}|{LIST_MARKS}".encode(), texts)


def with_ids_hashed(column: Column, many_values: bool = False) -> Column:
    """A frequent value is kept as text, to name its segment, unless it or its column looks like someone's id."""
    whole = many_values or _ID_NAME.fullmatch(column.name) or _PERSONAL_NAME.fullmatch(column.name)
    hidden = (
        f"#{key:016x}" if level and (whole or _ID_VALUE.search(level)) else level
        for level, key in zip(column.levels, column.level_keys.tolist(), strict=True)
    )
    return msgspec.structs.replace(column, levels=tuple(hidden))


def _first(cells: Cells, rows: int) -> Cells:
    return replace(cells, array=cells.array[:rows])


def _distinct(cells: Cells, seed: np.uint64) -> int:
    return int(np.count_nonzero(np.diff(np.sort(read_keys(cells, seed)))))


def _lines(cells: Cells) -> bytes:
    """The first values of a text column, each between line ends."""
    array = cells.array[:_LOOK]
    array = as_text(array) if pa.types.is_dictionary(array.type) else array
    if not is_text(array):
        return b""
    offsets, data = text_buffers(array)
    return np.insert(data[offsets[0] : offsets[-1]], offsets - offsets[0], ord("\n")).tobytes()


def _spells_one_number_twice(cells: Cells, values: F64) -> bool:
    """As the versions 17.1 and 17.10 do. One program writes an amount in one way."""
    if not is_text(cells.array) or len(np.unique(values[:_LOOK])) > _MOST_CODES:
        return False
    texts = zip(_lines(cells).decode(errors="replace").split("\n")[1:], values[:_LOOK].tolist(), strict=False)
    spelled = {text: value for text, value in texts if _DOTTED_OR_LISTED.fullmatch(text) and value % 1}
    return len(set(spelled.values())) < len(spelled)


def _na_is_value(sample: list[Cells]) -> bool:
    """It is among other words where the column also has blanks, or among codes such as EU and APAC."""
    parts = list(map(_lines, sample))
    if not any(b"\nNA\n" in lines or b"\nNone\n" in lines for lines in parts):
        return False
    values = [value for lines in parts for value in lines.split(b"\n")[1:-1]]
    codes, blanks = list(filter(_CODE.fullmatch, values)), values.count(b"")
    among_codes = b"NA" in codes and len(set(codes)) > 1 and len(codes) > _NEARLY_ALL * (len(values) - blanks)
    return among_codes or (blanks > 0 and any(try_numbers(cells, np.empty(len(cells))) for cells in sample))


def is_time(cells: Cells) -> bool:
    kind, texts = cells.array.type, _lines(_first(cells, _GLANCE)).split(b"\n")
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind) or (any(texts) and all(map(_DATE.fullmatch, texts)))

"""Columns of lists: sets, words, sequences and vectors."""

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from clickleaf.data.batch import Bags, offsets_of
from clickleaf.data.hashing import key_of
from clickleaf.data.parsing.arrow import as_text, fixed_width, is_list, nulls
from clickleaf.data.parsing.categories import hash_array
from clickleaf.data.parsing.chunk import LIST_MARKS, LIST_SEPARATORS, Cells
from clickleaf.data.parsing.numbers import try_numbers
from clickleaf.runtime.arrays import F64, I64, U64
from clickleaf.runtime.jit import kernel


def split_lists(cells: Cells, words: bool = False, spaced: bool = False) -> tuple[pa.Array, I64]:
    """All entries, and each row's offset among them. In text, they are lower-case `words`, or stand between marks."""
    lists = cells.array
    if not is_list(lists) and words:
        plain = pc.replace_substring_regex(as_text(lists).cast("large_string"), r"[^\pL\pN\pM]+", " ")
        lists = pc.split_pattern(pc.utf8_lower(plain), " ")
    elif not is_list(lists):
        texts = as_text(lists).cast("large_string")
        if pc.any(pc.match_substring_regex(texts, LIST_MARKS)).as_py():
            texts = pc.replace_substring_regex(texts, r"""['"]\s+['"]""", ",")  # NumPy's
            numbers = pc.match_substring_regex(texts, r"^\[[-\d\s]+\]$")
            texts = pc.if_else(numbers, pc.replace_substring_regex(texts, r"\s+", ","), texts)
            texts = pc.replace_substring_regex(texts, LIST_MARKS, "")
        if spaced:
            lists = pc.split_pattern_regex(pc.utf8_trim_whitespace(texts), rf"\s*{LIST_SEPARATORS}\s*|\s+")
        else:
            lists = pc.split_pattern(pc.replace_substring(pc.replace_substring(texts, ",", "|"), ";", "|"), "|")
    entries = lists.flatten()
    if pa.types.is_nested(entries.type):
        raise cells.error(0, "is a list of lists or records. Flatten it, or --ignore the column.")
    return entries, offsets_of(np.where(nulls(lists), 0, fixed_width(pc.list_value_length(lists), np.int64)))


def as_sequences(entries: pa.Array, offsets: I64, seed: np.uint64, column: int) -> Bags:
    """In their order and with their repeats, but without missing values."""
    keys = hash_array(entries, seed)
    whole = Bags(offsets, np.full(len(keys), column, np.uint16), keys, np.ones(len(keys), np.float32))
    known = keys != key_of(seed, "")
    return whole if known.all() else whole.only(known)


def as_sets(entries: pa.Array, offsets: I64, seed: np.uint64, column: int) -> Bags:
    """Sorted, so that equal sets are equal rows."""
    sequences = as_sequences(entries, offsets, seed, column)
    _sort_rows(sequences.offsets, keys := sequences.keys)
    distinct = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
    distinct[sequences.offsets[:-1][np.diff(sequences.offsets) > 0]] = True
    return sequences if distinct.all() else sequences.only(distinct)


@kernel()
def _sort_rows(offsets: I64, keys: U64) -> None:
    """Shell's sort, which is quick on short rows, and unlike Numba's own compiles in no time."""
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        gap = stop - start
        while gap > 1:
            gap = gap // 3 + (gap // 3 % 2 == 0)
            for entry in range(start + gap, stop):
                key, at = keys[entry], entry
                while at - gap >= start and keys[at - gap] > key:
                    keys[at] = keys[at - gap]
                    at -= gap
                keys[at] = key


def read_vectors(cells: Cells, length: int) -> F64:
    """Shape (length, rows). A null or empty list is missing throughout."""
    entries, offsets = split_lists(cells, spaced=True)
    owners, lengths = np.repeat(np.arange(len(cells)), np.diff(offsets)), np.diff(offsets)
    if unreadable := try_numbers(Cells(cells.name, entries, cells.locate), values := np.empty(len(entries))):
        raise cells.error(owners[unreadable[0]], "is not a list of numbers.")
    whole = lengths == length
    if whole.all():
        return values.reshape(-1, length).T
    blank = np.bincount(owners, ~np.isnan(values), len(cells)) == 0
    cells.require(whole | blank, f"is not a list of {length} numbers, as the column's others are.")
    vectors = np.full((len(cells), length), np.nan)
    vectors[whole] = values[whole[owners]].reshape(-1, length)
    return vectors.T

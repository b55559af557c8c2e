"""Columns as keys: single categories, lists of them, and words."""

import unicodedata

import numpy as np
import pyarrow as pa

from clickleaf.data.hashing import folds_every_letter, hash_integers, hash_text, key_of
from clickleaf.data.parsing.arrow import (
    as_text,
    fixed_width,
    from_numpy,
    is_binary,
    nulls,
    spans_of,
    text_array,
    text_buffers,
)
from clickleaf.data.parsing.chunk import Cells
from clickleaf.data.parsing.numbers import try_numbers
from clickleaf.runtime.arrays import U64


def hash_array(array: pa.Array, seed: np.uint64, out: U64 | None = None) -> U64:
    """One key a value. An id has the same key as an integer, as a float and as text."""
    out = np.empty(len(array), np.uint64) if out is None else out
    if pa.types.is_dictionary(array.type) and len(array.dictionary) <= 4 * len(array):
        levels = np.append(hash_array(array.dictionary, seed), np.uint64(0))
        levels.take(fixed_width(array.indices, np.int32), out=out, mode="clip")
    elif pa.types.is_dictionary(array.type):
        return hash_array(array.dictionary_decode(), seed, out)
    elif pa.types.is_integer(array.type) and array.type != pa.uint64():
        hash_integers(seed, np.require(fixed_width(array, np.int64), requirements="W"), out)
    elif pa.types.is_floating(array.type):
        values = fixed_width(array, np.float64)
        whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        hash_integers(seed, np.where(whole, values, 0).astype(np.int64), out)
        if not whole.all():
            out[~whole] = hash_array(as_text(array.filter(from_numpy(~whole))), seed)
    else:
        texts = as_text(array)
        if not hash_text(seed, spans_of(texts), out) and not is_binary(texts):
            (offsets, data), any_case = text_buffers(texts), folds_every_letter(seed)
            if not is_normal(data[offsets[0] : offsets[-1]].tobytes(), any_case):
                distinct = texts.dictionary_encode(null_encoding="encode")
                hash_text(seed, spans_of(_normalized(distinct.dictionary, any_case).take(distinct.indices)), out)
        return out
    if array.null_count:
        out[nulls(array)] = key_of(seed, "")
    return out


def _normalized(texts: pa.Array, any_case: bool) -> pa.Array:
    """Text in which an accented letter has one spelling, whichever system wrote it."""
    values = ((text or b"").decode(errors="replace") for text in texts.cast(pa.large_binary()).to_pylist())
    return text_array(
        [unicodedata.normalize("NFC", value.replace("İ", "i").casefold() if any_case else value) for value in values]
    )


def is_normal(data: bytes, any_case: bool) -> bool:
    """Whether kernels can hash this text as it stands."""
    text = data.decode(errors="ignore")
    return unicodedata.is_normalized("NFC", text) and (
        not any_case or text.casefold().encode() == text.encode().lower()
    )


def read_keys(cells: Cells, seed: np.uint64, out: U64 | None = None) -> U64:
    if pa.types.is_nested(cells.array.type):
        cells.require(nulls(cells.array), "is a list, but the model takes one value a row here.")
        return hash_array(pa.nulls(len(cells)), seed, out)
    return hash_array(cells.array, seed, out)


def key_fractions(cells: Cells, seed: np.uint64, keys: U64) -> None:
    """Give a fraction one key, however it is spelled and in either precision."""
    try_numbers(cells, values := np.full(len(cells), np.nan))
    fractions = values % 1 > 0
    keys[fractions] = hash_array(from_numpy(values[fractions].astype(np.float32)), seed)


def require_exact_ids(cells: Cells, single: bool) -> None:
    """pandas makes floats of whole numbers beside a blank, and a long id is then another id. `single` minds float32."""
    if pa.types.is_floating(cells.array.type):
        sizes = np.abs(fixed_width(cells.array, np.float64))
        cells.require(
            nulls(cells.array)
            | ~(np.isfinite(sizes) & (sizes > 2.0 ** (24 if single and cells.array.type == pa.float32() else 53))),
            "is too long an id for a float, so it has lost digits. Load the column as text or as integers; or, if "
            "it is an amount, train with it under --numeric.",
        )

"""Arrow arrays as buffers that kernels can read, and back, without a copy where there need be none."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from clickleaf.data.batch import offsets_of
from clickleaf.runtime.arrays import I32, U8, Array, Bools, Spans, signed
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.intrinsics import copy_16_bytes
from clickleaf.runtime.jit import kernel

MAX_MAP_KEYS = 1000


def plain_columns(columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> dict[str, pa.Array]:
    """Contiguous arrays, with each field of a struct as a column `struct.field`, and so each key of a map."""
    plain: dict[str, pa.Array] = {}
    for name, column in columns.items():
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type):
            column = as_text(column)
        if pa.types.is_struct(column.type):
            children = zip(column.type, column.flatten(), strict=True)
            plain |= plain_columns({f"{name}.{child.name}": values for child, values in children})
        elif is_map(column.type) and (by_key := _by_key(column)):
            plain |= plain_columns({f"{name}.{key}": values for key, values in by_key.items()})
        elif is_map(column.type):
            plain[name.strip()] = pa.nulls(len(column))
        else:
            plain[name.strip()] = column
    return plain


def is_map(kind: pa.DataType) -> bool:
    """Polars has it as a list of keys with values."""
    listed = pa.types.is_large_list(kind) and pa.types.is_struct(kind.value_type)
    return bool(pa.types.is_map(kind) or (listed and [field.name for field in kind.value_type] == ["key", "value"]))


def _by_key(maps: pa.Array) -> dict[str, pa.Array]:
    offsets = fixed_width(maps.offsets, np.int64)
    keys, values = maps.values[offsets[0] : offsets[-1]].flatten()
    keys, owners = as_text(keys).dictionary_encode(), np.repeat(np.arange(len(maps)), np.diff(offsets))
    if len(keys.dictionary) > MAX_MAP_KEYS:
        raise InputError(f"A map has over {MAX_MAP_KEYS:,} keys, which is the limit. Make it a list of its keys.")
    places = np.full((len(keys.dictionary), len(maps)), -1, np.int32)
    places[fixed_width(keys.indices, np.int32), owners] = np.arange(len(owners))
    found = zip(keys.dictionary.to_pylist(), places, strict=True)
    return {key: values.take(from_numpy(own, (own < 0) | nulls(maps))) for key, own in found}


def as_spelled(array: pa.Array) -> pa.Array:
    """Decimals and UUIDs as the text that they have in CSV or a request. Other types are read as they are."""
    if pa.types.is_decimal(array.type):
        distinct = array.cast(pa.decimal256(array.type.precision, array.type.scale)).dictionary_encode()
        texts = (f"{value:f}" for value in distinct.dictionary.to_pylist())
        return text_array([t.rstrip("0").rstrip(".") if "." in t else t for t in texts]).take(distinct.indices)
    if array.type == pa.uuid() or (is_binary(array) and not pa.types.is_dictionary(array.type)):
        offsets, data = text_buffers(getattr(array, "storage", array).cast(pa.large_binary()))
        lengths, data = np.diff(offsets), data[offsets[0] : offsets[-1]]
        # Frames keep no more of a UUID's type than its 16 bytes. Some writers store text as bytes too.
        if np.isin(lengths, (0, 16)).all() and (array.type == pa.uuid() or not data.tobytes().isascii()):
            digits = np.frombuffer(data.tobytes().hex().encode(), np.uint8).reshape(-1, 32)
            dashed, offsets = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1), offsets_of(36 * (lengths > 0))
            return from_spans((offsets[:-1], offsets[1:], dashed.ravel()))
    return array


def is_text(array: pa.Array) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_binary(array: pa.Array) -> bool:
    return "binary" in str(array.type) and not is_list(array)


def is_list(array: pa.Array) -> bool:
    return isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def as_text(array: pa.Array) -> pa.Array:
    return array if is_text(array) else array.cast(pa.large_binary() if is_binary(array) else pa.large_string())


def text_array(texts: Sequence[str]) -> pa.Array:
    """`pa.array` would import pandas."""
    encoded = [text.encode() for text in texts]
    buffers = offsets_of(np.array([len(text) for text in encoded], np.int64)), b"".join(encoded)
    return pa.Array.from_buffers(pa.large_string(), len(texts), [None, *map(pa.py_buffer, buffers)])


def text_buffers(array: pa.Array) -> tuple[Array, U8]:
    """Offsets and bytes of a text array, without a copy. A null is the empty text."""
    _, offset_buffer, data = array.buffers()
    if not len(array):
        return np.frombuffer(bytes(4), np.int32), np.frombuffer(b"", np.uint8)
    width = np.int32 if array.type in (pa.string(), pa.binary()) else np.int64
    offsets = np.frombuffer(offset_buffer, width)[array.offset : array.offset + len(array) + 1]
    if array.null_count and np.diff(offsets)[nulls(array)].any():  # Arrow lets a null hide any bytes
        return text_buffers(array.fill_null(""))
    text = np.frombuffer(data or b"", np.uint8)
    offsets.flags.writeable = text.flags.writeable = False  # one signature to compile, not four
    return offsets, text


def spans_of(array: pa.Array) -> Spans:
    offsets, data = text_buffers(array)
    return offsets[:-1], offsets[1:], data


def from_spans(texts: Spans) -> pa.Array:
    return pa.Array.from_buffers(pa.string(), len(texts[0]), [None, *map(pa.py_buffer, _gathered(texts))], 0)


@kernel(allocates=True)
def _gathered(texts: Spans) -> tuple[I32, U8]:
    starts, stops, data = texts
    offsets = np.zeros(len(starts) + 1, np.int32)
    for row in range(len(starts)):
        offsets[row + 1] = offsets[row] + stops[row] - starts[row]
    out = np.empty(offsets[-1] + 16, np.uint8)
    for row in range(len(starts)):
        at, to = signed(starts[row]), signed(offsets[row])
        while at < stops[row] and at + 16 <= len(data):  # the next value overwrites what is too much
            copy_16_bytes(data, at, out, to)
            at, to = at + 16, to + 16
        while at < stops[row]:
            out[to] = data[at]
            at, to = at + 1, to + 1
    return offsets, out[: offsets[-1]]


def equal_to(texts: Spans, text: str) -> Bools:
    equal = np.empty(len(texts[0]), bool)
    _compare(texts, np.frombuffer(text.encode(), np.uint8), equal)
    return equal


@kernel()
def _compare(texts: Spans, wanted: U8, equal: Bools) -> None:
    starts, stops, data = texts
    for row in range(len(equal)):
        same = 0
        if stops[row] - starts[row] == len(wanted):
            while same < len(wanted) and data[starts[row] + same] == wanted[same]:
                same += 1
        equal[row] = same == len(wanted) == stops[row] - starts[row]


def nulls(array: pa.Array) -> Array:
    """Which values are null. Arrow's own `to_numpy` would import pandas."""
    bitmap = array.buffers()[0]
    if bitmap is None:
        return np.full(len(array), array.null_count > 0)
    valid = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=array.offset + len(array), bitorder="little")
    return np.asarray(valid[array.offset :] == 0)


def from_numpy(values: Array, missing: Array | None = None) -> pa.Array:
    """`pa.array` would import pandas, which takes longer than many a command."""
    data = _bitmap(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    buffers = [None if missing is None else _bitmap(~missing), data]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _bitmap(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def fixed_width(array: pa.Array, dtype: type[np.number]) -> Array:
    """The values of a numeric array as `dtype`, with anything in place of its nulls."""
    wanted = pa.from_numpy_dtype(dtype)
    if array.type != wanted:
        array = array.cast(wanted, safe=False)
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset : array.offset + len(array)]

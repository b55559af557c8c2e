"""The Open Inference Protocol's tensors, in JSON or in its binary extension, as a batch and back."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, pairwise
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.data.batch import Batch
from clickleaf.data.filling import fill_features
from clickleaf.data.hashing import hash_cell, hash_number
from clickleaf.data.parsing.arrow import from_numpy, plain_columns
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.readers.frames import to_arrow
from clickleaf.data.records import fill_plain
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import F64, I64, U8, U64, Array, signed
from clickleaf.runtime.errors import InputError, shown
from clickleaf.runtime.jit import kernel
from clickleaf.serve.messages import MAX_ROWS
from clickleaf.serve.rows import MOST_ENTRIES

TEXT, NUMBER = "BYTES", "FP64"
_PADDING = np.zeros(8, np.uint8)  # text is hashed eight bytes at a time
_TYPES = {"BOOL": np.dtype(bool), **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)}}
_TYPES |= {
    f"{sign.upper()}INT{bits}": np.dtype(f"<{sign or 'i'}{bits // 8}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Triton's, in microseconds."""


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=MOST_ENTRIES)]], msgspec.Meta(max_length=2)]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters = _Parameters()


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters = _Parameters()


class Inference(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] = []
    parameters: _Parameters = _Parameters()


class _Texts(msgspec.Struct):
    """Each after its length, as they came."""

    data: U8
    starts: I64
    """Of each length, and then the end."""

    def as_arrow(self) -> pa.Array:
        raw, starts = self.data.tobytes(), self.starts.tolist()
        return pa.array([raw[start + 4 : stop].decode() for start, stop in pairwise(starts)], pa.string())


class Tensor(msgspec.Struct):
    values: Any
    """An array of numbers, `_Texts`, or a list of anything that JSON has."""
    rows: int
    width: int

    def as_arrow(self, listed: bool) -> pa.Array:
        values = self.values
        if isinstance(values, np.ndarray):
            flat = from_numpy(values.astype(np.float32) if values.dtype == np.float16 else values.copy())
        else:
            flat = values.as_arrow() if isinstance(values, _Texts) else to_arrow(values)
        if self.width == 1 and not (listed and isinstance(values, np.ndarray)):
            return flat
        return pa.LargeListArray.from_arrays(from_numpy(np.arange(self.rows + 1) * self.width), flat)


def read_tensors(request: Inference, binary: U8) -> dict[str, Tensor]:
    tensors, at = {}, 0
    for given in request.inputs:
        rows, width = (*given.shape, 1, 1)[:2]
        try:
            size = given.parameters.binary_data_size
            values = _from_json(given) if size is None else _from_bytes(given, binary[at : (at := at + size)], size)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"Input {shown(given.name)}: {error}") from None
        if given.name in tensors:
            raise InputError(f"Input {shown(given.name)} is there twice.")
        tensors[given.name] = Tensor(values, rows, width)
    if at != len(binary):
        raise InputError(f"The inputs' binary_data_size add up to {at:,}, and {len(binary):,} bytes follow the JSON.")
    return tensors


def _type_of(given: _Input) -> np.dtype[Any]:
    if given.datatype not in _TYPES:
        raise ValueError(f"{shown(given.datatype)} is no datatype.")
    return _TYPES[given.datatype]


def _from_json(given: _Input) -> Any:
    data = given.data or []
    data = list(chain.from_iterable(data)) if data and isinstance(data[0], list) else data
    if len(data) != math.prod(given.shape):
        raise ValueError(f"it has {len(data):,} values, and its shape says {math.prod(given.shape):,}.")
    if given.datatype == TEXT or (_type_of(given).kind != "f" and set(map(type, data)) - {int, bool}):
        return data
    return np.array(data, _type_of(given)).reshape(len(data))


def _from_bytes(given: _Input, data: U8, size: int) -> Any:
    count = math.prod(given.shape)
    if (
        given.datatype == TEXT
        and 4 * count <= len(data) == size
        and _find_texts(data, starts := np.empty(count + 1, np.int64))
    ):
        return _Texts(data, starts)
    if given.datatype != TEXT and len(data) == size == count * _type_of(given).itemsize:
        return data.copy().view(_type_of(given))
    raise ValueError(f"its {len(data):,} bytes do not hold {count:,} values of {given.datatype}.")


@kernel()
def _find_texts(data: U8, starts: I64) -> bool:
    at = 0
    for row in range(len(starts) - 1):
        if at + 4 > len(data):
            return False
        starts[row], length = at, 0
        for place in range(4):
            length |= signed(data[at + place]) << (8 * place)
        at += 4 + length
    starts[-1] = at
    return at == len(data)


@kernel()
def _hash_texts(padded: U8, starts: I64, seed: np.uint64, keys: U64) -> bool:
    """Returns whether all are ASCII."""
    bits = 0
    for row in range(len(starts) - 1):
        keys[row] = hash_cell(seed, padded, starts[row] + 4, starts[row + 1])
        for at in range(starts[row] + 4, starts[row + 1]):
            bits |= padded[at]
    return bits < 128


def row_count(tensors: dict[str, Tensor]) -> int:
    counts = {tensor.rows for tensor in tensors.values()}
    if len(counts - {1}) > 1:
        raise InputError(
            f"Inputs have {' and '.join(map(str, sorted(counts - {1})[:2]))} rows. Give each as many, or 1."
        )
    rows = max(counts - {1}, default=1)
    if rows > MAX_ROWS or rows * sum(tensor.width for tensor in tensors.values() if tensor.width > 1) > MOST_ENTRIES:
        raise InputError(f"The limits are {MAX_ROWS:,} rows, and {MOST_ENTRIES:,} entries of lists.")
    return rows


def batch_of_tensors(schema: Schema, tensors: dict[str, Tensor], rows: int, now: float) -> Batch:
    """A tensor of one row stands for all, and is hashed once. Rows without a time have the time `now`."""
    config, named = schema.config, {schema.own_name(name): tensor for name, tensor in tensors.items()}
    listed = {column.name for column in schema.bag_columns} | schema.vector_rows.keys()

    def chunk_of(names: Iterable[str], repeated: bool = False) -> Chunk:
        try:
            columns = {name: named[name].as_arrow(name in listed) for name in names if name in named}
            columns = {n: pa.repeat(a[0], rows) if repeated and len(a) < rows else a for n, a in columns.items()}
            return Chunk("The request", rows, plain_columns(columns), lambda row: f"Row {row} of the request")
        except (UnicodeError, NotImplementedError, pa.ArrowException) as error:
            raise InputError(f"The inputs cannot be read: {error}") from None

    times = (
        schema.times(chunk_of([config.time], True))
        if config.time in named
        else np.full(rows, now if config.time else np.nan)
    )
    slots = chunk_of([config.position], True).find([config.position]) if config.position in named else None
    batch = schema.blank_batch(times, read_numbers(slots) if slots else np.full(rows, np.nan))
    unread = {name for name in schema.plain_places if name not in named or not _fill(schema, batch, name, named[name])}
    if unread or len(schema.plain_places) < len(schema.columns):
        keys = {schema.own_name(table.key) for table in schema.tables}
        rest = (name for name in schema.own_fields if name in unread or name in keys or name not in schema.plain_places)
        fill_features(schema, batch, chunk_of(rest), unread)
    return batch


def _fill(schema: Schema, batch: Batch, name: str, tensor: Tensor) -> bool:
    """False unless the tensor is plainly what its column takes. Others go through Arrow, which words the errors."""
    (number, key), values, seed = schema.plain_places[name], tensor.values, schema.seeds[name]
    keys = np.empty(tensor.rows, np.uint64)
    if tensor.width != 1:
        return False
    if isinstance(values, list):
        with suppress(OverflowError, UnicodeError, RecursionError):
            return fill_plain(schema, batch, list(zip(values)), [name])
        return False
    if isinstance(values, _Texts):
        if number >= 0 or not _hash_texts(np.concatenate([values.data, _PADDING]), values.starts, seed, keys):
            return False
    elif key >= 0:
        numbers = values.astype(np.float64)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1) if values.dtype.kind == "f" else 2.0**53
        if not _hash_numbers(numbers, exact, seed, keys, np.zeros(32, np.uint8)):
            return False
    if number >= 0:
        batch.numbers[number] = np.where(np.isfinite(values), values, np.nan)
    if key >= 0:
        batch.keys[key] = keys
    return True


@kernel()
def _hash_numbers(numbers: F64, exact: float, seed: np.uint64, keys: U64, digits: U8) -> bool:
    row = 0
    while row < len(keys) and hash_number(seed, numbers[row], exact, keys, row, digits):
        row += 1
    return row == len(keys)


def describe_inputs(schema: Schema) -> list[dict[str, Any]]:
    columns = {column.name: column for column in schema.columns}

    def described(name: str) -> dict[str, Any]:
        column = columns.get(name)
        numeric = column.kind in ("number", "integer", "vector") if column else name == schema.config.position
        shape = [-1, column.length] if column and column.length else [-1]
        return {"name": name, "datatype": NUMBER if numeric else TEXT, "shape": shape}

    return list(map(described, schema.own_fields))


def write_outputs(request: Inference, about: dict[str, str], figures: dict[str, Array]) -> tuple[bytes, bytes]:
    """The reply's JSON, and the bytes that follow it."""
    outputs, binary = [], []
    for wanted in request.outputs or map(_Output, figures):
        if wanted.name not in figures:
            raise InputError(f"There is no output {shown(wanted.name)}. There are: {', '.join(figures)}.")
        values, stated = figures[wanted.name], wanted.parameters.binary_data
        output: dict[str, Any] = {"name": wanted.name, "datatype": NUMBER, "shape": [len(values)]}
        if request.parameters.binary_data_output if stated is None else stated:
            output["parameters"] = {"binary_data_size": values.nbytes}
            binary.append(values.astype("<f8").tobytes())
        else:
            output["data"] = values.tolist()
        outputs.append(output)
    return msgspec.json.encode(about | ({"id": request.id} if request.id else {}) | {"outputs": outputs}), b"".join(
        binary
    )


def warm_up() -> None:
    """So that no request waits for a kernel."""
    text, starts, keys = np.zeros(12, np.uint8), np.zeros(2, np.int64), np.empty(1, np.uint64)
    _find_texts(text[:4], starts)
    _hash_texts(text, starts, np.uint64(0), keys)
    _hash_numbers(np.zeros(1), 1.0, np.uint64(0), keys, np.zeros(32, np.uint8))

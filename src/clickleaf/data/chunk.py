"""What a reader yields: a bounded run of rows as Arrow columns, which knows where each row came from."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from clickleaf.arrays import U8, Array, Spans, unsigned
from clickleaf.data.batch import Bags, offsets_of
from clickleaf.errors import InputError, shown, suggest
from clickleaf.jit import kernel


@dataclass(frozen=True)
class Cells:
    """One column of a chunk."""

    name: str
    array: pa.Array
    locate: Callable[[int], str]
    decimal: str | None = None

    def __len__(self) -> int:
        return len(self.array)

    def fault(self, row: int, problem: str) -> InputError:
        array = self.array.view(pa.binary()) if self.array.type == pa.string() else self.array
        value = array[int(row)].as_py()
        what = "an empty value" if value in (None, b"") else shown(value)
        return InputError(f"{self.locate(int(row))}, column {self.name!r}: {what} {problem}")

    def require(self, valid: Array, problem: str) -> None:
        if not valid.all():
            raise self.fault(int(valid.argmin()), problem)


@dataclass
class Chunk:
    source: str
    rows: int
    columns: Mapping[str, pa.Array]
    locate: Callable[[int], str]
    """Names the file and line of a row, for messages. It may be slow."""
    decimal: str | None = None
    """The decimal mark of the file's numbers, where it has shown one."""
    sparse: Bags | None = None
    """Sparse text's features; `Bags.columns` counts into `namespaces`."""
    namespaces: list[str] = field(default_factory=list)
    may_lack_columns: bool = False
    """An absent column is missing values, as in JSON Lines or Parquet files from before it was added."""
    skipped_empty_rows: bool = False

    def __len__(self) -> int:
        return self.rows

    def __post_init__(self) -> None:
        self._by_folded_name: dict[str, str] = {}
        for name in list(self.columns):
            first = self._by_folded_name.setdefault(fold(name), name)
            if first != name and (merged := _merged(self.columns[first], self.columns[name])) is not None:
                self.columns = {other: array for other, array in self.columns.items() if other != name} | {
                    first: merged
                }

    def name_among(self, spellings: Iterable[str]) -> str | None:
        for spelling in spellings:
            name = spelling if spelling in self.columns else self._by_folded_name.get(fold(spelling))
            if name is not None:
                return name
        return None

    def find(self, spellings: Iterable[str]) -> Cells | None:
        name = self.name_among(spellings)
        return None if name is None else Cells(name, self.columns[name], self.locate, self.decimal)


LIST_MARKS, LIST_SEPARATORS = r"""[\[\]"']""", "[|,;]"  # as text holds a list: a|b, a,b or ["a", "b"]

# Readers yield these, so that threads can do the parsing.
PendingChunk = Callable[[], Chunk]


def _merged(one: pa.Array, other: pa.Array) -> pa.Array | None:
    """One column, if its rows spell its name in two ways and no row has both."""
    import pyarrow.compute as pc

    if not (nulls(one) | nulls(other)).all():
        return None
    if one.type != other.type and pa.null() not in (one.type, other.type):
        one, other = (as_text(array).cast(pa.large_string()) for array in (one, other))
    return pc.coalesce(one, other)


def fold(name: str) -> str:
    """Column names match whatever their letter case and surrounding space."""
    return name.strip().casefold()


def no_column(where: str, name: str, present: Iterable[str]) -> InputError:
    return InputError(f"{where} has no column {name!r}. {suggest(name, present)}")


def require_columns(where: str, wanted: Iterable[Sequence[str]], present: Collection[str]) -> None:
    """Each wanted column is given as its spellings."""
    folded = set(map(fold, present))
    for spellings in wanted:
        if folded.isdisjoint(map(fold, spellings)):
            raise no_column(where, spellings[0], present)


def plain_columns(columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> dict[str, pa.Array]:
    """Contiguous arrays, with each field of a struct as a column `struct.field`."""
    plain: dict[str, pa.Array] = {}
    for name, column in columns.items():
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_struct(column.type):
            children = zip(column.type, column.flatten(), strict=True)
            plain |= plain_columns({f"{name}.{child.name}": values for child, values in children})
        else:
            plain[name.strip()] = column
    return plain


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
    offsets = offsets_of(texts[1] - texts[0])
    gathered = np.empty(offsets[-1], np.uint8)
    _gather(texts, gathered)
    return pa.Array.from_buffers(
        pa.string(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets.astype(np.int32), gathered))]
    )


@kernel()
def _gather(texts: Spans, out: U8) -> None:
    (starts, stops, data), to = texts, unsigned(0)
    for row in range(len(starts)):
        for at in range(unsigned(starts[row]), unsigned(stops[row])):
            out[to] = data[at]
            to += unsigned(1)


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


def rows_per_chunk(columns: int) -> int:
    return min(65_536, max(256, 600_000 // max(columns, 1)))

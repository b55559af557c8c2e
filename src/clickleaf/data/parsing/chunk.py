"""What a reader yields: a bounded run of rows as Arrow columns, which knows where each row came from."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
lazy import pyarrow.compute as pc

from clickleaf.data.batch import Bags
from clickleaf.data.parsing.arrow import as_spelled, as_text, nulls
from clickleaf.runtime.arrays import Array
from clickleaf.runtime.errors import InputError, shown, suggest


@dataclass(frozen=True)
class Cells:
    """One column of a chunk."""

    name: str
    array: pa.Array
    locate: Callable[[int], str]
    decimal: str | None = None
    of_numbers: bool = False
    """They were stored as decimals or floats."""

    def __len__(self) -> int:
        return len(self.array)

    def error(self, row: int, problem: str) -> InputError:
        array = self.array.view(pa.binary()) if self.array.type == pa.string() else self.array
        value = array[int(row)].as_py()
        what = "an empty value" if value in (None, b"") else shown(value)
        return InputError(f"{self.locate(int(row))}, column {self.name!r}: {what} {problem}")

    def require(self, valid: Array, problem: str) -> None:
        if not valid.all():
            raise self.error(int(valid.argmin()), problem)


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
    base: Array | None = None
    """A logit that sparse text gives its rows to start from."""
    capped: int = 0
    """The rows whose clicks were found to exceed their impressions."""
    may_lack_columns: bool = False
    """An absent column is missing values, as in JSON Lines or Parquet files from before it was added."""
    skipped_empty_rows: bool = False
    table_rows: dict[object, Array] = field(default_factory=dict)
    """For each side table that has been asked, where these rows' keys are in it."""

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

    def find(self, spellings: Iterable[str], as_stored: bool = False) -> Cells | None:
        if (name := self.name_among(spellings)) is None:
            return None
        array = self.columns[name]
        of_numbers = pa.types.is_decimal(array.type) or pa.types.is_floating(array.type)
        return Cells(name, array if as_stored else as_spelled(array), self.locate, self.decimal, of_numbers)


FEW_COLUMNS = 3  # with more, a real row is never wholly empty, nor the same as the header
LIST_MARKS, LIST_SEPARATORS = r"""[\[\]"']""", "[|,;]"  # as text holds a list: a|b, a,b or ["a", "b"]

# Readers yield these, so that threads can do the parsing.
PendingChunk = Callable[[], Chunk]


def _merged(one: pa.Array, other: pa.Array) -> pa.Array | None:
    """One column, if its rows spell its name in two ways and no row has both."""
    if not (nulls(one) | nulls(other)).all():
        return None
    if one.type != other.type and pa.null() not in (one.type, other.type):
        one, other = (as_text(array).cast(pa.large_string()) for array in (one, other))
    return pc.coalesce(one, other)


def fold(name: str) -> str:
    """Column names match whatever their letter case, surrounding space and way of writing accents."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def no_column(where: str, name: str, present: Iterable[str]) -> InputError:
    return InputError(f"{where} has no column {name!r}. {suggest(name, present)}")


def require_columns(where: str, wanted: Iterable[Sequence[str]], present: Collection[str]) -> None:
    """Each wanted column is given as its spellings."""
    folded = set(map(fold, present))
    for spellings in wanted:
        if folded.isdisjoint(map(fold, spellings)):
            raise no_column(where, spellings[0], present)


def rows_per_chunk(columns: int) -> int:
    return min(65_536, max(256, 2_400_000 // max(columns, 1)))

"""The rows that every stage takes: NumPy arrays, one contiguous run per column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, Protocol, Self

import numpy as np

from clickleaf.data.hashing import absorb
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, F64, I64, U16, U64, Array

Selection = slice | Array

PIECE_ROWS, PARTITION_ROWS = 2048, 250_000
_WHERE_ABSENT = {"coverages": 1.0, "delays": np.nan, "values": np.nan}


def as_places(rows: Selection) -> Selection:
    return np.flatnonzero(rows) if isinstance(rows, np.ndarray) and rows.dtype == bool else rows


def take_rows(array: Array, places: Selection) -> Array:
    """Along the last axis, and contiguous."""
    return np.ascontiguousarray(array[..., places]) if isinstance(places, slice) else array.take(places, -1)


def take_ragged(offsets: I64, rows: Selection) -> tuple[I64, Selection]:
    """The offsets of some rows of a ragged array, and the positions of their entries."""
    if isinstance(rows, slice):
        start, stop, _ = rows.indices(len(offsets) - 1)
        return offsets[start : stop + 1] - offsets[start], slice(offsets[start], offsets[stop])
    starts = offsets[:-1][rows]
    lengths = offsets[1:][rows] - starts
    taken = offsets_of(lengths)
    return taken, np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])


def offsets_of(lengths: Array) -> I64:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Bags(NamedTuple):
    """Sets, words and sparse features. Row i owns entries `offsets[i]` to `offsets[i + 1]`."""

    offsets: I64
    columns: U16
    keys: U64
    values: F32

    @classmethod
    def empty(cls, rows: int) -> Bags:
        nothing = np.empty(0, np.uint16), np.empty(0, np.uint64), np.empty(0, np.float32)
        return cls(np.zeros(rows + 1, np.int64), *nothing)

    def owners(self) -> I64:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def for_rows(self, rows: int) -> Bags:
        """A single row stands for all."""
        return self if len(self.offsets) == rows + 1 else self.take(np.zeros(rows, np.intp))

    def only(self, kept: Array) -> Bags:
        """The same rows with some of their entries."""
        return Bags(offsets_of(kept)[self.offsets], self.columns[kept], self.keys[kept], self.values[kept])

    def take(self, rows: Selection) -> Bags:
        offsets, entries = take_ragged(self.offsets, rows)
        return Bags(offsets, self.columns[entries], self.keys[entries], self.values[entries])

    @classmethod
    def concatenate(cls, parts: Sequence[Bags]) -> Bags:
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        return cls(offsets, *(np.concatenate(arrays) for arrays in list(zip(*parts, strict=True))[1:]))

    @classmethod
    def side_by_side(cls, parts: Sequence[Bags]) -> Bags:
        """Several columns' bags of the same rows, as one."""
        if len(parts) == 1:
            return parts[0]
        joined = cls.concatenate(parts)
        order = np.argsort(np.concatenate([part.owners() for part in parts]), kind="stable")
        offsets = np.sum([part.offsets for part in parts], axis=0)
        return cls(offsets, joined.columns[order], joined.keys[order], joined.values[order])


@dataclass(slots=True)
class Batch:
    """Matrices have shape (columns, rows). NaN is a missing number or time."""

    numbers: F64
    keys: U64
    bags: Bags
    time: F64
    """Seconds since 1970, in UTC."""
    clicks: F64
    """Weighted clicks; for a label with many classes, the class's number."""
    trials: F64
    serial: I64
    """The row's place in its log, which decides its fold and whether a sample keeps it."""
    slot: F64
    offset: F64
    """A known term of each row's logit, such as its slot's. It is 0 until the model has read the batch."""
    history: F32
    """Counter readings as of the row's time. It has no columns until the model has read the batch."""
    passthrough: dict[str, Array] = field(default_factory=dict)
    """Columns of the log that travel with the rows and are no features, such as a baseline's predictions."""
    kept_negatives: float = 1.0
    coverages: F64 | None = None
    """For each row, the chance that its click, if it has one, is among `clicks`. None if all are."""
    delays: F64 | None = None
    """Seconds until the click, where outcomes are followed after their window."""
    values: F64 | None = None
    """What each click was worth."""
    sequences: Bags | None = None
    """The lists of the schema's matches, in order. Rows that have them can get their derived columns anew."""

    def __len__(self) -> int:
        return len(self.time)

    @property
    def coverage(self) -> F64 | float:
        return 1.0 if self.coverages is None else self.coverages

    @property
    def nbytes(self) -> int:
        arrays = *self._columns().values(), *self.bags, *(self.sequences or ()), *self.passthrough.values()
        return sum(array.nbytes for array in arrays)

    def _columns(self) -> dict[str, Array]:
        names = ("numbers", "keys", "time", "clicks", "trials", "serial", "slot", "offset", "history")
        return {name: array for name in (*names, *_WHERE_ABSENT) if (array := getattr(self, name)) is not None}

    def digests(self, but_last: int = 0) -> U64:
        """Equal for rows with the same features, apart from the last few numbers and keys."""
        digests = np.diff(np.append(np.uint64(0), self.bags.keys.cumsum())[self.bags.offsets])
        numbers = np.nan_to_num(self.numbers[: len(self.numbers) - but_last], nan=np.inf).view(np.uint64)
        for columns in (self.keys[: len(self.keys) - but_last], numbers):
            absorb(np.ascontiguousarray(columns), digests)
        return digests

    def rarer_outcomes(self) -> int:
        """The number of rows with a click or of rows with a non-click, whichever is less."""
        return min(int(np.count_nonzero(self.clicks)), int(np.count_nonzero(self.clicks < self.trials)))

    def true_counts(self) -> tuple[F64, F64]:
        """Clicks and trials as they were before any sampling. A trial counts as far as its click would have come."""
        if self.kept_negatives == 1 and self.coverages is None:
            return self.clicks, self.trials
        return self.clicks, (self.clicks + (self.trials - self.clicks) / self.kept_negatives) * self.coverage

    def level_counts(self) -> tuple[F64, F64]:
        """True counts, as they would have been with no offset: what click-rate tables count."""
        clicks, trials = self.true_counts()
        return clicks, trials + (trials - clicks) * np.expm1(self.offset) if self.offset.any() else trials

    def take(self, rows: Selection) -> Batch:
        return self._cut(as_places(rows), take_rows)

    def view(self, start: int, stop: int) -> Batch:
        """Some rows without a copy. `take` or `concatenate` them before a kernel sees them."""
        return self._cut(slice(start, stop), lambda array, rows: array[..., rows])

    def _cut(self, rows: Selection, cut: Callable[[Array, Selection], Array]) -> Batch:
        columns = {name: cut(array, rows) for name, array in self._columns().items()}
        passthrough = {name: array[rows] for name, array in self.passthrough.items()}
        lists = {"bags": self.bags.take(rows), "sequences": self.sequences and self.sequences.take(rows)}
        return replace(self, passthrough=passthrough, **lists, **columns)  # type: ignore[arg-type]

    @classmethod
    def concatenate(cls, parts: Sequence[Batch]) -> Batch:
        first = parts[0]
        if len(parts) == 1:
            return first
        own = [part._columns() for part in parts]
        columns = {
            name: np.concatenate(
                [c[name] if name in c else np.full(len(c["time"]), _WHERE_ABSENT[name]) for c in own], -1
            )
            for name in dict.fromkeys(chain(*own))
        }
        passthrough = {name: np.concatenate([part.passthrough[name] for part in parts]) for name in first.passthrough}
        sequences = [part.sequences for part in parts if part.sequences]
        lists = {
            "bags": Bags.concatenate([part.bags for part in parts]),
            "sequences": Bags.concatenate(sequences) if len(sequences) == len(parts) else None,
        }
        return replace(first, passthrough=passthrough, **lists, **columns)  # type: ignore[arg-type]


class Sliceable(Protocol):
    def __len__(self) -> int: ...

    def take(self, rows: Selection) -> Self: ...

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self: ...


def at_least[Whole: Sliceable](rows: int, batches: Iterable[Whole]) -> Iterator[Whole]:
    """Join small batches, such as those of many small files."""
    waiting: list[Whole] = []
    held = 0
    for batch in batches:
        waiting.append(batch)
        held += len(batch)
        if held >= rows:
            yield waiting[0].concatenate(waiting)
            waiting, held = [], 0
    if held:
        yield waiting[0].concatenate(waiting)


def in_pieces[Result, Whole: Sliceable](
    function: Callable[[Whole], Result], batch: Whole, threads: int | None
) -> Iterator[Result]:
    """A few rows at a time, so that what is made of them stays in cache from stage to stage."""
    if len(batch) <= PIECE_ROWS:
        return iter([function(batch)])
    return parallel.in_order(lambda span: function(batch.take(span)), parallel.spans(len(batch), PIECE_ROWS), threads)

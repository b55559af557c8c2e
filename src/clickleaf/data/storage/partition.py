"""A run of parsed rows, kept for many passes: in memory up to a budget, and on disk past it."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from typing import IO, Any

import numpy as np

from clickleaf.data.batch import PARTITION_ROWS, Batch


class SpillStore:
    """What several partitions share. Its file has no name, so the system removes it however the process ends."""

    def __init__(self, budget: float) -> None:
        self.budget, self._used = budget, 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        assert self._file is None
        return SpillStore, (self.budget,)

    def put(self, batch: Batch) -> Batch | int:
        with self._lock:
            self._used += batch.nbytes
            if self._used <= self.budget:
                return batch
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            place = self._file.seek(0, 2)
            pickle.dump(batch, self._file, protocol=5)
            return place

    def get(self, place: Batch | int) -> Batch:
        if isinstance(place, Batch):
            return place
        assert self._file
        with self._lock:
            self._file.seek(place)
            batch: Batch = pickle.load(self._file)
        return batch


@dataclass(frozen=True)
class Totals:
    rows: int = 0
    clicked_rows: int = 0
    nbytes: int = 0
    clicks: float = 0.0
    trials: float = 0.0

    @classmethod
    def of(cls, batch: Batch) -> Totals:
        clicks, trials = batch.true_counts()
        return cls(len(batch), int(np.count_nonzero(clicks)), batch.nbytes, float(clicks.sum()), float(trials.sum()))

    def __add__(self, other: Totals) -> Totals:
        return Totals(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


@dataclass
class Partition:
    store: SpillStore
    places: list[Batch | int] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    first_serial: int | None = None
    """Where its rows are numbered from. Without it they keep the numbers that they came with."""

    def append(self, batch: Batch) -> None:
        self.places.append(self.store.put(batch))
        self.totals += Totals.of(batch)

    def __iter__(self) -> Iterator[Batch]:
        serial = self.first_serial
        for batch in map(self.store.get, self.places):
            if serial is not None:
                batch, serial = replace(batch, serial=np.arange(serial, serial + len(batch))), serial + len(batch)
            yield batch

    def __sizeof__(self) -> int:
        """Dask goes by this when it decides what to move, and what to spill."""
        return self.totals.nbytes


def partitioned(batches: Iterable[Batch], store: SpillStore) -> list[Partition]:
    partitions: list[Partition] = []
    for batch in filter(len, batches):
        if not partitions or partitions[-1].totals.rows >= PARTITION_ROWS:
            partitions.append(Partition(store))
        partitions[-1].append(batch)
    if len(partitions) > 1 and partitions[-1].totals.rows < PARTITION_ROWS / 2:
        rest = partitions.pop()
        partitions[-1].places += rest.places
        partitions[-1].totals += rest.totals
    return partitions

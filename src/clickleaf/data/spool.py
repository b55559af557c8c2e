"""A log parsed once and kept for many passes: in memory up to a budget, and on disk past it."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO, Self

import numpy as np

from clickleaf.arrays import F64
from clickleaf.data.batch import Batch, at_least
from clickleaf.data.hashing import uniform
from clickleaf.parallel import spans

BATCH_ROWS = 16_384


class Spool:
    """Its file has no name, so the system removes it however the process ends, and nobody else can write it."""

    def __init__(self, budget: int, batches: Iterable[Batch] = ()) -> None:
        self.budget = budget
        self.rows = self.clicked_rows = self.nbytes = 0
        self.clicks = self.trials = 0.0
        self._parts: list[Batch | int] = []
        self._file: IO[bytes] | None = None
        for batch in at_least(BATCH_ROWS // 4, batches):
            self.append(batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._parts.clear()
        if self._file:
            self._file.close()

    def append(self, batch: Batch) -> int:
        """Returns the batch's index."""
        clicks, trials = batch.true_counts()
        self.rows, self.nbytes = self.rows + len(batch), self.nbytes + batch.nbytes
        self.clicks, self.trials = self.clicks + float(clicks.sum()), self.trials + float(trials.sum())
        self.clicked_rows += int(np.count_nonzero(clicks))
        if self.nbytes <= self.budget:
            self._parts.append(batch)
        else:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._parts.append(self._file.seek(0, 2))
            pickle.dump(batch, self._file, protocol=5)
        return len(self._parts) - 1

    def __getitem__(self, index: int) -> Batch:
        part = self._parts[index]
        if isinstance(part, Batch):
            return part
        assert self._file
        self._file.seek(part)
        batch: Batch = pickle.load(self._file)
        return batch

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self._parts)))


def in_learning_order(batches: Iterable[Batch], budget: int, timed: bool, seed: int) -> Spool:
    """By time if there is one. Otherwise as they came, unless they are grouped by label: then shuffled.

    Rows are renumbered in the new order.
    """
    watch = _OrderWatch()
    spool = Spool(budget, map(watch.see, batches))
    if timed and not watch.ascending:
        return _sorted(spool, lambda batch: batch.time)
    if not timed and watch.grouped_by_label():
        return _sorted(spool, lambda batch: uniform(batch.serial, "shuffle", seed))
    return spool


class _OrderWatch:
    """Compares how often the label changes from row to row with how often it would in a shuffled log."""

    def __init__(self) -> None:
        self.ascending, self.latest = True, -np.inf
        self.changes = 0
        self.label_counts: Counter[float] = Counter()

    def see(self, batch: Batch) -> Batch:
        if len(batch):
            self.ascending &= bool((np.diff(batch.time, prepend=self.latest) >= 0).all())
            self.latest = batch.time[-1]
            labels = batch.clicks if (batch.trials == 1).all() else np.sign(batch.clicks)
            self.changes += int(np.count_nonzero(np.diff(labels)))
            self.label_counts.update(dict(zip(*np.unique(labels, return_counts=True), strict=True)))
        return batch

    def grouped_by_label(self) -> bool:
        rows = self.label_counts.total()
        if_shuffled = rows + 1e-6 - sum(float(count) ** 2 for count in self.label_counts.values()) / max(rows, 1)
        return bool(self.changes < if_shuffled / 2 - 2 * if_shuffled**0.5)


def is_mixed(batches: Iterable[Batch]) -> bool:
    """Whether the labels vary, and in no marked order."""
    watch = _OrderWatch()
    for batch in batches:
        watch.see(batch)
    return watch.changes > 0 and not watch.grouped_by_label()


def _sorted(spool: Spool, key: Callable[[Batch], F64]) -> Spool:
    """A stable sort by buckets, each of which fits in the budget."""
    with spool, Spool(0 if spool.nbytes > spool.budget else 2 * spool.budget + (1 << 20)) as pieces:
        count = 1 + 3 * spool.nbytes // spool.budget
        buckets: list[list[int]] = [[] for _ in range(count)]
        sample = np.concatenate([key(batch)[::61] for batch in spool]) if count > 1 else np.zeros(1)
        edges = np.quantile(sample, np.arange(1, count) / count)
        first_serial = int(spool[0].serial[0])
        for batch in at_least(4 * BATCH_ROWS, spool):
            places = np.searchsorted(edges, key(batch))
            for place in np.unique(places):
                buckets[place].append(pieces.append(batch.take(places == place)))
        spool.close()
        ordered = Spool(spool.budget)
        for bucket in filter(None, buckets):
            rows = Batch.concatenate([pieces[index] for index in bucket])
            order = np.argsort(key(rows), kind="stable")
            for span in spans(len(rows), BATCH_ROWS):
                serial = first_serial + ordered.rows + np.arange(span.stop - span.start)
                ordered.append(replace(rows.take(order[span]), serial=serial))
        return ordered

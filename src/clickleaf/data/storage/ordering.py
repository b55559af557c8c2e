"""Putting a log in the order in which it is learned."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import numpy as np
import pyarrow as pa

from clickleaf.data.batch import Batch, at_least
from clickleaf.data.hashing import uniform
from clickleaf.data.log import Log
from clickleaf.data.storage.partition import Partition, SpillStore, partitioned
from clickleaf.data.storage.partitioned_log import (
    BATCH_ROWS,
    Batches,
    PartitionedLog,
    TaskOutput,
    spill_store_for,
    whole,
)
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.parallel import spans

Key = Callable[[Batch], F64]


def in_learning_order(log: Log, read: Callable[[Log], Batches], budget: int, first_serial: int = 0) -> PartitionedLog:
    """By time if there is one. Otherwise as they came, unless they are grouped by label: then shuffled."""
    executor, order = log.executor, _Order()
    partitions, orders = PartitionedLog.collect(
        executor, budget, log.keep(partial(_read, read, spill_store_for(executor, budget))), first_serial
    )
    pa.default_memory_pool().release_unused()
    for later in orders:
        order.extend(later)
    if not partitions.rows:
        raise log.no_rows()
    if log.config.time and not order.ascending:
        return sorted_by(attrgetter("time"), partitions)
    if not log.config.time and order.grouped_by_label():
        return sorted_by(partial(_shuffle_key, log.config.seed), partitions)
    return partitions


def _read(read: Callable[[Log], Batches], store: SpillStore, piece: Log) -> tuple[list[Partition], _Order]:
    order = _Order()
    return partitioned(
        map(order.see, at_least(BATCH_ROWS // 4, progress.counting(read(piece), "Reading"))), store
    ), order


def _shuffle_key(seed: int, batch: Batch) -> F64:
    return uniform(batch.serial, "shuffle", seed)


class _Order:
    """Compares how often the label changes from row to row with how often it would in a shuffled log."""

    def __init__(self) -> None:
        self.ascending, self.earliest, self.latest = True, np.inf, -np.inf
        self.changes = 0
        self.label_counts: Counter[float] = Counter()

    def see(self, batch: Batch) -> Batch:
        seen, labels = _Order(), batch.clicks if (batch.trials == 1).all() else np.sign(batch.clicks)
        seen.ascending, seen.earliest, seen.latest = bool((np.diff(batch.time) >= 0).all()), *batch.time[[0, -1]]
        seen.changes = int(np.count_nonzero(np.diff(labels)))
        seen.label_counts.update(dict(zip(*np.unique(labels, return_counts=True), strict=True)))
        self.extend(seen)
        return batch

    def extend(self, later: _Order) -> None:
        self.ascending &= later.ascending and self.latest <= later.earliest
        self.earliest, self.latest = min(self.earliest, later.earliest), max(self.latest, later.latest)
        self.changes += later.changes
        self.label_counts.update(later.label_counts)

    def grouped_by_label(self) -> bool:
        rows = self.label_counts.total()
        if_shuffled = rows + 1e-6 - sum(float(count) ** 2 for count in self.label_counts.values()) / max(rows, 1)
        return bool(self.changes < if_shuffled / 2 - 2 * if_shuffled**0.5)


def is_mixed(batches: Batches) -> bool:
    """Whether the labels vary, and in no marked order."""
    order = _Order()
    for batch in batches:
        order.see(batch)
    return order.changes > 0 and not order.grouped_by_label()


def sorted_by(key: Key, partitions: PartitionedLog) -> PartitionedLog:
    """A stable sort by buckets, each of which fits in the budget. Rows are numbered in their new order."""
    executor, first_serial = partitions.executor, partitions.refs[0].first_serial
    count = partitions.bucket_count(copies=3)
    step = 1 + partitions.rows // (1000 * count)
    keys = np.sort(np.concatenate(list(partitions.each(partial(_some_keys, key, step))))) if count > 1 else np.zeros(0)
    buckets = partitions.buckets(partial(_place, key, keys[np.arange(1, count) * len(keys) // count]), count)
    store = spill_store_for(executor, partitions.budget)
    lists = [executor.submit(_sort, key, buckets.pop(0), store, affinity=affinity) for affinity in range(len(buckets))]
    return PartitionedLog.collect(executor, partitions.budget, lists, first_serial)[0]


def _distinct(key: Key, batch: Batch) -> Array:
    """Complex numbers sort by their real part first, so a million rows of one time can still be cut apart."""
    return key(batch) + 1j * batch.serial


def _some_keys(key: Key, step: int, batches: Batches) -> Array:
    return np.concatenate([_distinct(key, batch)[::step] for batch in batches])


def _place(key: Key, edges: Array, batch: Batch) -> Array:
    return np.searchsorted(edges, _distinct(key, batch))


def _sort(key: Key, bucket: list[Partition], store: SpillStore) -> TaskOutput:
    rows = whole(bucket)
    order = np.argsort(key(rows), kind="stable")
    return partitioned((rows.take(order[span]) for span in spans(len(rows), BATCH_ROWS)), store), None

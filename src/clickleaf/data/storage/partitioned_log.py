"""A log parsed once, as partitions that stay where they were read. A stage is a function of some, plus a merge."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import getitem
from typing import Any, NamedTuple, Self

import numpy as np

from clickleaf.cluster.executor import Executor, Handle
from clickleaf.data.batch import Batch, at_least
from clickleaf.data.storage.partition import Partition, SpillStore, Totals, partitioned
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import Array

BATCH_ROWS = 16_384
_PARTITIONS_A_TASK = 6  # a worker must have all of a task's inputs in memory at once

Batches = Iterable[Batch]


TaskOutput = tuple[list[Partition], Any]
"""What a task gives: partitions, and anything small that it has to say of them."""


class PartitionRef(NamedTuple):
    output: Handle
    number: int
    """Which of that task's partitions it is."""
    first_serial: int
    totals: Totals
    affinity: int

    @property
    def partition(self) -> list[Any]:
        """As a task's argument, for `_opened`."""
        return [self.output, self.number, self.first_serial]

    def submit(self, executor: Executor, function: Callable[..., Any], *arguments: Any) -> Handle:
        return executor.submit(_of_partition, function, self.partition, *arguments, affinity=self.affinity)


@dataclass
class PartitionedLog:
    executor: Executor
    budget: float
    refs: list[PartitionRef]

    def __post_init__(self) -> None:
        totals = sum((part.totals for part in self.refs), Totals())
        self.rows, self.clicked_rows, self.nbytes = totals.rows, totals.clicked_rows, totals.nbytes
        self.clicks, self.trials = totals.clicks, totals.trials

    @classmethod
    def of(cls, batches: Batches, budget: float) -> PartitionedLog:
        """In this process."""
        return cls.collect(
            Executor(), budget, [(partitioned(at_least(BATCH_ROWS // 4, batches), SpillStore(budget)), None)]
        )[0]

    @classmethod
    def collect(
        cls, executor: Executor, budget: float, tasks: list[Handle], first_serial: int = 0
    ) -> tuple[PartitionedLog, list[Any]]:
        """From tasks that each give a `TaskOutput`, with what they say. The rows are numbered in that order."""
        refs, summaries = [], executor.summaries(_summary, tasks)
        for affinity, (output, (found, _)) in enumerate(zip(tasks, summaries, strict=True)):
            for number, totals in enumerate(found):
                refs.append(PartitionRef(output, number, first_serial, totals, affinity))
                first_serial += totals.rows
        return cls(executor, budget, refs), [said for _, said in summaries]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.refs = []

    def __iter__(self) -> Iterator[Batch]:
        """Every row comes to this process, so this is for what must be done in order."""
        return chain.from_iterable(
            self.executor.fetch(self.executor.submit(_opened, part.partition)) for part in self.refs
        )

    def after(self, serial: float) -> PartitionedLog:
        """The partitions that have rows numbered from `serial` on."""
        return replace(self, refs=[part for part in self.refs if part.first_serial + part.totals.rows > serial])

    def runs(self, count: int) -> list[PartitionedLog]:
        """At least so many consecutive parts, if it has the partitions. Workers get equal work, or none."""
        size, parallelism = max(len(self.refs) // count, 1), self.executor.parallelism
        size -= size % parallelism if size > parallelism else 0
        return [replace(self, refs=self.refs[start : start + size]) for start in range(0, len(self.refs), size)]

    def each[Result](self, function: Callable[[Batches], Result], threads: int | None = 1) -> Iterator[Result]:
        """The function of each partition, in order. A cluster has its own `threads`."""
        if not self.executor.remote:
            return parallel.in_order(lambda part: _of_partition(function, part.partition), self.refs, threads)
        return self.executor.in_order(_of_partition, ((function, part.partition) for part in self.refs))

    def shares(self, workers: int) -> dict[int, list[PartitionRef]]:
        """Equal shares of the partitions, with as many as can be on the worker that read them."""
        shares: dict[int, list[PartitionRef]] = {worker: [] for worker in range(workers)}
        for part in self.refs:
            own = shares[part.affinity % workers]
            (own if len(own) < len(self.refs) / workers else min(shares.values(), key=len)).append(part)
        return {worker: share for worker, share in shares.items() if share}

    def fold[State](
        self,
        state: State,
        add: Callable[..., None],
        merge: Callable[[State, Iterator[State]], None],
        *arguments: Any,
        start: State | None = None,
    ) -> None:
        """`add(batches, state, *arguments)`, which changes the state.

        On a cluster each share is added to a copy of `start`, or of the state, and `merge` takes those in.
        """
        if not self.executor.remote:
            return add(iter(self), state, *arguments)
        executor, ends = self.executor, []
        shared = executor.share(copy.deepcopy(state) if start is None else start)
        for affinity, share in self.shares(executor.parallelism).items():
            ends.append(shared)
            for span in parallel.spans(len(share), _PARTITIONS_A_TASK):
                ends[-1] = executor.submit(
                    _added, [part.partition for part in share[span]], add, ends[-1], *arguments, affinity=affinity
                )
        return merge(state, map(executor.fetch, ends))

    def through[State](self, state: State, change: Callable[[State, Batch], Batch]) -> tuple[PartitionedLog, State]:
        """Every batch as `change` leaves it, which also changes the state. That goes from partition to partition."""
        executor, store, tasks = self.executor, spill_store_for(self.executor, self.budget), []
        carried: Handle = executor.share(state)
        for part in self.refs:
            both = part.submit(executor, _changed, carried, change, store, executor.remote)
            tasks.append(executor.submit(getitem, both, 0))
            carried = executor.submit(getitem, both, 1)
        return PartitionedLog.collect(executor, self.budget, tasks, self.refs[0].first_serial)[0], executor.fetch(
            carried
        )

    def buckets(self, place: Callable[[Batch], Array], count: int) -> list[list[Handle]]:
        """For each place from 0 to `count` that some row has, partitions with just its rows. This log is used up."""
        executor, refs = self.executor, self.refs
        store = spill_store_for(executor, self.budget, share=1 if self.nbytes <= self.budget else 0)
        self.close()
        if count == 1:
            return [[executor.submit(_opened, part.partition) for part in refs]]
        splits = [refs.pop(0).submit(executor, _split, place, store) for _ in range(len(refs))]
        buckets: defaultdict[int, list[Handle]] = defaultdict(list)
        for split, places in zip(splits, executor.summaries(list[int], splits), strict=True):
            for number in places:
                buckets[number].append(executor.submit(getitem, split, number))
        return [buckets[number] for number in sorted(buckets)]

    def bucket_count(self, copies: int) -> int:
        """Enough for so many copies of a bucket to fit in the budget, and for every thread to have one."""
        return max(1 + int(copies * self.nbytes // self.budget), self.executor.parallelism)


def spill_store_for(executor: Executor, budget: float, share: float = 1 / 8) -> SpillStore:
    """Most of the budget is kept for sorting, as the system caches the file anyway. Dask does its own spilling."""
    return SpillStore(np.inf if executor.remote else budget * share)


def whole(partitions: list[Partition]) -> Batch:
    return Batch.concatenate(list(chain.from_iterable(partitions)))


def _summary(output: TaskOutput) -> tuple[list[Totals], Any]:
    return [partition.totals for partition in output[0]], output[1]


def _opened(reference: list[Any]) -> Partition:
    """A task of its own for this would have Dask hold, and spill, every partition twice."""
    output, number, first_serial = reference
    partition: Partition = output[0][number]
    return replace(partition, first_serial=first_serial)


def _of_partition[Result](function: Callable[..., Result], reference: list[Any], *arguments: Any) -> Result:
    return function(_opened(reference), *arguments)


def _added[State](references: list[list[Any]], add: Callable[..., None], start: State, *arguments: Any) -> State:
    state = copy.deepcopy(start)
    add(chain.from_iterable(map(_opened, references)), state, *arguments)
    return state


def _changed[State](
    partition: Partition, state: State, change: Callable[[State, Batch], Batch], store: SpillStore, pure: bool
) -> tuple[TaskOutput, State]:
    state = copy.deepcopy(state) if pure else state
    return (partitioned((change(state, batch) for batch in partition), store), None), state


def _split(partition: Partition, place: Callable[[Batch], Array], store: SpillStore) -> dict[int, Partition]:
    split: dict[int, Partition] = {}
    for batch in at_least(4 * BATCH_ROWS, partition):
        places = place(batch)
        order = np.argsort(places, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
            split.setdefault(int(places[rows[0]]), Partition(store)).append(batch.take(rows))
    return split

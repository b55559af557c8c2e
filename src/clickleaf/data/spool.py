"""A log parsed once, as partitions that stay where they were read. A stage is a function of some, plus a merge."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import getitem
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from clickleaf.arrays import Array
from clickleaf.cluster.site import Handle, Site
from clickleaf.data.batch import Batch, at_least
from clickleaf.data.partition import Partition, Room, Totals, partitioned
from clickleaf.parallel import Result, spans

BATCH_ROWS = 16_384
_PARTITIONS_A_TASK = 6  # a worker must have all of a task's inputs in memory at once

State = TypeVar("State")
Batches = Iterable[Batch]


Made = tuple[list[Partition], Any]
"""What a task gives: partitions, and anything small that it has to say of them."""


class Kept(NamedTuple):
    made: Handle
    number: int
    """Which of that task's partitions it is."""
    first_serial: int
    totals: Totals
    lane: int

    @property
    def partition(self) -> list[Any]:
        """As a task's argument, for `_opened`."""
        return [self.made, self.number, self.first_serial]

    def submit(self, site: Site, function: Callable[..., Any], *arguments: Any) -> Handle:
        return site.submit(_of_partition, function, self.partition, *arguments, lane=self.lane)


@dataclass
class Spool:
    site: Site
    budget: float
    kept: list[Kept]

    def __post_init__(self) -> None:
        totals = sum((part.totals for part in self.kept), Totals())
        self.rows, self.clicked_rows, self.nbytes = totals.rows, totals.clicked_rows, totals.nbytes
        self.clicks, self.trials = totals.clicks, totals.trials

    @classmethod
    def of(cls, batches: Batches, budget: float) -> "Spool":
        """In this process."""
        return cls.collect(Site(), budget, [(partitioned(at_least(BATCH_ROWS // 4, batches), Room(budget)), None)])[0]

    @classmethod
    def collect(
        cls, site: Site, budget: float, tasks: list[Handle], first_serial: int = 0
    ) -> tuple["Spool", list[Any]]:
        """From tasks that each give a `Made`, with what they say. The rows are numbered in that order."""
        kept, summaries = [], site.summaries(_summary, tasks)
        for lane, (made, (found, _)) in enumerate(zip(tasks, summaries, strict=True)):
            for number, totals in enumerate(found):
                kept.append(Kept(made, number, first_serial, totals, lane))
                first_serial += totals.rows
        return cls(site, budget, kept), [said for _, said in summaries]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.kept = []

    def __iter__(self) -> Iterator[Batch]:
        """Every row comes to this process, so this is for what must be done in order."""
        return chain.from_iterable(self.site.fetch(self.site.submit(_opened, part.partition)) for part in self.kept)

    def after(self, serial: float) -> "Spool":
        """The partitions that have rows numbered from `serial` on."""
        return replace(self, kept=[part for part in self.kept if part.first_serial + part.totals.rows > serial])

    def runs(self, count: int) -> list["Spool"]:
        """At least so many consecutive parts, if it has the partitions. Lanes get equal work, or none."""
        size, lanes = max(len(self.kept) // count, 1), self.site.lanes
        size -= size % lanes if size > lanes else 0
        return [replace(self, kept=self.kept[start : start + size]) for start in range(0, len(self.kept), size)]

    def each(self, function: Callable[[Batches], Result]) -> Iterator[Result]:
        """The function of each partition, in order."""
        return self.site.in_order(_of_partition, ((function, part.partition) for part in self.kept))

    def dealt(self, hands: int) -> dict[int, list[Kept]]:
        """Equal shares of the partitions, with as many as can be in the lane that read them."""
        shares: dict[int, list[Kept]] = {hand: [] for hand in range(hands)}
        for part in self.kept:
            own = shares[part.lane % hands]
            (own if len(own) < len(self.kept) / hands else min(shares.values(), key=len)).append(part)
        return {hand: share for hand, share in shares.items() if share}

    def fold(
        self,
        state: State,
        add: Callable[..., None],
        merge: Callable[[State, Iterator[State]], None],
        *arguments: Any,
        start: State | None = None,
    ) -> None:
        """`add(batches, state, *arguments)`, which changes the state.

        On a cluster each lane adds its share to a copy of `start`, or of the state, and `merge` takes those in.
        """
        if not self.site.remote:
            return add(iter(self), state, *arguments)
        site, ends = self.site, []
        shared = site.share(copy.deepcopy(state) if start is None else start)
        for lane, share in self.dealt(site.lanes).items():
            ends.append(shared)
            for span in spans(len(share), _PARTITIONS_A_TASK):
                ends[-1] = site.submit(
                    _added, [part.partition for part in share[span]], add, ends[-1], *arguments, lane=lane
                )
        return merge(state, map(site.fetch, ends))

    def through(self, state: State, change: Callable[[State, Batch], Batch]) -> tuple["Spool", State]:
        """Every batch as `change` leaves it, which also changes the state. That goes from partition to partition."""
        site, room, tasks = self.site, room_for(self.site, self.budget), []
        carried: Handle = site.share(state)
        for part in self.kept:
            both = part.submit(site, _changed, carried, change, room, site.remote)
            tasks.append(site.submit(getitem, both, 0))
            carried = site.submit(getitem, both, 1)
        return Spool.collect(site, self.budget, tasks, self.kept[0].first_serial)[0], site.fetch(carried)

    def buckets(self, place: Callable[[Batch], Array], count: int) -> list[list[Handle]]:
        """For each place from 0 to `count` that some row has, partitions with just its rows. The spool is used up."""
        site, kept = self.site, self.kept
        room = room_for(site, self.budget, share=1 if self.nbytes <= self.budget else 0)
        self.close()
        if count == 1:
            return [[site.submit(_opened, part.partition) for part in kept]]
        splits = [kept.pop(0).submit(site, _split, place, room) for _ in range(len(kept))]
        buckets: defaultdict[int, list[Handle]] = defaultdict(list)
        for split, places in zip(splits, site.summaries(list[int], splits), strict=True):
            for number in places:
                buckets[number].append(site.submit(getitem, split, number))
        return [buckets[number] for number in sorted(buckets)]

    def bucket_count(self, copies: int) -> int:
        """Enough for so many copies of a bucket to fit in the budget, and for every lane to have one."""
        return max(1 + int(copies * self.nbytes // self.budget), self.site.lanes)


def room_for(site: Site, budget: float, share: float = 1 / 8) -> Room:
    """Most of the budget is kept for sorting, as the system caches the file anyway. Dask does its own spilling."""
    return Room(np.inf if site.remote else budget * share)


def whole(partitions: list[Partition]) -> Batch:
    return Batch.concatenate(list(chain.from_iterable(partitions)))


def _summary(made: Made) -> tuple[list[Totals], Any]:
    return [partition.totals for partition in made[0]], made[1]


def _opened(reference: list[Any]) -> Partition:
    """A task of its own for this would have Dask hold, and spill, every partition twice."""
    made, number, first_serial = reference
    partition: Partition = made[0][number]
    return replace(partition, first_serial=first_serial)


def _of_partition(function: Callable[..., Result], reference: list[Any], *arguments: Any) -> Result:
    return function(_opened(reference), *arguments)


def _added(references: list[list[Any]], add: Callable[..., None], start: State, *arguments: Any) -> State:
    state = copy.deepcopy(start)
    add(chain.from_iterable(map(_opened, references)), state, *arguments)
    return state


def _changed(
    partition: Partition, state: State, change: Callable[[State, Batch], Batch], room: Room, pure: bool
) -> tuple[Made, State]:
    state = copy.deepcopy(state) if pure else state
    return (partitioned((change(state, batch) for batch in partition), room), None), state


def _split(partition: Partition, place: Callable[[Batch], Array], room: Room) -> dict[int, Partition]:
    split: dict[int, Partition] = {}
    for batch in at_least(4 * BATCH_ROWS, partition):
        places = place(batch)
        order = np.argsort(places, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
            split.setdefault(int(places[rows[0]]), Partition(room)).append(batch.take(rows))
    return split

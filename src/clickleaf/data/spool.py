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
from clickleaf.cluster.site import Handle, Result, Site
from clickleaf.data.batch import Batch, at_least
from clickleaf.data.partition import Partition, Room, Totals, partitioned

BATCH_ROWS = 16_384

State = TypeVar("State")
Batches = Iterable[Batch]


class Kept(NamedTuple):
    partition: Handle
    first_serial: int
    totals: Totals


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
        return cls.collect(Site(), budget, [partitioned(at_least(BATCH_ROWS // 4, batches), Room(budget))])

    @classmethod
    def collect(cls, site: Site, budget: float, lists: list[Handle], first_serial: int = 0) -> "Spool":
        """From tasks that each give a list of partitions. The rows are numbered in that order."""
        kept = []
        for handle, found in zip(lists, site.in_order(_totals, zip(lists)), strict=True):
            for index, totals in enumerate(found):
                kept.append(Kept(site.submit(_numbered, handle, index, first_serial), first_serial, totals))
                first_serial += totals.rows
        return cls(site, budget, kept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.kept = []

    def __iter__(self) -> Iterator[Batch]:
        """Every row comes to this process, so this is for what must be done in order."""
        return chain.from_iterable(self.site.fetch(part.partition) for part in self.kept)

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
        return self.site.in_order(function, ((part.partition,) for part in self.kept))

    def dealt(self, hands: int, function: Callable[..., Any], *arguments: Any) -> list[Handle]:
        """`function(batches, *arguments)` for each of so many shares of the partitions."""
        shares = ([part.partition for part in self.kept[hand::hands]] for hand in range(hands))
        return [self.site.submit(_chained, function, share, *arguments) for share in shares if share]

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
        shared = self.site.share(copy.deepcopy(state) if start is None else start)
        return merge(state, map(self.site.fetch, self.dealt(self.site.lanes, _added, add, shared, *arguments)))

    def through(self, state: State, change: Callable[[State, Batch], Batch]) -> tuple["Spool", State]:
        """Every batch as `change` leaves it, which also changes the state. That goes from partition to partition."""
        site, room, lists = self.site, room_for(self.site, self.budget), []
        carried: Handle = site.share(state)
        for part in self.kept:
            both = site.submit(_changed, part.partition, carried, change, room, site.remote)
            lists.append(site.submit(getitem, both, 0))
            carried = site.submit(getitem, both, 1)
        return Spool.collect(site, self.budget, lists, self.kept[0].first_serial), site.fetch(carried)

    def buckets(self, place: Callable[[Batch], Array], count: int) -> list[list[Handle]]:
        """For each place from 0 to `count` that some row has, partitions with just its rows. The spool is used up."""
        site, partitions = self.site, [part.partition for part in self.kept]
        room = room_for(site, self.budget if self.nbytes <= self.budget else 0)
        self.close()
        if count == 1:
            return [partitions]
        splits = [site.submit(_split, partitions.pop(0), place, room) for _ in range(len(partitions))]
        buckets: defaultdict[int, list[Handle]] = defaultdict(list)
        for split, places in zip(splits, site.in_order(list[int], zip(splits)), strict=True):
            for number in places:
                buckets[number].append(site.submit(getitem, split, number))
        return [buckets[number] for number in sorted(buckets)]

    def bucket_count(self, copies: int) -> int:
        """Enough for so many copies of a bucket to fit in the budget, and for every lane to have one."""
        return max(1 + int(copies * self.nbytes // self.budget), self.site.lanes)


def room_for(site: Site, budget: float) -> Room:
    """Dask does its own spilling."""
    return Room(np.inf if site.remote else budget)


def whole(partitions: list[Partition]) -> Batch:
    return Batch.concatenate(list(chain.from_iterable(partitions)))


def _totals(partitions: list[Partition]) -> list[Totals]:
    return [partition.totals for partition in partitions]


def _numbered(partitions: list[Partition], index: int, first_serial: int) -> Partition:
    return replace(partitions[index], first_serial=first_serial)


def _chained(function: Callable[..., Result], partitions: list[Partition], *arguments: Any) -> Result:
    return function(chain.from_iterable(partitions), *arguments)


def _added(batches: Batches, add: Callable[..., None], start: State, *arguments: Any) -> State:
    state = copy.deepcopy(start)
    add(batches, state, *arguments)
    return state


def _changed(
    partition: Partition, state: State, change: Callable[[State, Batch], Batch], room: Room, pure: bool
) -> tuple[list[Partition], State]:
    state = copy.deepcopy(state) if pure else state
    return partitioned((change(state, batch) for batch in partition), room), state


def _split(partition: Partition, place: Callable[[Batch], Array], room: Room) -> dict[int, Partition]:
    split: dict[int, Partition] = {}
    for batch in at_least(4 * BATCH_ROWS, partition):
        places = place(batch)
        order = np.argsort(places, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(places[order])) + 1):
            split.setdefault(int(places[rows[0]]), Partition(room)).append(batch.take(rows))
    return split

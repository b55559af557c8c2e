"""He et al.'s hash queue: impressions wait in order for their window, and a hash table finds them for clicks."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.data.batch import Selection
from clickleaf.join.event_format import UNCONFIRMED
from clickleaf.runtime.arrays import F64, I32, I64, U64, Bools, require
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel

BYTES_PER_ID = 120  # with the queue half empty, as it is after growing
_JOINED, _LATE, _DUPLICATE, _UNMATCHED, _CONFIRMED = range(5)
_CONFLICTS_TOLERATED, _CONFLICT_SHARE = 20, 0.02
_DRAWS = 1 << 20


class Counts(msgspec.Struct):
    impressions: int = 0
    """Released, each once."""
    positives: int = 0
    late_clicks: int = 0
    orphan_clicks: int = 0
    duplicate_impressions: int = 0
    duplicate_clicks: int = 0
    conflicting_impressions: int = 0
    """Duplicates whose content differed from the first's."""
    unshown: int = 0
    """Ranked, but never confirmed as shown."""
    unshown_clicks: int = 0
    early_clicks: int = 0
    expired_clicks: int = 0
    """Both among the orphans: over a window before their impression, and past the horizon after it."""
    bad_values: int = 0
    """Of first clicks, where values are learned: missing, negative or not finite."""

    @staticmethod
    def total(parts: Iterable[Counts]) -> Counts:
        return Counts(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


class Clicks(NamedTuple):
    """One with a slot is no click: it confirms that the impression was shown there."""

    keys: U64
    time: F64
    slots: F64
    values: F64

    @classmethod
    def none(cls) -> Clicks:
        return cls(np.empty(0, np.uint64), *np.empty((3, 0)))

    @property
    def real(self) -> int:
        return int(np.isnan(self.slots).sum())

    def take(self, rows: Selection) -> Clicks:
        return Clicks._make(array[rows] for array in self)

    def joined(self, later: Clicks) -> Clicks:
        return Clicks._make(map(np.concatenate, zip(self, later, strict=True)))


class Matches(NamedTuple):
    firsts: Clicks
    """Those that were their impression's first."""
    delays: F64
    orphans: Clicks
    """They have waited a window for their impression."""


def draw_of(keys: U64) -> F64:
    """From 0 to 1. An impression and its clicks are in a sample together or not at all."""
    return (keys >> np.uint64(1)) % np.uint64(_DRAWS) / _DRAWS


class Queue(NamedTuple):
    keys: U64
    contents: U64
    time: F64
    delay: F64
    """Seconds to the first click, or NaN."""
    slot: F64
    waits_from: F64
    """Its time, or its arrival if its window had closed by then."""


class _Index(NamedTuple):
    slots: I32
    """Each holds the place, plus 1, of its key's latest entry."""
    previous: I32
    """For each entry, the place of the one before it with the same key, or -1."""


class HashQueue(msgspec.Struct, dict=True):
    """A click joins the impression with its key if it is at most `window` after it, or `window` before it.

    Released impressions stay known for `horizon`, to tell late clicks from orphans and to spot duplicates.
    Past a limit, only a sample of the older ones do.
    """

    window: float
    horizon: float
    queue: Queue
    size: int
    released: int
    """The queue's entries up to here have left."""
    counts: Counts
    early: Clicks = msgspec.field(default_factory=Clicks.none)
    """Those that wait for their impression."""
    remembered_share: float = 1.0
    forgotten_until: float | None = None
    """The time of the latest impression that is no longer known."""
    recurs_after: float | None = None
    """When a key may be used again, if sooner than `horizon`."""

    def __post_init__(self) -> None:
        require(0 <= self.released <= self.size <= len(self.queue.keys), "queue")
        require(all(a.shape == (len(self.queue.keys),) for a in self.queue), "queue")
        require(all(a.shape == (len(self.early.keys),) for a in self.early), "clicks")

    @classmethod
    def empty(cls, window: float, horizon: float, capacity: int = 1024) -> HashQueue:
        return cls(window, max(horizon, window), _blank(capacity), 0, 0, Counts())

    @property
    def waiting(self) -> int:
        return self.size - self.released

    @cached_property
    def _index(self) -> _Index:
        index = _Index(np.zeros(2 * len(self.queue.keys), np.int32), np.empty(len(self.queue.keys), np.int32))
        _reindex(index, self.queue.keys, self.size)
        return index

    def add_impressions(
        self, keys: U64, contents: U64, time: F64, slots: F64, waits_from: F64, most_remembered: float = np.inf
    ) -> Bools:
        """Queue those that are no duplicates, and say which they are. They must come in time order."""
        if self.size + len(keys) > len(self.queue.keys):
            self._grow(len(keys), float(waits_from.min()), most_remembered)
        accepted = np.empty(len(keys), bool)
        recurs_after = self.recurs_after or self.horizon
        conflicts = _enqueue(self._index, self.queue, self.size, recurs_after, keys, contents, time, accepted)
        added = slice(self.size, self.size + int(np.count_nonzero(accepted)))
        self.queue.slot[added], self.queue.waits_from[added], self.size = (
            slots[accepted],
            waits_from[accepted],
            added.stop,
        )
        self.counts.duplicate_impressions += len(keys) - (added.stop - added.start)
        self.counts.conflicting_impressions += conflicts
        return accepted

    def may_repeat(self, keys: U64, time: F64) -> Bools:
        return np.isin(keys, self.queue.keys[: self.size]) | (time <= (self.forgotten_until or -np.inf))

    def require_distinct_keys(self, tolerated_share: float = _CONFLICT_SHARE) -> None:
        counts = self.counts
        if counts.conflicting_impressions > _CONFLICTS_TOLERATED + tolerated_share * (
            counts.impressions + counts.unshown + self.waiting
        ):
            raise InputError(
                f"{counts.conflicting_impressions:,} impressions share a key with an earlier one but differ from it, "
                "so the key does not tell impressions apart. Name columns that do, with --key A,B."
            )

    def _grow(self, more: int, now: float, most_remembered: float) -> None:
        old, kept = self.queue, np.ones(self.size, bool)
        kept[: self.released] = old.waits_from[: self.released] >= now - self.horizon - 2 * self.window
        older = slice(0, int(max(self.released - most_remembered / 2, 0)))
        draws = draw_of(old.keys[older])
        while np.count_nonzero(kept[older] & (draws < self.remembered_share)) > most_remembered / 2:
            self.remembered_share /= 2
        kept[older] &= draws < self.remembered_share
        if len(forgotten := old.time[: self.size][~kept]):
            self.forgotten_until = float(forgotten.max())
        self.size, self.released = self.size - len(forgotten), self.released - len(forgotten)
        self.queue = _blank(2 * (self.size + more))
        for before, after in zip(old, self.queue, strict=True):
            after[: self.size] = before[: len(kept)][kept]
        self.__dict__.pop("_index", None)

    def add_clicks(self, clicks: Clicks, now: float) -> Matches:
        clicks = self.early.joined(clicks)
        fates, delays = np.empty(len(clicks.keys), np.int64), np.empty(len(clicks.keys))
        _match(self._index, self.queue, self.released, self.window, self.horizon, clicks, fates, delays)
        unmatched, young = fates == _UNMATCHED, clicks.time + self.window >= now
        self.early, orphans = clicks.take(unmatched & young), clicks.take(unmatched & ~young)
        self.counts.late_clicks += int(np.count_nonzero(fates == _LATE))
        self.counts.duplicate_clicks += int(np.count_nonzero(fates == _DUPLICATE))
        self.counts.orphan_clicks += orphans.real
        first = fates <= _LATE
        return Matches(clicks.take(first), delays[first], orphans)

    def entries_of(self, clicks: Clicks) -> I64:
        """The place in the queue of each one's impression, however far apart they are, or -1."""
        _find_entries(self._index, self.queue, self.window, clicks, entries := np.empty(len(clicks.keys), np.int64))
        return entries

    def explain(self, orphans: Clicks, first_entry: int = 0) -> None:
        """Count those whose impression is known, but too far from them."""
        entries = self.entries_of(orphans := orphans.take(np.isnan(orphans.slots)))
        delays = (orphans.time - self.queue.time[entries])[entries >= first_entry]
        self.counts.early_clicks += int(np.count_nonzero(delays < -self.window))
        self.counts.expired_clicks += int(np.count_nonzero(delays > self.horizon))

    def closing(self, now: float) -> int:
        """How many impressions `release` would let go of."""
        return _first_open(self.queue.waits_from, self.released, self.size, now - self.window) - self.released

    def release(self, now: float) -> tuple[F64, F64]:
        """Let go of impressions whose window has closed. Returns their delays, NaN without a click, and slots."""
        first = self.released
        self.released += self.closing(now)
        delays = self.queue.delay[first : self.released]
        delays = np.where(delays <= self.window, delays, np.nan)
        slots, counts = self.queue.slot[first : self.released].copy(), self.counts
        shown, clicked = slots != UNCONFIRMED, delays == delays
        counts.impressions, counts.unshown = counts.impressions + int(shown.sum()), counts.unshown + int((~shown).sum())
        counts.positives += int((clicked & shown).sum())
        counts.unshown_clicks += int((clicked & ~shown).sum())
        return delays, slots


def _blank(capacity: int) -> Queue:
    return Queue(np.zeros(capacity, np.uint64), np.zeros(capacity, np.uint64), *np.zeros((4, capacity)))


@kernel()
def _home(index: I32, key: np.uint64) -> int:
    return int(np.int64((key >> np.uint64(32)) * np.uint64(len(index)) >> np.uint64(32)))


@kernel()
def _slot(index: I32, queued: U64, key: np.uint64) -> int:
    slot = _home(index, key)
    while index[slot] and queued[index[slot] - 1] != key:
        slot = slot + 1 if slot + 1 < len(index) else 0
    return slot


@kernel()
def _reindex(index: _Index, queued: U64, size: int) -> None:
    for entry in range(size):
        slot = _slot(index.slots, queued, queued[entry])
        index.previous[entry], index.slots[slot] = index.slots[slot] - 1, entry + 1


@kernel()
def _latest_by(index: _Index, queue: Queue, key: np.uint64, time: float) -> int:
    """The key's latest entry up to this time, else its first, or -1. It may recur before an earlier click is seen."""
    entry = index.slots[_slot(index.slots, queue.keys, key)] - 1
    while entry >= 0 and queue.time[entry] > time and index.previous[entry] >= 0:
        entry = index.previous[entry]
    return int(entry)


@kernel()
def _entry_of(index: _Index, queue: Queue, window: float, key: np.uint64, time: float) -> int:
    entry = _latest_by(index, queue, key, time)
    if entry < 0 or time - queue.time[entry] > window:  # or it came just before the key's next impression
        entry = _latest_by(index, queue, key, time + window)
    return entry


@kernel()
def _find_entries(index: _Index, queue: Queue, window: float, clicks: Clicks, entries: I64) -> None:
    for row in range(len(entries)):
        entries[row] = _entry_of(index, queue, window, clicks.keys[row], clicks.time[row])


@kernel()
def _enqueue(
    index: _Index, queue: Queue, size: int, horizon: float, keys: U64, contents: U64, time: F64, accepted: Bools
) -> int:
    conflicts = 0
    for row in range(len(keys)):
        prefetch(index.slots, _home(index.slots, keys[min(row + 16, len(keys) - 1)]))
        slot = _slot(index.slots, queue.keys, keys[row])
        earlier = index.slots[slot] - 1
        accepted[row] = earlier < 0 or time[row] - queue.time[earlier] > horizon
        if accepted[row]:
            queue.keys[size], queue.contents[size] = keys[row], contents[row]
            queue.time[size], queue.delay[size] = time[row], np.nan
            index.previous[size] = earlier
            index.slots[slot] = size = size + 1
        else:
            conflicts += queue.contents[earlier] != contents[row]
    return conflicts


@kernel()
def _match(
    index: _Index,
    queue: Queue,
    released: int,
    window: float,
    horizon: float,
    clicks: Clicks,
    fates: I64,
    delays: F64,
) -> None:
    keys, time, slots, _ = clicks
    for row in range(len(keys)):
        entry = _entry_of(index, queue, window, keys[row], time[row])
        delay = time[row] - queue.time[entry]
        if entry < 0 or not -window <= delay <= horizon:
            fates[row] = _UNMATCHED
        elif not np.isnan(slots[row]):
            fates[row], queue.slot[entry] = _CONFIRMED, slots[row]
        elif not np.isnan(queue.delay[entry]):
            fates[row] = _DUPLICATE
        else:
            # A click that was delivered after its impression had left is late, whatever time it bears.
            delay = max(delay, 0.0 if entry >= released else window * (1 + 1e-9) + 1e-9)
            fates[row], queue.delay[entry], delays[row] = _JOINED if delay <= window else _LATE, delay, delay


@kernel()
def _first_open(time: F64, first: int, size: int, closed_before: float) -> int:
    while first < size and time[first] < closed_before:
        first += 1
    return first

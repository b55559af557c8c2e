"""The click-rate table: a bounded map from key to pairs of (clicks, trials).

Folds, frozen codes, half-lives and the cross screen differ only in what their pairs mean.
"""

from collections.abc import Callable
from functools import cached_property

import msgspec
import numpy as np

from clickleaf.runtime.arrays import F32, F64, I64, U8, U64, Array, allocate, require
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel

_AHEAD = 40  # keys whose slots are fetched while an earlier one is looked up
_RUN = 8  # so many equal keys are a value that candidates share. Skipping shorter runs would mispredict branches
_ADVICE = "Lower --memory."


@kernel()
def smoothed_lift(clicks: float, trials: float, prior: float, strength: float) -> float:
    """A key's odds of a click over the prior's, shrunk toward 1.

    The prior counts as `strength / (prior (1 - prior))` trials, so `strength` is its precision on the logit scale.
    """
    return (clicks * (1 - prior) + strength) / (max(trials - clicks, 0) * prior + strength)


@kernel()
def _home(words: U64, key: np.uint64) -> np.uint64:
    return (key >> np.uint64(32)) * np.uint64(len(words)) >> np.uint64(32)


@kernel()
def find(words: U64, key: np.uint64) -> np.uint64:
    """The slot that holds `key`, or else the empty one where it belongs, whose values are all 0."""
    slot = _home(words, key)
    for _ in range(2):  # most searches end within these steps, which have no branch to mispredict
        slot = _next(words, slot, _taken_by_another(words, slot, key))
    while _taken_by_another(words, slot, key):
        slot = _next(words, slot, True)
    return slot


@kernel()
def _taken_by_another(words: U64, slot: np.uint64, key: np.uint64) -> bool:
    return bool(min(words[slot, 0], words[slot, 0] ^ key) != 0)


@kernel()
def _next(words: U64, slot: np.uint64, moves: bool) -> np.uint64:
    slot += np.uint64(moves)
    return slot * np.uint64(slot != np.uint64(len(words)))


@kernel()
def fetch(words: U64, key: np.uint64) -> None:
    prefetch(words, np.int64(_home(words, key)) * words.shape[1])


@kernel()
def claim(words: U64, key: np.uint64) -> tuple[np.uint64, bool]:
    """The key's slot, and whether it is new."""
    slot = find(words, key)
    new = words[slot, 0] == 0
    words[slot, 0] = key
    return slot, new


class RateTable(msgspec.Struct, dict=True):
    """Open addressing, with a key in the first eight bytes of its slot so that a look-up is one cache miss."""

    slots: Array
    pairs: int
    budget: int
    used: int = 0
    evicted: int = 0

    def __post_init__(self) -> None:
        require(self.slots.ndim == 2 and self.slots.dtype in (np.float32, np.float64), "table")
        require(self.pairs > 0 and self.slots.shape[1] >= self.first + 2 * self.pairs, "table")
        require(np.count_nonzero(self.words[:, 0]) == self.used < len(self.slots), "table")

    @classmethod
    def empty(cls, pairs: int, budget: int, dtype: type = np.float32, extra: int = 0, keys: int = 0) -> RateTable:
        """Each slot has `extra` values after its pairs. The table grows until it takes `budget` bytes."""
        width = 8 // np.dtype(dtype).itemsize + 2 * pairs + extra
        return cls(allocate((max(2 * keys, 64), width), dtype, "The table", _ADVICE), pairs, budget)

    @classmethod
    def of(cls, keys: U64, values: Array) -> RateTable:
        """A plain map, for `look_up`. A key's value stands where its clicks would."""
        table = cls.empty(1, 1 << 30, keys=4 * len(keys))
        table.add(keys, np.zeros(len(keys), np.uint8), values.astype(np.float64), np.ones(len(keys)))
        return table

    def look_up(self, keys: U64, rows: Array) -> F32:
        """The values of some rows of a matrix of keys, with 0 for a key that it lacks."""
        _look_up(self.words, self.slots, keys, rows, out := np.empty((len(rows), keys.shape[1]), np.float32))
        return out

    def first_pairs(self, keys: U64) -> F64:
        """Shape (2, keys), with zeros for a key that it lacks."""
        _first_pairs(self.words, self.slots, self.first, keys, out := np.empty((2, len(keys))))
        return out

    @property
    def first(self) -> int:
        """The column of `slots` where the pairs begin."""
        return 8 // self.slots.itemsize

    @cached_property
    def words(self) -> U64:
        return self.slots.view(np.uint64)

    def fill(self, rows: int, keys_per_row: int, step: Callable[[int, int], tuple[int, int]]) -> None:
        """Call `step(row, free)` until it has done all rows. It returns the next row and the keys added.

        It stops where it could add more than `free` keys, so growth does not depend on how rows are batched.
        """
        row = 0
        while row < rows:
            while (free := len(self.slots) * 5 // 8 - self.used) < keys_per_row:
                self._make_room(keys_per_row)
            row, added = step(row, free)
            self.used += added

    def _make_room(self, keys: int) -> None:
        affordable = max(self.budget // self.slots[0].nbytes, 16 * keys)
        capacity = min(affordable, len(self.slots) * (4 if self.slots.nbytes < 1 << 26 else 2))
        taken = np.flatnonzero(self.words[:, 0])
        if capacity <= len(self.slots):  # full: the rarer half gives way, whatever its labels
            trials = self.slots[:, self.first + 1 : self.first + 2 * self.pairs : 2].sum(axis=1)[taken]
            tie_break = (self.words[taken, 0] & np.uint64(0xFFFF)) / 2**17
            capacity, taken = (
                len(self.slots),
                taken[np.argpartition(trials + tie_break, len(taken) // 2)[len(taken) // 2 :]],
            )
            self.evicted += self.used - len(taken)
        old = self.words
        self.slots = allocate((capacity, self.slots.shape[1]), self.slots.dtype, "The table", _ADVICE)
        del self.words
        _move(old, np.sort(taken), self.words)
        self.used = len(taken)

    def add(self, keys: U64, pair: U8, clicks: F64, trials: F64) -> None:
        """Count each row's clicks and trials under its key, in the pair that `pair` names."""

        def step(row: int, free: int) -> tuple[int, int]:
            return _add(self.words, self.slots, self.first, keys, pair, clicks, trials, row, free)

        self.fill(len(keys), 1, step)

    def add_known(self, keys: U64, pair: U8, clicks: F64, trials: F64) -> I64:
        """`add` for the keys that it has. Returns the other rows."""
        others = np.empty(len(keys), np.int64)
        return others[: _add_known(self.words, self.slots, self.first, keys, pair, clicks, trials, others)]

    def merge(self, other: RateTable) -> None:
        """In a scattered order: keys in the order of their slots would all crowd one end of a smaller table."""
        taken = np.random.default_rng(0).permutation(np.flatnonzero(other.words[:, 0]))
        theirs = np.require(other.slots, requirements=["A", "W"])

        def step(row: int, free: int) -> tuple[int, int]:
            return _merge(self.words, self.slots, self.first, theirs.view(np.uint64), theirs, taken, row, free)

        self.fill(len(taken), 1, step)
        self.evicted += other.evicted

    def read(self, keys: U64, left_out: U8, priors: F64, strength: float, common: F64, odds: F32, trials: F32) -> None:
        """Totals over every pair but each row's `left_out`: smoothed odds over the prior's, and trials.

        The trials are scaled up to all pairs. A key that has `common[pair]` trials in each has none left out.
        """
        _read(self.words, self.slots, self.first, self.pairs, keys, left_out, priors, strength, common, odds, trials)

    def without(self, pairs: Array) -> RateTable:
        """A copy in which these pairs are 0."""
        slots = self.slots.copy()
        slots[:, self.first + 2 * pairs] = slots[:, self.first + 2 * pairs + 1] = 0
        return msgspec.structs.replace(self, slots=slots)

    def totals(self) -> RateTable:
        """The same keys with their pairs summed, in a table just large enough."""
        total = RateTable.empty(1, self.budget, keys=self.used)
        _sum_pairs(self.words, self.slots, self.first, self.pairs, total.words, total.slots)
        total.used, total.evicted = self.used, self.evicted
        return total


@kernel()
def _look_up(words: U64, slots: F32, keys: U64, rows: Array, out: F32) -> None:
    for index, row in enumerate(rows):
        for at in range(keys.shape[1]):
            out[index, at] = slots[find(words, keys[row, at]), 2]


@kernel()
def _first_pairs(words: U64, slots: Array, first: int, keys: U64, out: F64) -> None:
    for at in range(len(keys)):
        slot = find(words, keys[at])
        out[0, at], out[1, at] = slots[slot, first], slots[slot, first + 1]


@kernel()
def _move(old: U64, taken: I64, words: U64) -> None:
    for source in taken:
        slot = find(words, old[source, 0])
        for word in range(words.shape[1]):
            words[slot, word] = old[source, word]


@kernel()
def _merge(
    words: U64, slots: Array, first: int, other_words: U64, other: Array, taken: I64, start: int, free: int
) -> tuple[int, int]:
    added = 0
    for row in range(start, len(taken)):
        if added == free:
            return row, added
        prefetch(other_words, taken[min(row + _AHEAD, len(taken) - 1)] * other_words.shape[1])
        fetch(words, other_words[taken[min(row + _AHEAD // 2, len(taken) - 1)], 0])
        slot, new = claim(words, other_words[taken[row], 0])
        added += new
        for value in range(first, slots.shape[1]):
            slots[slot, value] += other[taken[row], value]
    return len(taken), added


@kernel()
def _sum_pairs(old: U64, old_slots: Array, first: int, pairs: int, words: U64, slots: F32) -> None:
    for source in range(len(old)):
        if old[source, 0]:
            slot, _ = claim(words, old[source, 0])
            for value in range(2 * pairs):
                slots[slot, 2 + value % 2] += old_slots[source, first + value]


@kernel()
def _add(
    words: U64, slots: Array, first: int, keys: U64, pair: U8, clicks: F64, trials: F64, start: int, free: int
) -> tuple[int, int]:
    added = 0
    for row in range(start, len(keys)):
        if added == free:
            return row, added
        fetch(words, keys[min(row + _AHEAD, len(keys) - 1)])
        slot, new = claim(words, keys[row])
        added += new
        _count(slots, slot, first + 2 * pair[row], clicks[row], trials[row])
    return len(keys), added


@kernel()
def _add_known(words: U64, slots: Array, first: int, keys: U64, pair: U8, clicks: F64, trials: F64, others: I64) -> int:
    count = 0
    for row in range(len(keys)):
        fetch(words, keys[min(row + _AHEAD, len(keys) - 1)])
        slot = find(words, keys[row])
        if words[slot, 0]:
            _count(slots, slot, first + 2 * pair[row], clicks[row], trials[row])
        else:
            others[count] = row
            count += 1
    return count


@kernel()
def _count(slots: Array, slot: np.uint64, column: int, clicks: float, trials: float) -> None:
    slots[slot, np.uint64(column)] += clicks
    slots[slot, np.uint64(column + 1)] += trials


@kernel()
def _read(
    words: U64,
    slots: Array,
    first: int,
    pairs: int,
    keys: U64,
    left_out: U8,
    priors: F64,
    strength: float,
    common: F64,
    odds: F32,
    trials: F32,
) -> None:
    repeats = 0
    for row in range(len(keys)):
        fetch(words, keys[min(row + _AHEAD, len(keys) - 1)])
        repeats = (repeats + 1) * ((row > 0) & (keys[row] == keys[row - 1]) & (left_out[row] == left_out[row - 1]))
        if repeats > _RUN:
            odds[row], trials[row] = odds[row - 1], trials[row - 1]
            continue
        slot = find(words, keys[row])
        rare = False
        for pair in range(pairs if left_out[row] < pairs else 0):
            rare |= slots[slot, np.uint64(first + 2 * pair + 1)] < common[pair]
        skipped = left_out[row] if rare else pairs
        clicked = tried = 0.0
        for pair in range(pairs):  # summing the others, not subtracting its own, leaves no trace of a label
            counts = pair != skipped
            clicked += slots[slot, np.uint64(first + 2 * pair)] * counts
            tried += slots[slot, np.uint64(first + 2 * pair + 1)] * counts
        odds[row] = smoothed_lift(clicked, tried, priors[skipped], strength)
        trials[row] = tried * pairs / (pairs - 1) if rare else tried

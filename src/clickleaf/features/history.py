"""Counters that decay: what was known of each key's clicks at a row's time, over several half-lives."""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.config.durations import seconds
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.rates import Cross, check_crosses, stack_crosses
from clickleaf.features.table import RateTable, claim, fetch, find, smoothed_lift
from clickleaf.features.variables import Variable
from clickleaf.runtime.arrays import F32, F64, I64, U64, Array, require
from clickleaf.runtime.jit import kernel

AGE = 0
"""The row of a reading that holds the counters' age. It is negative if they know the row's future."""

_EVERYTHING = np.uint64(1)  # the key under which all rows are counted
_STRENGTH = 0.25


class Outcomes(NamedTuple):
    keys: U64
    """Shape (rows, keys)."""
    time: F64
    clicks: F64
    trials: F64

    def joined(self, later: Outcomes) -> Outcomes:
        return Outcomes._make(map(np.concatenate, zip(self, later, strict=True)))

    def take(self, rows: Array) -> Outcomes:
        return Outcomes._make(array[rows] for array in self)

    def after(self, rows: int) -> Outcomes:
        return Outcomes._make(array[rows:].copy() for array in self)


class History(msgspec.Struct):
    """A slot holds a pair for all time, a pair for each half-life from the slowest, and the time last counted."""

    crosses: list[Cross]
    half_lives: F64
    delay: float
    background: float
    table: RateTable
    waiting: Outcomes
    """Rows that have been read, whose labels would not be known yet."""
    known_until: float | None = None

    def __post_init__(self) -> None:
        pairs, rows = len(self.half_lives) + 1, len(self.waiting.time)
        require(self.half_lives.ndim == 1 and self.table.slots.shape[1] == 2 * pairs + 2, "history")
        require(self.table.slots.dtype == np.float64 and 0 < self.background < 1, "history")
        require(self.waiting.keys.shape == (rows, len(self.crosses) + 1), "waiting rows")
        require(all(array.shape == (rows,) for array in self.waiting[1:]), "waiting rows")

    def check(self, schema: Schema) -> None:
        check_crosses(self.crosses, schema)

    def snapshot(self) -> History:
        table = msgspec.structs.replace(self.table, slots=self.table.slots.copy())
        return msgspec.structs.replace(self, table=table, waiting=self.waiting.after(len(self.waiting.time)))

    @classmethod
    def empty(cls, schema: Schema, crosses: list[Cross], background: float) -> History:
        config = schema.config
        half_lives = np.array(sorted(map(seconds, config.half_lives), reverse=True))
        table = RateTable.empty(len(half_lives) + 1, config.memory_bytes // 8, np.float64, extra=1)
        nothing = Outcomes(np.empty((0, len(crosses) + 1), np.uint64), np.empty(0), np.empty(0), np.empty(0))
        return cls(crosses, half_lives, config.delay, background, table, nothing)

    @property
    def width(self) -> int:
        return (len(self.crosses) + 1) * (2 * len(self.half_lives) + 1)

    def variables(self, schema: Schema) -> list[Variable]:
        spans = sorted(schema.config.half_lives, key=seconds, reverse=True)
        readings = ["rate_ever", *(f"{what}_{span}" for span in spans for what in ("rate", "count"))]
        keyed = [(), *(tuple(schema.key_columns[column].name for column in cross) for cross in self.crosses)]
        return [
            Variable(f"{'*'.join(names) or 'overall'}_{reading}", names, "history")
            for names in keyed
            for reading in readings
        ]

    def _keys(self, batch: Batch) -> U64:
        keys = np.full((len(batch), len(self.crosses) + 1), _EVERYTHING)
        keys[:, 1:] = stack_crosses(batch.keys, self.crosses).T
        return keys

    def _outcomes(self, batch: Batch) -> Outcomes:
        """Every trial counts in full. Coverage makes up for late clicks, unless those are counted when they come."""
        batch = batch if batch.delays is None else replace(batch, coverages=None)
        return Outcomes(self._keys(batch), batch.time, *(counts / batch.coverage for counts in batch.level_counts()))

    def _queued(self, batch: Batch) -> Outcomes:
        """All that waits to be counted. A late outcome is an entry of its own, which turns a negative positive."""
        whole = self._outcomes(batch)
        if batch.delays is None:
            return self.waiting.joined(whole)
        late = batch.delays > self.delay
        early = whole._replace(clicks=whole.clicks * ~late)
        arrivals = Outcomes(whole.keys, whole.time + batch.delays - self.delay, whole.clicks, np.zeros(len(batch)))
        queue = self.waiting.joined(early).joined(arrivals.take(late))
        return queue.take(np.argsort(queue.time, kind="stable"))

    def read(self, batch: Batch) -> F32:
        """Readings of the counters as they stand. They do not decay past `known_until`: a silent stream
        would otherwise look like a quiet night."""
        out = np.empty((len(batch), 1 + self.width), np.float32)
        now = -np.inf if self.known_until is None else self.known_until
        _read_rows(self.table.words, self.table.slots, self.half_lives, self.background, self._keys(batch), now, out)
        out[:, AGE] = batch.time - now
        return _as_logs(out)

    def read_and_count(self, batch: Batch) -> F32:
        """Read each row of a batch in time order, having counted just the labels known by then."""
        queue, out = self._queued(batch), np.empty((len(batch), 1 + self.width), np.float32)
        counted = self._advance(queue, self._keys(batch), np.append(batch.time, -np.inf), out)
        self.waiting = queue.after(counted)
        known = batch.time[0] if self.known_until is None else self.known_until
        out[:, AGE] = np.minimum(batch.time - known, 0)
        self.known_until = max(known, float(batch.time[-1]))
        return _as_logs(out)

    def count(self, batch: Batch, now: float) -> None:
        """Count rows whose labels are known by `now`, as those that a joiner releases are."""
        queue = self.waiting.joined(self._outcomes(batch))
        self._advance(queue, queue.keys[:0], np.full(1, np.inf), np.empty((0, 1 + self.width), np.float32))
        self.waiting = queue.after(len(queue.time))
        self.known_until = now

    def rewind(self, now: float) -> None:
        """What was counted at a later time counts as of now. It would otherwise outweigh all until that time."""
        np.minimum(self.table.slots[:, -1], now, out=self.table.slots[:, -1])
        self.known_until = now

    def _advance(self, queue: Outcomes, keys: U64, times: F64, out: F32) -> int:
        cursor = np.zeros(1, np.int64)
        table = self.table

        def step(row: int, free: int) -> tuple[int, int]:
            arguments = self.half_lives, self.background, self.delay, keys, times
            return _advance(table.words, table.slots, *arguments, queue, cursor, row, free, out)

        table.fill(len(out) + 1, queue.keys.shape[1], step)
        return int(cursor[0])


def with_readings(matrix: F32, batch: Batch) -> F32:
    return np.concatenate([matrix, batch.history[AGE + 1 :]])


def _as_logs(readings: F32) -> F32:
    np.log(readings[:, 1:], out=readings[:, 1:])
    return np.ascontiguousarray(readings.T)


@kernel()
def _count(words: U64, slots: F64, half_lives: F64, queue: Outcomes, row: int, time: float) -> int:
    added, last = 0, slots.shape[1] - 1
    for key in queue.keys[row]:
        slot, new = claim(words, key)
        added += new
        elapsed = 0.0 if new else time - slots[slot, last]
        slots[slot, last] = time if elapsed >= 0 else slots[slot, last]
        for pair in range(len(half_lives) + 1):
            decay = np.exp2(-abs(elapsed) / half_lives[pair - 1]) if pair and elapsed else 1.0
            old, fresh = (decay, 1.0) if elapsed >= 0 else (1.0, decay)
            slots[slot, 1 + 2 * pair] = old * slots[slot, 1 + 2 * pair] + fresh * queue.clicks[row]
            slots[slot, 2 + 2 * pair] = old * slots[slot, 2 + 2 * pair] + fresh * queue.trials[row]
    return added


@kernel()
def _read(words: U64, slots: F64, half_lives: F64, background: float, key: np.uint64, now: float, out: F32) -> None:
    """Each rate is shrunk toward the next slower one, and given as odds over the background's."""
    slot, at, scale = find(words, key), 0, (1 - background) / background
    elapsed, lift = max(now - slots[slot, -1], 0.0), 1.0
    for pair in range(len(half_lives) + 1):
        trials = slots[slot, 2 + 2 * pair]
        decay = np.exp2(-elapsed / half_lives[pair - 1]) if pair and trials else 1.0
        lift *= smoothed_lift(decay * slots[slot, 1 + 2 * pair], decay * trials, lift / (lift + scale), _STRENGTH)
        out[at] = lift
        if pair:  # the all-time count only ever grows, which trees cannot extrapolate
            out[at + 1] = 1 + decay * trials
        at += 2 if pair else 1


@kernel()
def _read_rows(words: U64, slots: F64, half_lives: F64, background: float, keys: U64, now: float, out: F32) -> None:
    """A key that the last row had too, as all of a request's candidates have its context's, is read once."""
    width = 2 * len(half_lives) + 1
    for row in range(len(keys)):
        for key in keys[min(row + 1, len(keys) - 1)]:
            fetch(words, key)
        for column, key in enumerate(keys[row]):
            at = 1 + column * width
            if row and key == keys[row - 1, column]:
                for reading in range(at, at + width):
                    out[row, reading] = out[row - 1, reading]
            else:
                _read(words, slots, half_lives, background, key, now, out[row, at:])


@kernel()
def _advance(
    words: U64,
    slots: F64,
    half_lives: F64,
    background: float,
    delay: float,
    keys: U64,
    times: F64,
    queue: Outcomes,
    cursor: I64,
    start: int,
    free: int,
    out: F32,
) -> tuple[int, int]:
    """Read each row of `keys` at its time, and then count up to the last of `times`. `cursor[0]` is the first entry
    not yet counted."""
    added = 0
    for row in range(start, len(out) + 1):
        now = times[row]
        while cursor[0] < len(queue.time) and queue.time[cursor[0]] + max(delay, 1e-6) <= now:
            if free - added < queue.keys.shape[1]:
                return row, added
            added += _count(words, slots, half_lives, queue, cursor[0], queue.time[cursor[0]] + delay)
            cursor[0] += 1
        if row < len(out):
            _read_rows(words, slots, half_lives, background, keys[row : row + 1], now, out[row:])
    return len(out) + 1, added

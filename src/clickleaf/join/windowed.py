"""Joining two streams, a step of event time at a time. Nothing here reads a clock or a source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import msgspec
import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.data.batch import Sliceable
from clickleaf.join.buffer import EventBuffer
from clickleaf.join.coverage import coverage
from clickleaf.join.event_format import NO_IMPRESSION, EventFormat
from clickleaf.join.events import Events, Impressions
from clickleaf.join.hash_queue import BYTES_PER_ID, Counts, HashQueue
from clickleaf.join.watermark import latest_of
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError

_COVERAGE_CLICKS = 200_000


class MemoryLimitError(InputError):
    pass


class _Timed(Sliceable, Protocol):
    @property
    def time(self) -> F64: ...

    @property
    def nbytes(self) -> int: ...


Incoming = TypeVar("Incoming", bound=Impressions)
Waiting = TypeVar("Waiting", bound=_Timed)
Intervals = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Released(Generic[Waiting]):
    impressions: Waiting
    delays: F64
    """NaN without a click."""
    slots: F64


class WindowedJoin(msgspec.Struct, Generic[Incoming, Waiting]):
    settings: StreamSettings
    hash_queue: HashQueue
    form: EventFormat | None = None
    impressions: EventBuffer[Incoming] = msgspec.field(default_factory=EventBuffer)
    clicks: EventBuffer[Events] = msgspec.field(default_factory=EventBuffer)
    now: float | None = None
    waiting: list[Waiting] = []
    """The impressions in the hash queue, as they were prepared."""
    first_clicks: F64 = msgspec.field(default_factory=lambda: np.empty((2, 0)))
    """The impressions' times and the delays of recent clicks."""
    coverage: float = 1.0
    coverage_at: float = 0.0
    orphan_share: float = 0.0
    late_impressions: int = 0
    dead_letters: int = 0

    @classmethod
    def empty(cls, settings: StreamSettings) -> Self:
        return cls(settings, HashQueue.empty(settings.window, settings.horizon))

    @property
    def counts(self) -> Counts:
        return self.hash_queue.counts

    def check_memory(self) -> None:
        """Before a step, so that a refusal leaves the state whole."""
        ids, rows = BYTES_PER_ID * self.hash_queue.size, sum(batch.nbytes for batch in self.waiting)
        if ids + rows > self.settings.memory * 2**30:
            oldest = float(self.hash_queue.queue.time[0])
            filled = max((self.now or oldest) - oldest, 1e-3)
            needed = ids * max(self.settings.horizon / filled, 1) + rows * max(self.settings.window / filled, 1)
            raise MemoryLimitError(
                f"At this rate the window and horizon need about {needed / 2**30:.2g} GB, and --memory allows "
                f"{self.settings.memory:g}. Nothing is lost: run again with more --memory or a shorter --horizon."
            )

    def next_boundary(self) -> float:
        """The first multiple of the interval by which anything can have happened."""
        interval = self.settings.interval
        closing = self.waiting[0].time[0] + self.settings.window if self.waiting else np.inf
        soonest = min(self.impressions.next_due(), self.clicks.next_due(), closing)
        soonest = max(soonest, -np.inf if self.now is None else self.now + 1e-4)
        return float((soonest // interval + 1) * interval) if soonest < np.inf else np.inf

    def end(self) -> float | None:
        """The time of the last event read."""
        return latest_of([self.impressions.latest(), self.clicks.latest()])

    def step(
        self, now: float, prepare: Callable[[Incoming], Waiting], distrusted: Intervals = ()
    ) -> Released[Waiting] | None:
        """Take in the events due before `now`, and let go of the impressions whose window has closed by then.

        `prepare` gives what is to wait of new impressions. Clicks of `distrusted` periods say nothing of coverage.
        """
        if (arrived := self.impressions.take(now)) and (admitted := self._admit(arrived)):
            self.waiting.append(prepare(admitted))
        self._match(self.clicks.take(now), now)
        if now - self.coverage_at > self.first_clicks.shape[1] / _COVERAGE_CLICKS * 3600:
            self.estimate_coverage(now, distrusted)
        self.now = now
        return self._release(now)

    def _admit(self, arrived: Incoming) -> Incoming:
        real = arrived.slot != NO_IMPRESSION
        # Its click may have been dropped as an orphan.
        stale = real & (arrived.time < (-np.inf if self.now is None else self.now - self.settings.window))
        if stale.any() or not real.all():
            self.late_impressions += int(stale.sum())
            arrived = arrived.take(real & ~stale)
        accepted = self.hash_queue.add_impressions(arrived.key, arrived.content, arrived.time, arrived.slot)
        return arrived if accepted.all() else arrived.take(accepted)

    def _match(self, clicks: Events | None, now: float) -> None:
        hash_queue = self.hash_queue
        if clicks or len(hash_queue.early_keys):
            orphans, early = hash_queue.counts.orphan_clicks, len(hash_queue.early_keys)
            keys = clicks.key if clicks else np.empty(0, np.uint64)
            time, slots = (clicks.time, clicks.slot) if clicks else np.empty((2, 0))
            firsts, count = hash_queue.add_clicks(keys, time, slots, now), int(np.isnan(slots).sum())
            self.first_clicks = np.concatenate([self.first_clicks, firsts], axis=1)[:, -_COVERAGE_CLICKS:]
            unmatched = max(hash_queue.counts.orphan_clicks - orphans + len(hash_queue.early_keys) - early, 0)
            self.orphan_share += (unmatched - count * self.orphan_share) / (count + 30)

    def estimate_coverage(self, now: float, distrusted: Intervals) -> None:
        time, delays = self.first_clicks
        trusted = time >= now - max(self.settings.retention, 2 * self.settings.horizon)
        for start, end in distrusted:
            trusted &= (time < start) | (time >= end)
        self.coverage = coverage(now - time[trusted], delays[trusted], self.settings.window, self.hash_queue.horizon)
        self.coverage_at = now

    def _release(self, now: float) -> Released[Waiting] | None:
        delays, slots = self.hash_queue.release(now)
        parts, wanted = [], len(delays)
        while wanted:
            oldest = self.waiting[0]
            parts.append(oldest if len(oldest) <= wanted else oldest.take(slice(0, wanted)))
            self.waiting[:1] = [] if len(oldest) <= wanted else [oldest.take(slice(wanted, None))]
            wanted -= len(parts[-1])
        return Released(parts[0].concatenate(parts), delays, slots) if parts else None

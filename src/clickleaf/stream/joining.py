"""Joining two streams, a step of event time at a time. Nothing here reads a clock or a source."""

from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.arrays import F64
from clickleaf.data.batch import Batch
from clickleaf.errors import InputError
from clickleaf.stream.coverage import coverage
from clickleaf.stream.events import NO_IMPRESSION, EventFormat
from clickleaf.stream.inlet import Inlet, latest_of
from clickleaf.stream.joiner import BYTES_PER_ID, Joiner
from clickleaf.stream.settings import Settings

_COVERAGE_CLICKS = 200_000


class OutOfRoomError(InputError):
    pass


class Released(NamedTuple):
    rows: Batch
    delays: F64
    """NaN without a click."""
    slots: F64


class Joining(msgspec.Struct, kw_only=True):
    settings: Settings
    joiner: Joiner
    events: EventFormat | None = None
    impressions: Inlet = msgspec.field(default_factory=Inlet)
    clicks: Inlet = msgspec.field(default_factory=Inlet)
    now: float | None = None
    waiting: list[Batch] = []
    """The joiner's impressions, as `read` left them."""
    first_clicks: F64 = msgspec.field(default_factory=lambda: np.empty((2, 0)))
    """The impressions' times and the delays of recent clicks."""
    coverage: float = 1.0
    coverage_at: float = 0.0
    orphan_share: float = 0.0
    late_impressions: int = 0
    dead_letters: int = 0

    def read(self, events: Batch) -> Batch:
        """What is to wait of impressions that have just come."""
        return events

    def distrusted(self) -> list[tuple[float, float]]:
        """Periods whose clicks say nothing of coverage."""
        return []

    def check_room(self) -> None:
        """Before a step, so that a refusal leaves the state whole."""
        ids, rows = BYTES_PER_ID * self.joiner.size, sum(batch.nbytes for batch in self.waiting)
        if ids + rows > self.settings.memory * 2**30:
            oldest = float(self.joiner.queue.time[0])
            filled = max((self.now or oldest) - oldest, 1e-3)
            needed = ids * max(self.settings.horizon / filled, 1) + rows * max(self.settings.window / filled, 1)
            raise OutOfRoomError(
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

    def join(self, now: float) -> Released | None:
        """Take in the events due before `now`, and let go of the impressions whose window has closed by then."""
        if impressions := self.impressions.take(now):
            self._admit(impressions)
        self._match(self.clicks.take(now), now)
        self.now = now
        return self._release(now)

    def _admit(self, batch: Batch) -> None:
        real = batch.notes["slot"] != NO_IMPRESSION
        # Its click may have been dropped as an orphan.
        stale = real & (batch.time < (-np.inf if self.now is None else self.now - self.settings.window))
        if stale.any() or not real.all():
            self.late_impressions += int(stale.sum())
            batch = batch.take(real & ~stale)
        notes = batch.notes
        accepted = self.joiner.add_impressions(notes["key"], notes["content"], batch.time, notes["slot"])
        if not accepted.all():
            batch = batch.take(accepted)
        if len(batch):
            self.waiting.append(self.read(batch))

    def _match(self, clicks: Batch | None, now: float) -> None:
        joiner = self.joiner
        if clicks or len(joiner.early_keys):
            orphans, early = joiner.counts.orphan_clicks, len(joiner.early_keys)
            keys = clicks.notes["key"] if clicks else np.empty(0, np.uint64)
            time, slots = (clicks.time, clicks.notes["slot"]) if clicks else np.empty((2, 0))
            firsts, count = joiner.add_clicks(keys, time, slots, now), int(np.isnan(slots).sum())
            self.first_clicks = np.concatenate([self.first_clicks, firsts], axis=1)[:, -_COVERAGE_CLICKS:]
            unmatched = max(joiner.counts.orphan_clicks - orphans + len(joiner.early_keys) - early, 0)
            self.orphan_share += (unmatched - count * self.orphan_share) / (count + 30)
        if now - self.coverage_at > self.first_clicks.shape[1] / _COVERAGE_CLICKS * 3600:
            self.estimate_coverage(now)

    def estimate_coverage(self, now: float) -> None:
        time, delays = self.first_clicks
        trusted = time >= now - max(self.settings.retention, 2 * self.settings.horizon)
        for start, end in self.distrusted():
            trusted &= (time < start) | (time >= end)
        self.coverage = coverage(now - time[trusted], delays[trusted], self.settings.window, self.joiner.horizon)
        self.coverage_at = now

    def _release(self, now: float) -> Released | None:
        delays, slots = self.joiner.release(now)
        parts, wanted = [], len(delays)
        while wanted:
            oldest = self.waiting[0]
            parts.append(oldest if len(oldest) <= wanted else oldest.take(slice(0, wanted)))
            self.waiting[:1] = [] if len(oldest) <= wanted else [oldest.take(slice(wanted, None))]
            wanted -= len(parts[-1])
        return Released(Batch.concatenate(parts), delays, slots) if parts else None

"""Joining two streams, a step of event time at a time. Nothing here reads a clock or a source."""

from dataclasses import dataclass
from typing import Protocol, Self

import msgspec
import numpy as np

from clickleaf.config.streaming import StreamSettings
from clickleaf.data.batch import Sliceable
from clickleaf.data.outcomes.delays import Delays
from clickleaf.join.buffer import EventBuffer
from clickleaf.join.coverage import Intervals, outside, overall_coverage, overall_delays
from clickleaf.join.event_format import ITEM, NO_IMPRESSION, EventFormat
from clickleaf.join.events import ClickEvents, Impressions
from clickleaf.join.hash_queue import BYTES_PER_ID, Clicks, Counts, HashQueue, draw_of
from clickleaf.join.watermark import latest_of
from clickleaf.runtime.arrays import F64, U64

_COVERAGE_CLICKS, _MOST_ORPHANS, _EXPLAINED_ORPHANS = 200_000, 500_000, 10_000
_NEW_SHARE, _LONGEST_PAUSE = 0.02, 3600.0


class SizedRows(Sliceable, Protocol):
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Released[Waiting: SizedRows]:
    impressions: Waiting
    delays: F64
    """NaN without a click."""
    slots: F64
    keys: U64
    values: F64
    """Of their clicks."""


class WindowedJoin[Incoming: Impressions, Waiting: SizedRows](msgspec.Struct):
    settings: StreamSettings
    hash_queue: HashQueue
    form: EventFormat | None = None
    impressions: EventBuffer[Incoming] = msgspec.field(default_factory=EventBuffer)
    clicks: EventBuffer[ClickEvents] = msgspec.field(default_factory=EventBuffer)
    now: float | None = None
    waiting: list[Waiting] = []
    """The impressions in the hash queue, as they were prepared."""
    first_clicks: F64 = msgspec.field(default_factory=lambda: np.empty((3, 0)))
    """The impressions' times, the delays and the draws of a sample of recent clicks."""
    sampled_clicks: float = 1.0
    """The share that the sample takes."""
    orphans: Clicks = msgspec.field(default_factory=Clicks.none)
    """Their impressions may yet come, late."""
    matched: Clicks = msgspec.field(default_factory=Clicks.none)
    """First clicks that are late or have a value, until their impression is released."""
    late: Clicks = msgspec.field(default_factory=Clicks.none)
    """Those of them that missed their window, as of the last release."""
    delays: Delays | None = None
    coverage: float = 1.0
    """With `delays`, of all traffic."""
    coverage_at: float = 0.0
    coverage_clicks: int = 0
    orphan_share: float = 0.0
    late_impressions: int = 0
    """Dropped, as it is no longer known whether they came before."""
    misdated_events: int = 0
    """Dropped, as they were dated over a day into the future."""
    dead_letters: int = 0

    def __post_init__(self) -> None:
        if len(self.first_clicks) == 2:  # format 1 took every click
            self.first_clicks = np.pad(self.first_clicks, ((0, 1), (0, 0)))

    @classmethod
    def empty(cls, settings: StreamSettings) -> Self:
        return cls(settings, HashQueue.empty(settings.window, settings.remembered_for))

    @property
    def counts(self) -> Counts:
        return self.hash_queue.counts

    def next_boundary(self) -> float:
        """The first multiple of the interval by which anything can have happened."""
        interval = self.settings.interval
        queue = self.hash_queue
        closing = queue.queue.waits_from[queue.released] + self.settings.window if queue.waiting else np.inf
        soonest = min(self.impressions.next_due(), self.clicks.next_due(), closing)
        soonest = max(soonest, -np.inf if self.now is None else self.now + 1e-4)
        return float((soonest // interval + 1) * interval) if soonest < np.inf else np.inf

    def end(self) -> float | None:
        """The time of the last event read."""
        return latest_of([self.impressions.latest(), self.clicks.latest()])

    def take_in(self, now: float, distrusted: Intervals = ()) -> Incoming | None:
        """Take in the events due before `now`. Returns the new impressions, whose rows must be put among `waiting`.

        Clicks of `distrusted` periods say nothing of coverage.
        """
        arrived, clicks = self.impressions.take(now), self.clicks.take(now)
        admitted = self._admit(arrived) if arrived else None
        self._match(Clicks(clicks.key, clicks.time, clicks.slot, clicks.value) if clicks else Clicks.none(), now)  # type: ignore[arg-type]
        if (
            self.first_clicks.shape[1] > (1 + _NEW_SHARE) * self.coverage_clicks
            or now > self.coverage_at + _LONGEST_PAUSE
        ):
            self.estimate_coverage(now, distrusted)
        self.now = now
        return admitted

    def _admit(self, arrived: Incoming) -> Incoming:
        """An impression that comes after its window has closed waits a whole one from now, and finds its orphan."""
        queue, now = self.hash_queue, -np.inf if self.now is None else self.now
        real, late = arrived.slot != NO_IMPRESSION, arrived.time < now - self.settings.window
        unknown = real & late & (arrived.time <= (queue.forgotten_until or -np.inf))
        self.late_impressions += int(unknown.sum())
        if not (wanted := real & ~unknown).all():
            arrived, late = arrived.take(wanted), late[wanted]
        waits_from, most = np.where(late, now, arrived.time), self.settings.memory_bytes / 8 / BYTES_PER_ID
        accepted = queue.add_impressions(arrived.key, arrived.content, arrived.time, arrived.slot, waits_from, most)
        if not self.counts.impressions and self.form and ITEM not in self.form.key:
            queue.require_distinct_keys(tolerated_share=0.5)  # fewer, or later ones, may be retried requests
        if (late & accepted).any():
            found = np.isin(self.orphans.keys, arrived.key[late & accepted])
            self.counts.orphan_clicks -= (awaited := self.orphans.take(found)).real
            queue.early, self.orphans = queue.early.joined(awaited), self.orphans.take(~found)
        if len(self.orphans.keys):
            queue.explain(self.orphans.take(slice(-_EXPLAINED_ORPHANS, None)), queue.size - int(accepted.sum()))
        return arrived if accepted.all() else arrived.take(accepted)

    def _match(self, clicks: Clicks, now: float) -> None:
        queue = self.hash_queue
        if not len(clicks.keys) and not len(queue.early.keys):
            return
        early = queue.early.real
        firsts, delays, orphans = queue.add_clicks(clicks, now)
        unmatched = max(orphans.real + queue.early.real - early, 0)
        self.orphan_share += (unmatched - clicks.real * self.orphan_share) / (clicks.real + 30)
        self.matched = self.matched.joined(firsts.take((delays > queue.window) | ~np.isnan(firsts.values)))
        if len(orphans.keys):
            if not self.settings.late_outcomes:
                queue.explain(orphans)
            recent = np.flatnonzero((orphans := self.orphans.joined(orphans)).time >= now - queue.horizon)
            self.orphans = orphans.take(recent[-_MOST_ORPHANS:])
        self.sampled_clicks = min(self.sampled_clicks, queue.remembered_share)
        if not self.settings.late_outcomes:  # or it would see only the delays that ids are remembered for
            sample = np.stack([firsts.time - delays, delays, draw_of(firsts.keys)])
            self.first_clicks = np.concatenate([self.first_clicks, sample[:, sample[2] < self.sampled_clicks]], axis=1)

    def estimate_coverage(self, now: float, distrusted: Intervals) -> None:
        """The sample is thinned by impression: the latest clicks would hold only the slow ones of old impressions."""
        time, delays, draws = self.first_clicks
        recent = time >= now - max(self.settings.retention, 2 * self.settings.horizon)
        while np.count_nonzero(kept := recent & (draws < self.sampled_clicks)) > _COVERAGE_CLICKS and draws[kept].any():
            self.sampled_clicks /= 2
        self.first_clicks, self.coverage_at, self.coverage_clicks = self.first_clicks[:, kept], now, int(kept.sum())
        kept &= outside(distrusted, time)
        window, horizon = self.settings.window, self.hash_queue.horizon
        working = (delays[kept] <= window).any()  # or else a clock is off, which the guard must see
        self.delays = overall_delays(now - time[kept], delays[kept], window, horizon) if working else None
        self.coverage = overall_coverage(self.delays)

    def release(self, now: float) -> Released[Waiting] | None:
        """Let go of the impressions whose window has closed."""
        queue, first = self.hash_queue, self.hash_queue.released
        delays, slots = queue.release(now)
        keys, values, self.late = (
            queue.queue.keys[first : queue.released].copy(),
            np.full(len(delays), np.nan),
            Clicks.none(),
        )
        if len(self.matched.keys):
            entries = queue.entries_of(self.matched)
            left, in_time = entries < queue.released, (entries >= first) & (queue.queue.delay[entries] <= queue.window)
            values[entries[left & in_time] - first] = self.matched.values[left & in_time]
            self.matched, self.late = self.matched.take(~left), self.matched.take(left & ~in_time)
        parts, wanted = [], len(delays)
        while wanted:
            oldest = self.waiting[0]
            parts.append(oldest if len(oldest) <= wanted else oldest.take(slice(0, wanted)))
            self.waiting[:1] = [] if len(oldest) <= wanted else [oldest.take(slice(wanted, None))]
            wanted -= len(parts[-1])
        return Released(parts[0].concatenate(parts), delays, slots, keys, values) if parts else None

    def rewind(self, first: float, latest: float) -> None:
        """A wrong clock had moved time on. It goes back to the events that came since, from `first` to `latest`."""
        self.now = self.coverage_at = first
        np.minimum(self.hash_queue.queue.waits_from, first, out=self.hash_queue.queue.waits_from)
        for buffer in (self.impressions, self.clicks):
            buffer.rewind(latest)

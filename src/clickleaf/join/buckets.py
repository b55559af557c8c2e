"""Joining whole logs in bounded memory: events are dealt into buckets by key, and each bucket is joined alone."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clickleaf.config.durations import spell_duration
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform
from clickleaf.data.log import Log
from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.times import spell
from clickleaf.data.storage.ordering import sorted_by
from clickleaf.data.storage.partition import Partition, SpillStore, partitioned
from clickleaf.data.storage.partitioned_log import Batches, PartitionedLog, TaskOutput, spill_store_for, whole
from clickleaf.join.clock_changes import REPEATED, repeated_by, with_clicks_after_impressions
from clickleaf.join.coverage import overall_coverage, overall_delays
from clickleaf.join.event_format import NO_IMPRESSION, SHORT_RUN, UNCONFIRMED, EventFormat, bare_events, end_of
from clickleaf.join.hash_queue import Clicks, Counts, HashQueue
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.errors import InputError

WITHHELD = -1.0
"""In place of the delay of an impression that is not to be written."""

_WINDOWS = (10, 30, 60, 300, 600, 1800, 3600, 4 * 3600, 12 * 3600)
_TOO_MANY, _MISSED_CLICKS = 100, 50
_STEP_ROWS = 65_536
_MOST_SAMPLED = 2_000_000


@dataclass
class Joined:
    """What a join found, apart from its rows."""

    window: float
    horizon: float
    counts: Counts
    withheld: int
    ages: F64
    first_delays: F64
    """With `ages`, of impressions that had a click: all of them, or a random two million."""
    some_times: F64
    time_share: float
    """The share of impressions that `some_times` has."""
    columns: int = 0

    def delays(self, window: float) -> Delays | None:
        return overall_delays(self.ages, self.first_delays, window, self.horizon)

    def coverage(self, window: float) -> float:
        return overall_coverage(self.delays(window))

    def coverage_by_window(self) -> dict[str, float]:
        windows = sorted({self.window, *(length for length in _WINDOWS if length < self.horizon)})
        return {spell_duration(length): self.coverage(length) for length in windows}


def join_logs(
    shown: Log, clicked: Log, form: EventFormat, window: float, horizons: tuple[float, float], complete: bool
) -> tuple[Joined, PartitionedLog]:
    """Also returns, in order, the `row`, `delay` and `age` of each impression that has a click or is withheld.

    `horizons` say when a key may recur, and how long a click may take.
    """
    executor, budget = shown.executor, shown.config.memory_bytes // 3
    store = spill_store_for(executor, budget)
    lists = [log.keep(partial(_read, form, log is clicked, store)) for log in (shown, clicked)]
    events = PartitionedLog.collect(executor, budget, [*lists.pop(0), *lists.pop(0)])[0]
    clicks, impressions = events.clicked_rows, events.rows - events.clicked_rows
    if not impressions:
        raise shown.no_rows()
    start, end = _covered_from(events, window), np.inf if complete else _covered_until(events)
    click_share, time_share = [min(_MOST_SAMPLED / max(count, 1), 1.0) for count in (clicks, impressions)]
    count = events.bucket_count(copies=2)
    buckets, store = events.buckets(partial(_bucket_of, count), count), spill_store_for(executor, budget)
    join = partial(_join_bucket, window, horizons, (start, end), click_share, time_share, store)
    marked, parts = PartitionedLog.collect(
        executor, budget, [executor.submit(join, buckets.pop()) for _ in range(len(buckets))]
    )
    joined = _summed(parts)
    _check_matches(joined, clicks, form.key)
    return joined, sorted_by(_row_of, marked) if marked.rows else marked


def _covered_from(events: PartitionedLog, window: float) -> float:
    """The start of the clicks, if it is far too late for chance."""
    first_click = -end_of(-np.concatenate(list(events.each(_first_clicks))))
    after = sum(events.each(partial(_impressions_after, first_click - window)))
    before = events.rows - events.clicked_rows - after
    if before * events.clicked_rows <= _MISSED_CLICKS * after or not after:
        return -np.inf
    progress.note(f"The clicks start at {spell(first_click, 'UTC')}, so the earlier impressions are withheld.")
    return first_click


def _covered_until(events: PartitionedLog) -> float:
    """The end of the logs, or that of the clicks if they stop far too early for chance."""
    end, last_click = (end_of(np.concatenate(times)) for times in zip(*events.each(_last_times), strict=True))
    after = sum(events.each(partial(_impressions_after, last_click)))
    before = events.rows - events.clicked_rows - after
    if after * events.clicked_rows <= _MISSED_CLICKS * before or not before:
        return end
    progress.note(f"The clicks end at {spell(last_click, 'UTC')}, so the {after:,} later impressions are withheld.")
    return last_click


def _check_matches(joined: Joined, clicks: int, key: tuple[str, ...]) -> None:
    orphans, advice = joined.counts.orphan_clicks, "Check that both logs spell the key alike, and use the same clock."
    if not len(joined.ages) and orphans >= _TOO_MANY:
        raise InputError(f"None of the {clicks:,} clicks matches an impression by {', '.join(key)} and time. {advice}")
    if len(joined.ages) >= _TOO_MANY and (shortest := joined.first_delays.min()) > joined.window:
        raise InputError(
            f"No click comes within the window: the quickest takes {spell_duration(round(shortest))}. "
            "Check that both logs use the same clock and time zone, or lengthen --window."
        )
    if orphans >= max(_TOO_MANY, clicks / 10):
        progress.note(f"{orphans:,} of {clicks:,} clicks match no impression by {', '.join(key)} and time. {advice}")


def _read(form: EventFormat, are_clicks: bool, store: SpillStore, log: Log) -> TaskOutput:
    def convert(chunk: Chunk) -> Batch:
        contents = np.zeros(chunk.rows, np.uint64) if are_clicks else form.contents(chunk)
        events = bare_events(form.times(chunk), form.slots(chunk))
        events.passthrough = {} if form.timezone == "UTC" else {REPEATED: repeated_by(form, chunk, events.time)}
        return replace(events, keys=np.stack([form.keys(chunk), contents]), clicks=events.clicks + are_clicks)

    chunks = progress.counting(log.chunks([*form.key, *form.time]), "Reading")
    return partitioned(parallel.in_order(convert, chunks, log.config.threads), store), None


def _last_times(batches: Batches) -> list[F64]:
    """Of all events, and of clicks."""
    sides = zip(*((batch.time, batch.time[batch.clicks > 0]) for batch in batches), strict=True)
    return [np.sort(np.concatenate(times))[-SHORT_RUN - 1 :].copy() for times in sides]


def _first_clicks(batches: Batches) -> F64:
    return np.sort(np.concatenate([batch.time[batch.clicks > 0] for batch in batches]))[: SHORT_RUN + 1].copy()


def _impressions_after(time: float, batches: Batches) -> int:
    return sum(int(np.count_nonzero((batch.time > time) & (batch.clicks == 0))) for batch in batches)


def _bucket_of(count: int, events: Batch) -> Array:
    return np.asarray((events.keys[0] >> np.uint64(1)) % np.uint64(count), np.uint16 if count < 2**16 else np.int64)


def _row_of(marked: Batch) -> F64:
    return marked.passthrough["row"].astype(np.float64)


def _join_bucket(
    window: float,
    horizons: tuple[float, float],
    covered: tuple[float, float],
    click_share: float,
    time_share: float,
    store: SpillStore,
    bucket: list[Partition],
) -> TaskOutput:
    events, (start, end) = with_clicks_after_impressions(whole(bucket)), covered
    early = (events.time < start) & (events.clicks == 0) & (events.slot != NO_IMPRESSION)
    events = replace(events, slot=np.where(early, NO_IMPRESSION, events.slot))
    hash_queue = HashQueue.empty(window, horizons[1], capacity=len(events))
    hash_queue.recurs_after = max(horizons[0], window)
    delays, (clicked_at, first_delays) = _run(hash_queue, events, end)
    is_impression = events.clicks == 0
    rows = np.flatnonzero(is_impression & ~np.isnan(delays))
    marks = {"row": events.serial[rows], "delay": delays[rows], "age": end - events.time[rows]}
    marked = replace(bare_events(np.zeros(len(rows))), passthrough=marks)
    kept = uniform(first_delays.view(np.int64) ^ clicked_at.view(np.int64), "coverage", 0) < click_share
    times = events.time[is_impression & (uniform(events.serial, "times", 0) < time_share)]
    firsts = end - clicked_at[kept], first_delays[kept]
    withheld = hash_queue.waiting + int(early.sum())
    joined = Joined(window, hash_queue.horizon, hash_queue.counts, withheld, *firsts, times, time_share)
    return partitioned([marked], store), joined


def _run(hash_queue: HashQueue, events: Batch, end: float) -> tuple[F64, list[F64]]:
    """Each event's delay, however late, or NaN or WITHHELD; and the impression times and delays of first clicks."""
    (keys, contents), time, slots = events.keys, events.time, events.slot
    order = np.argsort(time, kind="stable")
    is_click = events.clicks[order] > 0
    shown, clicks = order[~is_click & (slots[order] != NO_IMPRESSION)], order[is_click]
    steps = np.append(np.unique(time[shown[_STEP_ROWS::_STEP_ROWS]].clip(max=end)), np.inf)
    cuts = (np.split(rows, np.searchsorted(time[rows], steps[:-1])) for rows in (shown, clicks))
    accepted, left, firsts, orphans = [], [], [], Clicks.none()
    for now, rows, due in zip(steps, *cuts, strict=True):
        at = time[rows]
        accepted.append(rows[hash_queue.add_impressions(keys[rows], contents[rows], at, slots[rows], at)])
        hash_queue.require_distinct_keys()
        found = hash_queue.add_clicks(Clicks(keys[due], time[due], slots[due], np.full(len(due), np.nan)), now)
        firsts.append((found.firsts.time - found.delays, found.delays))
        orphans = orphans.joined(found.orphans)
        left.append(hash_queue.release(min(now, np.nextafter(end, np.inf)))[1])
    hash_queue.explain(orphans)
    shown_in, delays = np.concatenate(left), hash_queue.queue.delay[: hash_queue.released]
    by_row = np.full(len(events), WITHHELD)
    by_row[np.concatenate(accepted)[: len(delays)]] = np.where(shown_in == UNCONFIRMED, WITHHELD, delays)
    return by_row, [np.concatenate(arrays) for arrays in zip(*firsts, strict=True)]


def _summed(parts: list[Joined]) -> Joined:
    counts = Counts.total(part.counts for part in parts)
    ages, delays, times = map(
        np.concatenate, zip(*((p.ages, p.first_delays, p.some_times) for p in parts), strict=True)
    )
    withheld = sum(part.withheld for part in parts)
    return replace(parts[0], counts=counts, withheld=withheld, ages=ages, first_delays=delays, some_times=times)

"""Joined rows as messages: what joiners send, and how the one trainer takes each of them once.

A joiner that takes over a partition may send some rows again. It cuts the partition into the same steps as the
last one did, so a row's step and its place in it tell whether it is new.
"""

from collections.abc import Callable

import msgspec
import numpy as np

from clickleaf.data.log import COVERAGE
from clickleaf.data.outcomes.delays import LEAST_COVERAGE
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.numbers import optional_numbers
from clickleaf.join.event_format import HEARTBEAT, NO_IMPRESSION, SHORT_RUN, UNCONFIRMED
from clickleaf.join.events import ParsedImpressions, RawImpressions
from clickleaf.join.windowed import Released, SizedRows, WindowedJoin
from clickleaf.runtime.arrays import F64, Bools
from clickleaf.runtime.errors import InputError

_STAMPS = ("joined.partition", "joined.at", "joined.row")
_encode = msgspec.json.Encoder().encode


def messages_of(released: Released[RawImpressions] | None, now: float, coverages: F64, partition: int) -> list[bytes]:
    """Each impression with its label. Heartbeats follow, so that the trainer need not wait for the next step."""
    messages = []
    rows = (
        zip(
            released.impressions.message,
            *(a.tolist() for a in (released.delays, released.slots, coverages)),
            strict=True,
        )
        if released
        else ()
    )
    for row, (message, delay, slot, coverage) in enumerate(rows):
        if slot != UNCONFIRMED:
            stamp = {"partition": partition, "at": now, "row": row, "slot": slot}
            label = {"click": int(delay == delay), "click_delay": delay, COVERAGE: coverage, "joined": stamp}
            messages.append(message.rstrip()[:-1] + b"," + _encode(label)[1:])
    return messages + [_encode({HEARTBEAT: now})] * SHORT_RUN


def label(impressions: ParsedImpressions, chunk: Chunk, window: float) -> None:
    """Fill in what a joiner added to these impressions, and when it let go of each."""
    clicked, slot, at = (optional_numbers(chunk, name) for name in ("click", "joined.slot", "joined.at"))
    beat = impressions.slot == NO_IMPRESSION
    if not (labelled := beat | (clicked == 0) | (clicked == 1)).all():
        raise InputError(f"{chunk.locate(int(labelled.argmin()))}: a joined row needs a 'click' of 0 or 1.")
    impressions.delay, impressions.coverage = np.where(clicked == 1, 0.0, np.nan), optional_numbers(chunk, COVERAGE)
    impressions.slot = np.where(np.isnan(slot), impressions.slot, slot)
    impressions.due = np.where(
        np.isnan(at), impressions.time + window * ~beat, at - 1e-3
    )  # within the step ending there


def unseen(chunk: Chunk, last_seen: dict[int, tuple[float, int]]) -> Bools:
    """Which rows come after all that their partition has sent. `last_seen` is brought up to date."""
    partitions, steps, rows = (optional_numbers(chunk, name) for name in _STAMPS)
    new, stamped = np.ones(len(steps), bool), ~np.isnan(partitions + steps + rows)
    for partition in np.unique(partitions[stamped]).astype(int).tolist():
        own, (step, row) = stamped & (partitions == partition), last_seen.get(partition, (-np.inf, 0))
        known, rank = np.unique(np.append(step, steps[own]), return_inverse=True)
        places = (rank << 32) + np.append(row, rows[own]).astype(np.int64)
        furthest = np.maximum.accumulate(places)
        new[own] = places[1:] > furthest[:-1]
        last_seen[partition] = float(known[furthest[-1] >> 32]), int(furthest[-1] & 0xFFFFFFFF)
    return new


def step[Waiting: SizedRows](
    joiner: WindowedJoin[ParsedImpressions, Waiting], now: float, prepare: Callable[[ParsedImpressions], Waiting]
) -> Released[Waiting] | None:
    """In place of the joiner's own. However late a row comes, as after a joiner's death, it is learned."""
    rows, joiner.now = joiner.impressions.take(now), now
    learned = joiner.hash_queue.forgotten_until or -np.inf
    if not rows or not (rows := rows.take((rows.slot != NO_IMPRESSION) & (rows.time > learned))):
        return None
    assert rows.delay is not None and rows.coverage is not None
    joiner.counts.impressions += len(rows)
    joiner.counts.positives += int((rows.delay == 0).sum())
    rows.rows.coverages = np.nan_to_num(rows.coverage, nan=1.0).clip(LEAST_COVERAGE, 1)
    joiner.coverage = float(rows.rows.coverages.mean())
    return Released(prepare(rows), rows.delay, rows.slot, rows.key, np.full(len(rows), np.nan))

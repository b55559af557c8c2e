"""Joined rows as messages: what joiners send, and how the one trainer takes each of them once.

A joiner that takes over a partition may send some rows again. It cuts the partition into the same steps as the
last one did, so a row's step and its place in it tell whether it is new.
"""

import msgspec
import numpy as np

from clickleaf.arrays import Array, Bools
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Chunk
from clickleaf.data.log import COVERAGE
from clickleaf.data.numbers import optional_numbers
from clickleaf.errors import InputError
from clickleaf.stream.events import FEW_WITNESSES, HEARTBEAT, NO_IMPRESSION, UNCONFIRMED
from clickleaf.stream.joining import Joining, Released

MESSAGE = "message"
"""The note that holds an impression as it came, in JSON."""

_STAMPS = ("joined.partition", "joined.at", "joined.row")
_encode = msgspec.json.Encoder().encode


def messages_of(released: Released | None, joining: Joining, partition: int) -> list[bytes]:
    """Each impression with its label. Heartbeats follow, so that the trainer need not wait for the next step."""
    assert joining.now is not None
    now, messages = joining.now, []
    rows = (
        zip(released.rows.notes[MESSAGE], released.delays.tolist(), released.slots.tolist(), strict=True)
        if released
        else ()
    )
    for row, (message, delay, slot) in enumerate(rows):
        if slot != UNCONFIRMED:
            stamp = {"partition": partition, "at": now, "row": row, "slot": slot}
            label = {"click": int(delay == delay), "click_delay": delay, COVERAGE: joining.coverage, "joined": stamp}
            messages.append(message.rstrip()[:-1] + b"," + _encode(label)[1:])
    return messages + [_encode({HEARTBEAT: now})] * FEW_WITNESSES


def label(batch: Batch, chunk: Chunk, window: float) -> None:
    """Note what a joiner added to these impressions, and when each was let go of."""
    found = {name: optional_numbers(chunk, name) for name in (*_STAMPS, COVERAGE)}
    clicked, slot = optional_numbers(chunk, "click"), optional_numbers(chunk, "joined.slot")
    beat, at = batch.notes["slot"] == NO_IMPRESSION, found["joined.at"]
    if not (labelled := beat | (clicked == 0) | (clicked == 1)).all():
        raise InputError(f"{chunk.locate(int(labelled.argmin()))}: a joined row needs a 'click' of 0 or 1.")
    batch.notes |= found | {
        "delay": np.where(clicked == 1, 0.0, np.nan),
        "slot": np.where(np.isnan(slot), batch.notes["slot"], slot),
        "arrival": np.where(np.isnan(at), batch.time + window * ~beat, at - 1e-3),  # within the step that ends there
    }


def unseen(notes: dict[str, Array], last_seen: dict[int, tuple[float, int]]) -> Bools:
    """Which rows come after all that their partition has sent. `last_seen` is brought up to date."""
    partitions, steps, rows = (notes[name] for name in _STAMPS)
    new, stamped = np.ones(len(steps), bool), ~np.isnan(partitions + steps + rows)
    for partition in np.unique(partitions[stamped]).astype(int).tolist():
        own, (step, row) = stamped & (partitions == partition), last_seen.get(partition, (-np.inf, 0))
        known, rank = np.unique(np.append(step, steps[own]), return_inverse=True)
        places = (rank << 32) + np.append(row, rows[own]).astype(np.int64)
        furthest = np.maximum.accumulate(places)
        new[own] = places[1:] > furthest[:-1]
        last_seen[partition] = float(known[furthest[-1] >> 32]), int(furthest[-1] & 0xFFFFFFFF)
    return new


def take(joining: Joining, now: float) -> Released | None:
    """In place of `Joining.join`. However late a row comes, as after a joiner's death, it is learned."""
    events, joining.now = joining.impressions.take(now), now
    if not events or not len(events := events.take(events.notes["slot"] != NO_IMPRESSION)):
        return None
    delays, slots, counts = events.notes["delay"], events.notes["slot"], joining.joiner.counts
    counts.impressions, counts.positives = counts.impressions + len(events), counts.positives + int((delays == 0).sum())
    joining.coverage = float(np.nan_to_num(events.notes[COVERAGE], nan=1.0).clip(1e-3, 1).mean())
    return Released(joining.read(events), delays, slots)

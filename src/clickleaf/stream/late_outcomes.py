"""Outcomes that come after their window, as corrections: rows that are logged and learned like any other.

A row is learned at its window for the share of outcomes that come by then. The rest of its weight as a negative is a
correction, due at an age that is drawn from its own delays. A late outcome is another, with no weight as a negative.
So at any time, what has been learned is what was to be expected so far, and in the end every row counts exactly once.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, repeat
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.data.hashing import uniform
from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.outcomes.segments import segment_codes
from clickleaf.join.hash_queue import Clicks
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import U64
from clickleaf.stream.row_bytes import Layout, recast
from clickleaf.stream.scored_rows import ScoredRows, score_rows
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.state.open_rows import OpenRow, OpenRows, as_system_errors
from clickleaf.stream.waiting import Joiner

DISK_SHARE = 1 / 2
_TIDYING_SECONDS = 3600.0


class _Correction(NamedTuple):
    row: OpenRow
    time: float
    positive: bool
    value: float


class LateOutcomes(msgspec.Struct):
    rows: int = 0
    outcomes: int = 0
    layouts: list[Layout] = []
    """One for each model whose columns some open rows have."""
    due_until: float | None = None
    dropped_until: float | None = None
    """Rows up to this time were closed early, for want of room."""
    tidied_at: float = 0.0
    size: int = 0

    @contextmanager
    def _stored(self, folder: StateFolder) -> Iterator[OpenRows]:
        with as_system_errors(folder.open_rows_path):
            yield folder.open_rows(self.rows, self.outcomes)

    def step(
        self,
        model: ClickModel,
        released: tuple[ScoredRows, U64] | None,
        delays: Delays | None,
        joiner: Joiner,
        folder: StateFolder,
    ) -> tuple[ScoredRows | None, Clicks]:
        """Open the released rows, which come with their keys. Returns the corrections that are due, and all late
        outcomes, also those of rows that are closed. A damaged file costs the rows that were open."""
        now, settings = joiner.now or 0.0, joiner.settings
        try:
            with self._stored(folder) as stored:
                if released:
                    self._open(model, *released, delays, stored)
                found, late = self._match(joiner, stored)
                due = stored.due(-np.inf if self.due_until is None else self.due_until, now)
                self.due_until, self.size = max(now, self.due_until or now), stored.size
                if now > self.tidied_at + _TIDYING_SECONDS or self.size > settings.disk_bytes * DISK_SHARE:
                    # They stay past the horizon, so that an outcome that is too late can be told from an orphan.
                    reached = stored.drop(now - 2 * settings.horizon, settings.disk_bytes * DISK_SHARE)
                    self.tidied_at, self.dropped_until = now, reached or self.dropped_until
        except sqlite3.DatabaseError:
            folder.discard_open_rows()
            self.dropped_until = now
            return None, Clicks.none()
        found += [_Correction(row, row.due or now, False, np.nan) for row in due]
        return self._scored(model, found, now, settings.window, settings.interval) if found else None, late

    def _open(self, model: ClickModel, scored: ScoredRows, keys: U64, delays: Delays | None, stored: OpenRows) -> None:
        rows, layout = scored.rows, Layout(model.schema, len(scored.rows.history))
        if not self.layouts or not _alike(self.layouts[-1], layout):
            self.layouts.append(layout)
        scored.number, scored.row_time = self.rows + np.arange(len(rows)), np.full(len(rows), np.nan)
        due = np.full(len(rows), np.nan)  # SQLite stores that as null
        if delays:
            shares = rows.coverage + (1 - rows.coverage) * uniform(keys.view(np.int64), "due", 0)
            due = np.maximum(
                rows.time + delays.quantiles(segment_codes(rows), shares), (self.due_until or -np.inf) + 1e-3
            )
        columns = (array.tolist() for array in (scored.number, keys.view(np.int64), rows.time, due))
        stored.add(zip(*columns, repeat(len(self.layouts) - 1), layout.pack(rows, scored.served), strict=False))
        self.rows += len(rows)
        for number in scored.number[rows.clicks > 0].tolist():
            self.outcomes += stored.add_outcome(self.outcomes, number)

    def _match(self, joiner: Joiner, stored: OpenRows) -> tuple[list[_Correction], Clicks]:
        """The joiner's late clicks, and those that it still takes for early as it has forgotten their impression."""
        queue, counts, known = joiner.hash_queue, joiner.counts, len(joiner.late.keys)
        clicks, found = joiner.late.joined(queue.early), []
        taken = np.zeros(len(clicks.keys), bool)
        events = zip(clicks.keys.view(np.int64).tolist(), clicks.time.tolist(), clicks.values.tolist(), strict=True)
        counts.late_clicks -= known
        for place, (key, time, value) in enumerate(events):
            if not np.isnan(clicks.slots[place]) or (row := stored.find(key, time + queue.window)) is None:
                counts.unshown_clicks += place < known
            elif time - row.time > joiner.settings.horizon:
                taken[place], counts.orphan_clicks, counts.expired_clicks = (
                    True,
                    counts.orphan_clicks + 1,
                    counts.expired_clicks + 1,
                )
            elif stored.add_outcome(self.outcomes, row.number):
                taken[place] = True
                self.outcomes, counts.late_clicks = self.outcomes + 1, counts.late_clicks + 1
                found.append(_Correction(row, time, True, value))
            else:
                taken[place], counts.duplicate_clicks = True, counts.duplicate_clicks + 1
        queue.early = queue.early.take(~taken[known:])
        return found, clicks.take(np.isnan(clicks.slots))

    def _scored(
        self, model: ClickModel, found: list[_Correction], now: float, window: float, interval: float
    ) -> ScoredRows:
        """Each is dated a window before it came, like the rows that are released beside it."""
        parts = []
        for number, group in groupby(sorted(found, key=lambda c: (c.row.layout, c.time)), lambda c: c.row.layout):
            stored, *figures = zip(*group, strict=True)
            (moments, positive, values), layout = map(np.array, figures), self.layouts[number]
            rows, served = layout.unpack([row.features for row in stored], np.array([row.time for row in stored]))
            rest = 1 - rows.coverage
            if not _alike(layout, Layout(model.schema, layout.readings)):
                rows = recast(rows, layout.schema, model.schema)
            scored = score_rows(model, rows, served)
            scored.number, scored.row_time = np.array([row.number for row in stored]), rows.time
            scored.rows = replace(
                scored.rows,
                time=moments.clip(now - interval, now - 1e-3) - window,
                clicks=rows.trials * positive,
                coverages=rest * ~positive,
                delays=np.where(positive, moments - rows.time, np.nan),
                values=values,
            )
            parts.append(scored.take(rows.trials > 0))
        return ScoredRows.concatenate(parts)


def _alike(old: Layout, new: Layout) -> bool:
    names = [[(c.name, c.kind, c.seed, c.length) for c in layout.schema.columns] for layout in (old, new)]
    return old.readings == new.readings and (old.schema is new.schema or names[0] == names[1])

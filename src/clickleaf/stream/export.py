"""Joined rows with their raw fields, as a log that `train` and `evaluate` take."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.data.batch import at_least
from clickleaf.data.inference import OWN_COLUMNS, POSITION
from clickleaf.data.log import COVERAGE
from clickleaf.data.outcomes.segments import segment_codes
from clickleaf.data.parsing.arrow import from_numpy, nulls
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.writers import write_tables
from clickleaf.join.event_format import REQUEST, TIME
from clickleaf.join.events import LOGGED_P
from clickleaf.metrics import sigmoid
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike, check_output
from clickleaf.stream.guard.timeline import Timeline
from clickleaf.stream.loop import Loop
from clickleaf.stream.raw_log import common_schema, conformed
from clickleaf.stream.scored_rows import ScoredRows
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.trainer import rows_of

_KEPT = {REQUEST, LOGGED_P, "model_version", "propensity", "shadow_p"}
_PIECE_ROWS = 8192


class ExportCounts(msgspec.Struct):
    rows: int = 0
    clicks: int = 0
    set_aside: int = 0
    outside_period: int = 0
    expired: int = 0
    """No longer in the joined log, or without their raw fields. All but `clicks` add up to the status's impressions."""


@dataclass
class JoinedLog:
    loop: Loop
    folder: StateFolder

    def tables(
        self, since: float = -np.inf, until: float = np.inf, first_row: int = 0, counts: ExportCounts | None = None
    ) -> Iterator[tuple[pa.Table, ScoredRows]]:
        """The rows that were not set aside, a few at a time, each time also as the stream had them."""
        counts = counts or ExportCounts()
        for scored in self._wanted(since, until, first_row, counts):
            assert scored.origin is not None
            fields, kept = self.loop.raw.fields_of(scored.origin, self.folder)
            if len(scored := scored.take(kept)):
                counts.rows, counts.clicks = counts.rows + len(scored), counts.clicks + int(scored.rows.clicks.sum())
                yield self._labelled(fields, scored), scored

    def _logged(self, first_row: int) -> Iterator[tuple[Timeline, ScoredRows]]:
        loop = self.loop
        stored = [(file.rows, rows_of([file], self.folder)) for file in loop.trainer.log_files if file.rows > first_row]
        latest = map(ScoredRows.without_leaves, loop.trainer.unwritten + loop.held)
        for last_row, parts in [*stored, (np.inf, latest)]:
            timeline = next((era.timeline for era in loop.eras if last_row <= era.until_row), loop.timeline)
            yield from ((timeline, scored) for scored in at_least(_PIECE_ROWS, parts))

    def _wanted(self, since: float, until: float, first_row: int, counts: ExportCounts) -> Iterator[ScoredRows]:
        loop = self.loop
        late = loop.late_labels(timeline.applied(scored) for timeline, scored in self._logged(first_row))
        unknown = segment_codes(loop.model.schema.blank_batch(np.zeros(1), np.zeros(1))) * 0
        for timeline, scored in self._logged(first_row):
            scored = late(scored, None if timeline is loop.timeline else unknown) if late else scored
            inside = (scored.time >= since) & (scored.time < until)
            aside = inside & (timeline.set_aside(scored.rows) | loop.timeline.excluded(scored.time))
            counts.outside_period += int((~inside).sum())
            counts.set_aside += int(aside.sum())
            yield scored.take(inside & ~aside)

    def _labelled(self, fields: pa.Table, scored: ScoredRows) -> pa.Table:
        rows, config, form = scored.rows, self.loop.model.config, self.loop.joiner.form
        added = dict.fromkeys(("click", config.label or "click"), from_numpy((rows.clicks > 0).astype(np.int8)))
        added |= dict.fromkeys((TIME, config.time or TIME), _moments(rows.time))
        if config.label_time and rows.delays is not None:
            added[config.label_time] = _moments(rows.time + rows.delays)
        if config.value and rows.values is not None:
            added[config.value] = from_numpy(rows.values, np.isnan(rows.values))
        added[COVERAGE] = from_numpy(np.full(len(rows), rows.coverage))
        dropped = (OWN_COLUMNS - _KEPT) | set(map(fold, (*added, *(form.time if form else ()))))
        columns = {name: fields[name].combine_chunks() for name in fields.column_names if fold(name) not in dropped}
        assert scored.shown_at is not None
        slots = np.where(np.isnan(rows.slot), scored.shown_at, rows.slot)
        for name in (POSITION, config.position or POSITION):  # a feature of that name stays as it was sent
            if name not in columns or (name not in self.loop.model.schema.seeds and not np.isnan(slots).any()):
                columns[name] = from_numpy(np.nan_to_num(slots).astype(np.int64), np.isnan(slots))
        if LOGGED_P not in columns or nulls(columns[LOGGED_P]).any():
            columns[LOGGED_P] = from_numpy(sigmoid(scored.served))
        absent = {"model_version": pa.nulls(len(rows), pa.string()), "propensity": pa.nulls(len(rows), pa.float64())}
        return pa.table(columns | added | {name: array for name, array in absent.items() if name not in columns})


def _moments(times: F64) -> pa.Array:
    microseconds = np.round(np.nan_to_num(times) * 1e6).astype(np.int64)
    return from_numpy(microseconds, np.isnan(times)).cast(pa.timestamp("us", "UTC"))


def export(state: PathLike, out: PathLike, since: float | None = None, until: float | None = None) -> ExportCounts:
    """As of the last checkpoint. It takes no lock, so the stream may be running."""
    folder, period = StateFolder(state), (-np.inf if since is None else since, np.inf if until is None else until)
    if not folder.checkpoint.exists():
        raise InputError(f"{state} holds no stream's state.")
    check_output(out, map(str, (folder.checkpoint, folder.model, folder.status, folder.dead_letters)))
    log, counts = JoinedLog(folder.read_checkpoint(Loop), folder), ExportCounts()
    schemas = {table.schema: None for table, _ in log.tables(*period)}
    if not schemas:
        within = " in that period" * (period != (-np.inf, np.inf))
        raise InputError(f"{state} has no joined rows{within} that are not set aside and still have their fields.")
    schema = common_schema(list(schemas))
    write_tables((conformed(table, schema) for table, _ in log.tables(*period, counts=counts)), out, private=True)
    counts.expired = log.loop.joiner.counts.impressions - counts.rows - counts.set_aside - counts.outside_period
    return counts

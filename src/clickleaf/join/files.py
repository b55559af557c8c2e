"""The joiner on finished files, sorted or not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf.cluster.executor import Cluster, ClusterError
from clickleaf.config.durations import seconds
from clickleaf.config.streaming import SLOW_HORIZON, StreamSettings
from clickleaf.config.training import configure
from clickleaf.data.log import COVERAGE, Log
from clickleaf.data.outcomes.delays import Delays, Outcomes
from clickleaf.data.parsing.arrow import from_numpy
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.readers import paths
from clickleaf.data.source import Data
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.data.writers import write_tables
from clickleaf.join.buckets import WITHHELD, Joined, join_logs
from clickleaf.join.coverage import overall_coverage
from clickleaf.join.event_format import REQUEST, TIME, EventFormat, default_key, has_events
from clickleaf.join.hash_queue import Counts
from clickleaf.join.raw_segments import RawSegments
from clickleaf.runtime import parallel, progress, stores
from clickleaf.runtime.arrays import F64, U32
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike, absolute, check_output

_ADDED = ("click", "click_delay", COVERAGE)
_MOST_OUTCOMES, _RECURRENCE = 200_000, 86_400.0


class JoinReport(Counts):
    withheld: int = 0
    """Impressions whose window the clicks' log does not cover."""
    click_coverage: float = 1.0
    coverage_by_window: dict[str, float] = {}
    too_short: bool = False
    """Clicks were still coming at the greatest age that the logs show."""


def join(impressions: Data, clicks: Data, window: str, out: PathLike, **options: Any) -> JoinReport:
    """Write each impression once, in input order, with `click`, `click_delay` and `click_coverage`.

    `options` are those of `clickleaf join`.
    """
    check_output(out)
    with _job(impressions, clicks, window, **options) as job:
        check_output(out, [*job.shown.files, *job.clicked.files])
        joined, written = job.shown.executor.delegate(job.write, absolute(out))
    if written != job.fingerprint(absolute(out)):
        raise ClusterError(f"A worker wrote {out} on its own disk. Name a URL, or a folder that all machines share.")
    delays = joined.delays(joined.window)
    if too_short := bool(delays and delays.open_ended):
        progress.note("The logs are too short to show where the delays end, so the true coverage is lower.")
    if expired := joined.counts.expired_clicks:
        progress.note(f"{expired:,} clicks came later than --horizon, and do not count.")
    figures = joined.withheld, overall_coverage(delays), joined.coverage_by_window(), too_short
    return JoinReport(*msgspec.structs.astuple(joined.counts), *figures)  # type: ignore[call-arg]


def survey(impressions: Data, clicks: Data, window: str, **options: Any) -> Joined:
    """`join` without writing the rows."""
    with _job(impressions, clicks, window, **options) as job:
        return job.shown.executor.delegate(job.survey)


@dataclass(frozen=True)
class _Job:
    shown: Log
    clicked: Log
    form: EventFormat
    window: float
    horizons: tuple[float, float]
    complete: bool
    columns: dict[str, pa.DataType]
    segments: RawSegments

    def _run(self) -> tuple[Joined, PartitionedLog]:
        return join_logs(self.shown, self.clicked, self.form, self.window, self.horizons, self.complete)

    def survey(self) -> Joined:
        return replace(self._run()[0], columns=len(self.columns))

    def write(self, out: str) -> tuple[Joined, str | None]:
        joined, marked = self._run()
        threads = 1 if self.shown.executor.remote else self.shown.config.threads
        tables = parallel.ahead(self._labelled(marked, self._delays(joined, marked)), threads)
        write_tables(progress.counting(tables, "Writing"), out)
        return joined, self.fingerprint(out)

    def fingerprint(self, out: str) -> str | None:
        """By which the client knows that it sees the file that a worker wrote."""
        return paths.fingerprint(out) if self.shown.executor.remote and stores.is_file(out) else None

    def _tables(self) -> Iterator[pa.Table]:
        return self.shown.stream(_own_columns, self.columns, [*self.form.key, *self.form.time])

    def _codes(self, table: pa.Table) -> U32:
        return self.segments.codes(dict(zip(table.column_names, table.columns, strict=True)), len(table))

    def _delays(self, joined: Joined, marked: PartitionedLog) -> Delays | None:
        """Where any click is late, it takes another reading of the impressions to see whose are."""
        if (overall := joined.delays(self.window)) is None:
            return None
        marks, parts, step = _Marks(marked), [], marked.rows // _MOST_OUTCOMES + 1
        for table in self._tables():
            delays, ages = marks.next_rows(len(table))
            rows = np.flatnonzero(delays >= 0)[::step]
            parts.append((self._codes(table.take(from_numpy(rows))), delays[rows], ages[rows]))
        outcomes = Outcomes._make(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
        fitted = Delays.fit(outcomes, self.window, joined.horizon)
        return fitted if fitted and fitted.by_segment else overall

    def _labelled(self, marked: PartitionedLog, known: Delays | None) -> Iterator[pa.Table]:
        marks, overall = _Marks(marked), 1.0 if known and known.by_segment else overall_coverage(known)
        for table in self._tables():
            delays = marks.next_rows(len(table))[0]
            missed, covered = ~(delays <= self.window), np.full(len(table), overall)
            if known and known.by_segment:
                covered = known.coverage(self._codes(table), self.window)
            labels = from_numpy((~missed).astype(np.int8)), from_numpy(delays, missed), from_numpy(covered)
            table = pa.Table.from_arrays([*table.columns, *labels], [*table.column_names, *_ADDED])
            yield table.filter(from_numpy(delays != WITHHELD)) if (delays == WITHHELD).any() else table


@contextmanager
def _job(
    impressions: Data,
    clicks: Data,
    window: str,
    *,
    key: Sequence[str] = (),
    time: str | None = None,
    complete: bool = False,
    horizon: str | None = None,
    cluster: Cluster = None,
    **reading: Any,
) -> Iterator[_Job]:
    config = configure(**reading)
    settings = StreamSettings.of(config, window=window, key=key, time=time, horizon=horizon)
    key, time = settings.key, settings.time or TIME
    shown, clicked = Log(impressions, config), Log(clicks, config)
    if shown.has_pipe:
        raise InputError("Impressions are read twice, so they cannot come from a pipe. Use `clickleaf stream`.")
    shown = shown.as_it_stands()
    names = [*(key or [REQUEST]), time]
    sample = shown.sample(names)
    key = key or default_key([*list(filter(has_events, sample))[:1], *clicked.sample(names)[:1]])
    form = EventFormat(key, (time,), config.timezone, config.time_format)
    found = ((name, array.type) for chunk in sample for name, array in chunk.columns.items())
    columns = {name: kind for name, kind in found if fold(name) not in _ADDED and kind != pa.null()}
    first = next(filter(has_events, sample), None)
    segments = RawSegments.of({n: a for n, a in first.columns.items() if n in columns} if first else {}, [key[0], time])
    horizons = (settings.horizon,) * 2 if horizon else (_RECURRENCE, seconds(SLOW_HORIZON))
    del sample, first
    with shown.on(cluster) as shown:
        yield _Job(shown, clicked.over(shown.executor), form, settings.window, horizons, complete, columns, segments)


def _own_columns(log: Log, columns: dict[str, pa.DataType], names: list[str]) -> Iterator[pa.Table]:
    for chunk in log.chunks(names):
        present = (name for name, array in chunk.columns.items() if array.null_count < chunk.rows)
        if added := [name for name in present if name not in columns and fold(name) not in _ADDED]:
            raise InputError(f"{chunk.source} gains the column {added[0]!r} partway. Join its periods separately.")
        arrays = (chunk.columns[n] if n in chunk.columns else pa.nulls(chunk.rows, kind) for n, kind in columns.items())
        yield pa.Table.from_arrays(list(arrays), list(columns))


class _Marks:
    """The delays and ages of a log's rows, from those that have them."""

    def __init__(self, marked: PartitionedLog) -> None:
        self._batches, self._first = iter(marked), 0
        self._rows, self._marks = np.empty(0, np.int64), np.empty((2, 0))

    def next_rows(self, count: int) -> F64:
        stop = self._first + count
        while not (self._rows[-1:] >= stop).any() and (batch := next(self._batches, None)):
            self._rows = np.concatenate([self._rows, batch.passthrough["row"]])
            self._marks = np.hstack([self._marks, [batch.passthrough["delay"], batch.passthrough["age"]]])
        cut, marks = np.searchsorted(self._rows, stop), np.full((2, count), np.nan)
        marks[:, self._rows[:cut] - self._first] = self._marks[:, :cut]
        self._rows, self._marks, self._first = self._rows[cut:], self._marks[:, cut:], stop
        return marks

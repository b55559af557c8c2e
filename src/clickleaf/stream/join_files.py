"""The joiner on finished files, sorted or not."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf import parallel, progress
from clickleaf.arrays import F64, U64, Array
from clickleaf.config import Config, seconds, spell_duration
from clickleaf.data import paths
from clickleaf.data.chunk import Chunk, fold
from clickleaf.data.log import COVERAGE, Data, Log
from clickleaf.data.writers import write_tables
from clickleaf.errors import InputError
from clickleaf.files import PathLike, check_output
from clickleaf.stream.coverage import coverage
from clickleaf.stream.events import NO_IMPRESSION, REQUEST, TIME, UNCONFIRMED, EventFormat, default_key, end_of
from clickleaf.stream.joiner import Counts, Joiner

_WINDOWS = (10, 30, 60, 300, 600, 1800, 3600, 4 * 3600, 12 * 3600)
_TOO_MANY_ORPHANS = 100
_STEP_ROWS = 65_536
_ADDED = ("click", "click_delay", COVERAGE)


class JoinReport(Counts):
    withheld: int = 0
    """Impressions whose window runs past the end of the logs."""
    click_coverage: float = 1.0
    coverage_by_window: dict[str, float] = {}


class Joined:
    """The join itself, which holds some 70 bytes for each impression and none of its features."""

    def __init__(
        self,
        impressions: Data,
        clicks: Data,
        window: str,
        *,
        key: Sequence[str] = (),
        time: str = TIME,
        complete: bool = False,
        horizon: str = "1d",
        timezone: str = "UTC",
        time_format: str | None = None,
    ) -> None:
        self.log, click_log = (Log(data, Config(timezone=timezone)) for data in (impressions, clicks))
        self.files, self._names = [*self.log.files, *click_log.files], [*(key or [REQUEST]), time]
        if not all(map(paths.is_replayable, self.log.files)):
            raise InputError("Impressions are read twice, so they cannot come from a pipe. Use `clickleaf stream`.")
        samples = [chunk for log in (self.log, click_log) for chunk in log.sample(self._names)[:1]]
        form = EventFormat(tuple(key) or default_key(samples), (time,), timezone, time_format)
        self.joiner = Joiner.empty(seconds(window), seconds(horizon))
        self.shown, clicked = _read(self.log, form, impressions=True), _read(click_log, form, impressions=False)
        if not len(self.shown.keys):
            raise InputError(f"{self.log.name} has no rows.")
        end = np.inf if complete else end_of(np.concatenate([self.shown.times, clicked.times]))
        self._released, self._delays, (clicked_at, self.first_delays) = _run(self.joiner, self.shown, clicked, end)
        self._ages = end - clicked_at
        if not len(clicked_at) and self.joiner.counts.orphan_clicks >= _TOO_MANY_ORPHANS:
            raise InputError(
                f"None of the {len(clicked.keys):,} clicks matches an impression by {', '.join(form.key)} and time. "
                "Check that both logs spell the key alike, and use the same clock."
            )

    def coverage(self, window: float) -> float:
        return coverage(self._ages, self.first_delays, window, self.joiner.horizon)

    def coverage_by_window(self) -> dict[str, float]:
        windows = sorted({self.joiner.window, *(length for length in _WINDOWS if length < self.joiner.horizon)})
        return {spell_duration(length): self.coverage(length) for length in windows}

    def columns(self) -> dict[str, pa.DataType]:
        found = ((name, array.type) for chunk in self.log.sample(self._names) for name, array in chunk.columns.items())
        return {name: kind for name, kind in found if fold(name) not in _ADDED and kind != pa.null()}

    def tables(self) -> Iterator[pa.Table]:
        columns, first, covered = self.columns(), 0, self.coverage(self.joiner.window)
        for chunk in progress.counting(self.log.chunks(self._names), "Writing", len(self._released)):
            present = (name for name, array in chunk.columns.items() if array.null_count < chunk.rows)
            if added := [name for name in present if name not in columns and fold(name) not in _ADDED]:
                raise InputError(f"{chunk.source} gains the column {added[0]!r} partway. Join its periods separately.")
            rows, first = slice(first, first + chunk.rows), first + chunk.rows
            missed = np.isnan(self._delays[rows])
            labels = (~missed).astype(np.int8), pa.array(self._delays[rows], mask=missed), np.full(chunk.rows, covered)
            own = {name: chunk.columns.get(name, pa.nulls(chunk.rows, kind)) for name, kind in columns.items()}
            yield pa.table(own | dict(zip(_ADDED, labels, strict=True))).filter(self._released[rows])


def join(impressions: Data, clicks: Data, window: str, out: PathLike, **options: Any) -> JoinReport:
    """Write each impression once, in input order, with `click`, `click_delay` and `click_coverage`.

    `options` are those of `Joined`.
    """
    check_output(out)
    joined = Joined(impressions, clicks, window, **options)
    check_output(out, joined.files)
    write_tables(joined.tables(), out)
    joiner = joined.joiner
    figures = joiner.waiting, joined.coverage(joiner.window), joined.coverage_by_window()
    return JoinReport(*msgspec.structs.astuple(joiner.counts), *figures)  # type: ignore[call-arg]


class _Events(NamedTuple):
    keys: U64
    times: F64
    slots: F64
    contents: U64


def _read(log: Log, form: EventFormat, impressions: bool) -> _Events:
    def convert(chunk: Chunk) -> _Events:
        contents = form.contents(chunk) if impressions else np.zeros(chunk.rows, np.uint64)
        return _Events(form.keys(chunk), form.times(chunk), form.slots(chunk), contents)

    parts = parallel.in_order(convert, progress.counting(log.chunks([*form.key, *form.time]), "Reading"), None)
    nothing = _Events(np.empty(0, np.uint64), np.empty(0), np.empty(0), np.empty(0, np.uint64))
    return _Events._make(np.concatenate(arrays) for arrays in zip(nothing, *parts, strict=True))


def _run(joiner: Joiner, shown: _Events, clicks: _Events, end: float) -> tuple[Array, F64, list[F64]]:
    """Which rows were released, each row's delay, and the impression times and delays of first clicks."""
    order, click_order = (np.argsort(events.times, kind="stable") for events in (shown, clicks))
    order = order[shown.slots[order] != NO_IMPRESSION]
    steps = np.append(np.unique(shown.times[order[_STEP_ROWS::_STEP_ROWS]].clip(max=end)), np.inf)
    cuts = (np.split(o, np.searchsorted(e.times[o], steps[:-1])) for o, e in ((order, shown), (click_order, clicks)))
    accepted, left, firsts = [], [], []
    for now, rows, due in zip(steps, *cuts, strict=True):
        accepted.append(
            rows[joiner.add_impressions(shown.keys[rows], shown.contents[rows], shown.times[rows], shown.slots[rows])]
        )
        firsts.append(joiner.add_clicks(clicks.keys[due], clicks.times[due], clicks.slots[due], now))
        left.append(joiner.release(min(now, np.nextafter(end, np.inf))))
    delays, slots = (np.concatenate(arrays) for arrays in zip(*left, strict=True))
    rows = np.concatenate(accepted)[: len(delays)]
    released, by_row = np.zeros(len(shown.keys), bool), np.full(len(shown.keys), np.nan)
    released[rows], by_row[rows] = slots != UNCONFIRMED, delays
    return released, by_row, [np.concatenate(arrays) for arrays in zip(*firsts, strict=True)]

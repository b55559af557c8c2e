"""The joiner on finished files, sorted or not."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from clickleaf import parallel, progress
from clickleaf.arrays import F64, Array
from clickleaf.config import Config, seconds, spell_duration
from clickleaf.data import paths
from clickleaf.data.chunk import Chunk, fold
from clickleaf.data.log import COVERAGE, Data, Log
from clickleaf.data.writers import from_numpy, write_tables
from clickleaf.errors import InputError
from clickleaf.files import PathLike, check_output
from clickleaf.stream.coverage import coverage
from clickleaf.stream.events import REQUEST, TIME, EventFormat, default_key, end_of
from clickleaf.stream.joiner import Counts, Joiner

_WINDOWS = (10, 30, 60, 300, 600, 1800, 3600, 4 * 3600, 12 * 3600)
_STEP_ROWS = 65_536
_ADDED = ("click", "click_delay", COVERAGE)


class JoinReport(Counts):
    withheld: int = 0
    """Impressions whose window runs past the end of the logs."""
    click_coverage: float = 1.0
    coverage_by_window: dict[str, float] = {}


def join(
    impressions: Data,
    clicks: Data,
    window: str,
    out: PathLike,
    *,
    key: Sequence[str] = (),
    time: str = TIME,
    complete: bool = False,
    horizon: str = "1d",
    timezone: str = "UTC",
    time_format: str | None = None,
) -> JoinReport:
    """Write each impression once, in input order, with `click`, `click_delay` and `click_coverage`."""
    logs = [Log(data, Config(timezone=timezone)) for data in (impressions, clicks)]
    check_output(out, [*logs[0].files, *logs[1].files])
    if not all(map(paths.is_replayable, logs[0].files)):
        raise InputError("Impressions are read twice, so they cannot come from a pipe. Use `clickleaf stream`.")
    names = [*(key or [REQUEST]), time]
    samples = [chunk for log in logs for chunk in log.sample(names)[:1]]
    form = EventFormat(tuple(key) or default_key(samples), (time,), timezone, time_format)
    joiner = Joiner.empty(seconds(window), seconds(horizon))
    keys, times, contents = _read(logs[0], form, impressions=True)
    click_keys, click_times, _ = _read(logs[1], form, impressions=False)
    if not len(keys):
        raise InputError(f"{logs[0].name} has no rows.")
    end = np.inf if complete else end_of(np.concatenate([times, click_times]))
    released, delays, (clicked_at, first_delays) = _run(joiner, keys, contents, times, click_keys, click_times, end)

    def covered(length: float) -> float:
        return coverage(end - clicked_at, first_delays, length, joiner.horizon)

    windows = sorted({joiner.window, *(length for length in _WINDOWS if length < joiner.horizon)})
    by_window = {spell_duration(length): covered(length) for length in windows}
    write_tables(_joined(logs[0], names, released, delays, covered(joiner.window)), out)
    return JoinReport(*msgspec.structs.astuple(joiner.counts), joiner.waiting, covered(joiner.window), by_window)  # type: ignore[call-arg]


def _read(log: Log, form: EventFormat, impressions: bool) -> list[Array]:
    def convert(chunk: Chunk) -> tuple[Array, ...]:
        return form.keys(chunk), form.times(chunk), form.contents(chunk) if impressions else np.empty(0, np.uint64)

    parts = parallel.in_order(convert, progress.counting(log.chunks([*form.key, *form.time]), "Reading"), None)
    nothing = np.empty(0, np.uint64), np.empty(0), np.empty(0, np.uint64)
    return [np.concatenate(arrays) for arrays in zip(nothing, *parts, strict=True)]


def _run(
    joiner: Joiner, keys: Array, contents: Array, times: F64, click_keys: Array, click_times: F64, end: float
) -> tuple[Array, F64, list[F64]]:
    """Which rows were released, each row's delay, and the impression times and delays of first clicks."""
    order, click_order = np.argsort(times, kind="stable"), np.argsort(click_times, kind="stable")
    ordered_times, click_keys, click_times = times[order], click_keys[click_order], click_times[click_order]
    accepted, delays, firsts = [], [], []
    row = click = 0
    for now in (*np.unique(ordered_times[_STEP_ROWS::_STEP_ROWS].clip(max=end)), np.inf):
        rows, clicks = order[row : np.searchsorted(ordered_times, now)], slice(click, np.searchsorted(click_times, now))
        accepted.append(rows[joiner.add_impressions(keys[rows], contents[rows], times[rows])])
        firsts.append(joiner.add_clicks(click_keys[clicks], click_times[clicks], now))
        delays.append(joiner.release(min(now, np.nextafter(end, np.inf))))
        row, click = row + len(rows), int(clicks.stop)
    left = np.concatenate(accepted)[: joiner.counts.impressions]
    released, by_row = np.zeros(len(keys), bool), np.full(len(keys), np.nan)
    released[left], by_row[left] = True, np.concatenate(delays)
    return released, by_row, [np.concatenate(arrays) for arrays in zip(*firsts, strict=True)]


def _joined(log: Log, names: list[str], released: Array, delays: F64, covered: float) -> Iterator[pa.Table]:
    columns = {name: None for chunk in log.sample(names) for name in chunk.columns if fold(name) not in _ADDED}
    first = 0
    for chunk in progress.counting(log.chunks(names), "Writing", len(released)):
        if added := [name for name in chunk.columns if name not in columns and fold(name) not in _ADDED]:
            raise InputError(f"{chunk.source} gains the column {added[0]!r} partway. Join its periods separately.")
        rows, first = slice(first, first + chunk.rows), first + chunk.rows
        missed = np.isnan(delays[rows])
        labels = (
            from_numpy((~missed).astype(np.int8)),
            pa.array(delays[rows], mask=missed),
            np.full(chunk.rows, covered),
        )
        own = {name: chunk.columns.get(name, pa.nulls(chunk.rows)) for name in columns}
        yield pa.table(own | dict(zip(_ADDED, labels, strict=True))).filter(released[rows])

"""A log: a period of the user's data, converted to batches under a schema."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.outcomes.cut import Cut, find_cut
from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.parsing.chunk import FEW_COLUMNS, Chunk, PendingChunk, fold, require_columns
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.parsing.times import Moment, read_moment
from clickleaf.data.readers import paths
from clickleaf.data.schema import Schema
from clickleaf.data.source import Data, Source
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import absolute

COVERAGE = "click_coverage"
"""The column in which `join` says how likely its window was to catch each row's click."""


GROUP = "(group)"
"""The passthrough column with the key of `--group`, or else of `request_id`. It is 0 where that is missing."""


class LearnedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file, or a period of one, that a model has learned from."""

    name: str
    fingerprint: str
    since: float | None = None
    until: float | None = None
    by_update: bool = False

    def overlaps(self, other: LearnedFile) -> bool:
        starts = [file.since for file in (self, other) if file.since is not None]
        ends = [file.until for file in (self, other) if file.until is not None]
        return self.fingerprint == other.fingerprint and (not starts or not ends or max(starts) < min(ends))


class Log(Source):
    """Rows from `since` up to, and not including, `until`."""

    def __init__(self, data: Data, config: Config, since: Moment | None = None, until: Moment | None = None) -> None:
        super().__init__(data, config)
        if (since is not None or until is not None) and not config.time:
            raise InputError("--since and --until need a model or log with a --time column.")
        self.since = None if since is None else read_moment(since, "--since", config.timezone)
        self.until = None if until is None else read_moment(until, "--until", config.timezone)
        self.as_of = None if config.as_of is None else read_moment(config.as_of, "--as-of", config.timezone)
        if self.as_of is not None:
            self.until = min(self.as_of, np.inf if self.until is None else self.until)
        self._fingerprints: list[str] = []
        self._cuts: dict[tuple[str | None, ...], Cut | None] = {}
        """By the columns that each is for. The log's pieces share them."""

    def cut(self, schema: Schema, prior: Delays | None = None) -> Cut | None:
        """For a schema with a label time. It must be asked for before a cluster reads the log's batches."""
        if not schema.config.label_time:
            return None
        if (key := (schema.config.label_time, *(column.name for column in schema.columns))) not in self._cuts:
            self._cuts[key] = find_cut(self, schema, prior)
        return self._cuts[key]

    def identities(self) -> list[LearnedFile]:
        files = list(filter(paths.is_replayable, self.files))
        if len(self._fingerprints) < len(files):
            self._fingerprints += self.executor.in_order(paths.fingerprint, ((absolute(file), file) for file in files))
        found = zip(map(paths.name_of, files), self._fingerprints, strict=True)
        return [LearnedFile(name, fingerprint, self.since, self.until) for name, fingerprint in found]

    def map[Result](
        self, schema: Schema, work: Callable[[Batch, Chunk, Any], Result], labelled: bool, also: Collection[str] = ()
    ) -> Iterator[Result]:
        """Parse, convert and `work` on threads. `work` also gets the chunk, and which of its rows count."""
        schema = schema.read_as(self.config)
        needed, capped = schema.needed(labelled), list[int]()
        extra = (*also, *self.config.optional, self.config.weight, self.config.position, self.config.label, COVERAGE)
        extra += (schema.config.group, schema.config.label_time, schema.config.value, "request_id") if labelled else ()
        names = {spelling for name in (*needed, *extra) if name for spelling in schema.spellings(name)}
        pending = (chunk for file in self.files or [""] for chunk in self.read(file, names, False, schema.rules))
        seen: dict[str, None] = {}

        def convert(parse: PendingChunk) -> tuple[list[str], list[Result]]:
            chunk = parse()
            if (
                chunk.skipped_empty_rows
                and len(chunk.columns) <= FEW_COLUMNS
                and not chunk.find([self.config.label or ""])
            ):
                raise InputError(
                    f"{chunk.source} has a row of empty cells, which could be no row or one of missing values. "
                    "Remove it, or write NA in it."
                )
            if not chunk.rows:
                return [], []
            batch, rows = self.in_period(schema.batch(chunk, labelled))
            capped.append(chunk.capped)
            return list(chunk.columns), [work(batch, chunk, rows)] if len(batch) else []

        waiting: list[Result] = []  # one chunk behind, so that a short log fails before it gives anything
        for columns, results in parallel.in_order(convert, pending, self.config.threads):
            seen |= dict.fromkeys(columns)
            yield from waiting
            waiting = results
        if seen and not self.is_piece:
            require_columns(self.name, map(schema.spellings, (*needed, *also)), [*seen, *schema.looked_up])
        if any(capped):
            progress.note(f"{sum(capped):,} rows have more clicks than impressions. Their clicks were capped at those.")
        yield from waiting

    def check_columns(self, schema: Schema, labelled: bool, also: Collection[str] = ()) -> None:
        """What `map` does by itself, unless the log is in pieces: one piece may lack what another has."""
        if not self.executor.remote:
            return
        schema = schema.read_as(self.config)
        wanted = [schema.spellings(n) for n in (*schema.needed(labelled), *also) if fold(n) not in schema.looked_up]
        names = list(chain(*wanted))
        try:
            require_columns(self.name, wanted, {name for chunk in self.sample(names) for name in chunk.columns})
        except InputError:
            require_columns(self.name, wanted, dict.fromkeys(self.stream(_column_names, names)))

    def no_rows(self) -> InputError:
        period = "" if self.since is None and self.until is None else " between --since and --until"
        return InputError(f"{self.name} has no rows{period}.")

    def in_period(self, batch: Batch) -> tuple[Batch, Any]:
        if self.since is None and self.until is None:
            return batch, slice(None)
        since, until = (-np.inf if self.since is None else self.since, np.inf if self.until is None else self.until)
        rows = np.flatnonzero((batch.time >= since) & (batch.time < until))
        return batch.take(rows), rows

    def batches(
        self,
        schema: Schema,
        passthrough: dict[str, Callable[[Chunk], Any]] | None = None,
        needs: list[str] | None = None,
    ) -> Iterator[Batch]:
        """Labelled rows in the log's order, numbered. `passthrough` reads what is to travel with them, from the columns
        that it `needs`: by default, those of its own names."""
        needs = [name for name in passthrough or () if name != GROUP] if needs is None else needs

        cut = self.cut(schema)

        def annotate(batch: Batch, chunk: Chunk, rows: Any) -> Batch:
            passed = {name: read(chunk)[rows] for name, read in (passthrough or {}).items()}
            if (sampled := schema.negative_weight) > 1:
                batch.trials = batch.clicks + (batch.trials - batch.clicks) / sampled
            kept = self.config.presampled_negatives / sampled
            batch = replace(batch, passthrough=passed, kept_negatives=kept)
            return cut(batch) if cut else replace(batch, coverages=_coverages(chunk, rows), delays=None)

        serial = 0
        for batch in self.map(schema, annotate, labelled=True, also=needs):
            batch.serial = np.arange(serial, serial + len(batch))
            serial += len(batch)
            yield batch
        if not serial and not self.is_piece:
            raise self.no_rows()


def _column_names(log: Log, names: list[str]) -> set[str]:
    return {name for chunk in log.chunks(names) for name in chunk.columns}


def _coverages(chunk: Chunk, rows: Any) -> F64 | None:
    if (cells := chunk.find([COVERAGE])) is None:
        return None
    shares = np.nan_to_num(read_numbers(cells), nan=1.0)
    cells.require((shares > 0) & (shares <= 1), "is not a share of clicks, which is above 0 and at most 1.")
    return shares[rows] if (shares < 1).any() else None

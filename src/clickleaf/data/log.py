"""A log: whatever the user passed as data, read as chunks or as batches."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np

from clickleaf import parallel
from clickleaf.cluster.site import Cluster, Handle, Site, connect
from clickleaf.config import Config
from clickleaf.data import paths
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import Chunk, PendingChunk, require_columns
from clickleaf.data.numbers import read_numbers
from clickleaf.data.readers.blocks import Span
from clickleaf.data.schema import Schema
from clickleaf.data.times import Moment, read_moment
from clickleaf.errors import InputError, without_secrets
from clickleaf.files import absolute

Data = Any
"""Paths (files, folders, globs), a pandas, Polars or Arrow frame, a dict of columns or a list of dicts."""
Result = TypeVar("Result")

COVERAGE = "click_coverage"
"""The column in which `join` says what share of clicks its window caught."""
_SAMPLE_ROWS = 10_000
_SAMPLED_FILES = 8
_FEW_COLUMNS = 3  # with more, a real row is never wholly empty


class LearnedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file, or a period of one, that a model has learned from."""

    name: str
    fingerprint: str
    since: float | None = None
    until: float | None = None
    by_update: bool = False

    def overlaps(self, other: "LearnedFile") -> bool:
        starts = [file.since for file in (self, other) if file.since is not None]
        ends = [file.until for file in (self, other) if file.until is not None]
        return self.fingerprint == other.fingerprint and (not starts or not ends or max(starts) < min(ends))


class Log:
    """Rows from `since` up to, and not including, `until`."""

    def __init__(self, data: Data, config: Config, since: Moment | None = None, until: Moment | None = None) -> None:
        patterns = [data] if isinstance(data, str | os.PathLike) else data
        on_disk = isinstance(patterns, Sequence) and patterns and isinstance(patterns[0], str | os.PathLike)
        self.files = paths.expand(patterns) if on_disk else []
        self.frame = None if on_disk else data
        self.config = config
        if (since is not None or until is not None) and not config.time:
            raise InputError("--since and --until need a model or log with a --time column.")
        self.since = None if since is None else read_moment(since, "--since", config.timezone)
        self.until = None if until is None else read_moment(until, "--until", config.timezone)
        self.site = Site()
        self._begun: dict[str, Iterator[PendingChunk]] = {}
        self._pieces: list[tuple[Log, Handle]] = []
        self._fingerprints: list[str] = []
        self._is_piece = False
        self._span: Span | None = None
        self._first_row: int | None = 0

    def __getstate__(self) -> dict[str, Any]:
        """Workers are sent a log without its rows."""
        return self.__dict__ | {"frame": None, "_begun": {}}

    def but(self, **changes: Any) -> "Log":
        changed = copy.copy(self)
        changed.__dict__ = self.__dict__ | changes
        return changed

    def read_as(self, config: Config) -> "Log":
        return self.but(config=config, _pieces=[(piece.but(config=config), frame) for piece, frame in self._pieces])

    @contextmanager
    def on(self, cluster: Cluster) -> Iterator["Log"]:
        """The log in pieces, for a cluster's workers to read. Without a cluster it is its own one piece."""
        with connect(cluster, self.config.threads) as site:
            yield self.over(site)

    def over(self, site: Site) -> "Log":
        if not site.remote:
            return self
        if not all(map(paths.is_replayable, self.files)):
            raise InputError("A cluster's workers cannot read a pipe. Name files that they can all reach.")
        from clickleaf.data.cutting import cut_file, cut_frame

        piece, files = partial(self.but, _is_piece=True, frame=None, _fingerprints=[]), list(map(absolute, self.files))
        cuts = site.in_order(cut_file, ((file, self.config.format) for file in files))
        pieces = [(piece(files=[f], _span=span), None) for f, spans in zip(files, cuts, strict=True) for span in spans]
        pieces += [(piece(_first_row=row), frame) for frame, row in ([] if files else cut_frame(self.frame, site))]
        return self.but(site=site, _pieces=pieces)

    def keep(self, work: Callable[["Log"], Any]) -> list[Handle]:
        """`work` of each piece, left where it was done."""
        if not self.site.remote:
            return [work(self)]
        return [self.site.submit(_on_piece, work, *piece, lane=lane) for lane, piece in enumerate(self._pieces)]

    def stream(self, work: Callable[..., Iterable[Result]], *shared: Any) -> Iterator[Result]:
        """All that `work(piece, *shared)` yields, in the log's order."""
        if not self.site.remote:
            return iter(work(self, *shared))
        handles = list(map(self.site.share, shared))
        calls = ((partial(_listed, work), *piece, *handles) for piece in self._pieces)
        return chain.from_iterable(self.site.in_order(_on_piece, calls))

    @property
    def name(self) -> str:
        return without_secrets(self.files[0]) if len(self.files) == 1 else "The data"

    def identities(self) -> list[LearnedFile]:
        files = list(filter(paths.is_replayable, self.files))
        if len(self._fingerprints) < len(files):
            self._fingerprints += self.site.in_order(paths.fingerprint, ((absolute(file), file) for file in files))
        found = zip(map(paths.name_of, files), self._fingerprints, strict=True)
        return [LearnedFile(name, fingerprint, self.since, self.until) for name, fingerprint in found]

    def read(self, file: str, names: Collection[str], everything: bool) -> Iterator[PendingChunk]:
        """Readers load on demand: each costs start-up time."""
        if file in self._begun:
            return self._begun.pop(file)
        wanted = None if everything else names
        form = paths.format_of(file, self.config.format) if file else None
        if form is None:
            from clickleaf.data.readers.frames import read_frame

            return read_frame(self.frame, wanted, self._first_row)
        if form == "parquet":
            from clickleaf.data.readers.parquet import read_parquet

            return read_parquet(file, wanted, self._span)
        if form == "jsonl":
            from clickleaf.data.readers.json_lines import read_json_lines

            return read_json_lines(file, self._span)
        if form in ("csv", "criteo"):
            from clickleaf.data.readers.delimited import read_delimited

            return read_delimited(file, names, form == "criteo", self.config.decimal, self._span)
        from clickleaf.data.readers.sparse_text import read_sparse_text

        return read_sparse_text(file, form, self._span)

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        """Every row and column, unconverted. `names` are columns that the header is known to have."""
        pending = (chunk for file in self.files or [""] for chunk in self.read(file, names, everything=True))
        return filter(len, parallel.in_order(lambda parse: parse(), pending, self.config.threads))

    def sample(self, names: Collection[str]) -> list[Chunk]:
        """The first rows of the log and of some later files, from which to tell what its columns are."""
        files = self.files or [""]
        step = -(-len(files) // _SAMPLED_FILES)
        chosen = {*files[::step], files[-1]}
        if parquet := [file for file in self.files if paths.format_of(file, self.config.format) == "parquet"]:
            from clickleaf.data.readers.parquet import parquet_columns

            chosen |= set({parquet_columns(file): file for file in parquet}.values())
        chunks: list[Chunk] = []
        for file in files:
            if file in chosen or sum(map(len, chunks)) < _SAMPLE_ROWS:
                pending = self.read(file, names, everything=True)
                if (first := next(pending, None)) is not None:
                    chunks.append(first())
                    if file and not paths.is_replayable(file):
                        self._begun[file] = chain([first], pending)
        return chunks

    def map(
        self, schema: Schema, work: Callable[[Batch, Chunk, Any], Result], labelled: bool, also: Collection[str] = ()
    ) -> Iterator[Result]:
        """Parse, convert and `work` on threads. `work` also gets the chunk, and which of its rows count."""
        needed = schema.needed(labelled)
        extra = (*also, *self.config.optional, self.config.weight, self.config.position, self.config.label, COVERAGE)
        names = {spelling for name in (*needed, *extra) if name for spelling in schema.spellings(name)}
        pending = (chunk for file in self.files or [""] for chunk in self.read(file, names, everything=False))
        seen: dict[str, None] = {}

        def convert(parse: PendingChunk) -> tuple[list[str], list[Result]]:
            chunk = parse()
            if (
                chunk.skipped_empty_rows
                and len(chunk.columns) <= _FEW_COLUMNS
                and not chunk.find([self.config.label or ""])
            ):
                raise InputError(
                    f"{chunk.source} has a row of empty cells, which could be no row or one of missing values. "
                    "Remove it, or write NA in it."
                )
            if not chunk.rows:
                return [], []
            batch, rows = self._in_period(schema.batch(chunk, labelled))
            return list(chunk.columns), [work(batch, chunk, rows)] if len(batch) else []

        waiting: list[Result] = []  # one chunk behind, so that a short log fails before it gives anything
        for columns, results in parallel.in_order(convert, pending, self.config.threads):
            seen |= dict.fromkeys(columns)
            yield from waiting
            waiting = results
        if seen and not self._is_piece:
            require_columns(self.name, map(schema.spellings, (*needed, *also)), seen)
        yield from waiting

    def check_columns(self, schema: Schema, labelled: bool, also: Collection[str] = ()) -> None:
        """What `map` does by itself, unless the log is in pieces: one piece may lack what another has."""
        if not self.site.remote:
            return
        wanted = [schema.spellings(name) for name in (*schema.needed(labelled), *also)]
        names = list(chain(*wanted))
        try:
            require_columns(self.name, wanted, {name for chunk in self.sample(names) for name in chunk.columns})
        except InputError:
            require_columns(self.name, wanted, dict.fromkeys(self.stream(_column_names, names)))

    def no_rows(self) -> InputError:
        period = "" if self.since is None and self.until is None else " between --since and --until"
        return InputError(f"{self.name} has no rows{period}.")

    def _in_period(self, batch: Batch) -> tuple[Batch, Any]:
        if self.since is None and self.until is None:
            return batch, slice(None)
        since, until = (-np.inf if self.since is None else self.since, np.inf if self.until is None else self.until)
        rows = np.flatnonzero((batch.time >= since) & (batch.time < until))
        return batch.take(rows), rows

    def batches(self, schema: Schema, notes: dict[str, Callable[[Chunk], Any]] | None = None) -> Iterator[Batch]:
        """Labelled rows in the log's order, numbered. `notes` reads columns that are to travel with them."""

        def annotate(batch: Batch, chunk: Chunk, rows: Any) -> Batch:
            noted = {name: read(chunk)[rows] for name, read in (notes or {}).items()}
            return replace(
                batch, notes=noted, kept_negatives=self.config.presampled_negatives, coverage=_coverage(chunk)
            )

        serial = 0
        for batch in self.map(schema, annotate, labelled=True, also=list(notes or ())):
            batch.serial = np.arange(serial, serial + len(batch))
            serial += len(batch)
            yield batch
        if not serial and not self._is_piece:
            raise self.no_rows()


def _on_piece(work: Callable[..., Result], piece: Log, frame: Any, *shared: Any) -> Result:
    return work(piece.but(frame=frame), *shared)


def _listed(work: Callable[..., Iterable[Result]], *arguments: Any) -> list[Result]:
    return list(work(*arguments))


def _column_names(log: Log, names: list[str]) -> set[str]:
    return {name for chunk in log.chunks(names) for name in chunk.columns}


def _coverage(chunk: Chunk) -> float:
    if (cells := chunk.find([COVERAGE])) is None:
        return 1.0
    shares = np.nan_to_num(read_numbers(cells), nan=1.0)
    cells.require((shares > 0) & (shares <= 1), "is not a share of clicks, which is above 0 and at most 1.")
    return float(shares[0] if (shares == shares[0]).all() else shares.mean())

"""Whatever the user passed as data, read as chunks: here, or in pieces by a cluster's workers."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

from clickleaf import parallel
from clickleaf.cluster.site import Cluster, Handle, Site, connect
from clickleaf.config import Config
from clickleaf.data import paths
from clickleaf.data.chunk import Chunk, PendingChunk
from clickleaf.data.readers.blocks import Span
from clickleaf.data.readers.frames import is_dask_frame
from clickleaf.errors import InputError, without_secrets
from clickleaf.files import absolute
from clickleaf.parallel import Result

Data = Any
"""Paths (files, folders, globs), a pandas, Polars or Arrow frame, a dict of columns or a list of dicts."""

_SAMPLE_ROWS = 10_000
_SAMPLED_FILES = 8


class Source:
    def __init__(self, data: Data, config: Config) -> None:
        patterns = [data] if isinstance(data, str | os.PathLike) else data
        on_disk = isinstance(patterns, Sequence) and patterns and isinstance(patterns[0], str | os.PathLike)
        self.files = paths.expand(patterns) if on_disk else []
        self.frame = None if on_disk else data
        self.config = config
        self.site = Site()
        self._begun: dict[str, Iterator[PendingChunk]] = {}
        self._pieces: list[tuple[Self, Handle]] = []
        self.is_piece = False
        self._span: Span | None = None
        self._first_row: int | None = 0

    def __getstate__(self) -> dict[str, Any]:
        """Workers are sent a log without its rows."""
        return self.__dict__ | {"frame": None, "_begun": {}}

    def but(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed.__dict__ = self.__dict__ | changes
        return changed

    def read_as(self, config: Config) -> Self:
        return self.but(config=config, _pieces=[(piece.but(config=config), frame) for piece, frame in self._pieces])

    @contextmanager
    def on(self, cluster: Cluster) -> Iterator[Self]:
        """The log in pieces, for a cluster's workers to read. Without a cluster it is its own one piece."""
        if cluster is None and is_dask_frame(self.frame) and "distributed" in sys.modules:
            with suppress(ValueError):  # there is no client, so Dask runs here
                cluster = sys.modules["distributed"].default_client()
        with connect(cluster, self.config.threads) as site:
            yield self.over(site)

    def over(self, site: Site) -> Self:
        if not site.remote:
            return self
        if self.has_pipe:
            raise InputError("A cluster's workers cannot read a pipe. Name files that they can all reach.")
        from clickleaf.data.cutting import cut_file, cut_frame

        piece, files = partial(self.but, is_piece=True, frame=None), list(map(absolute, self.files))
        cuts = site.in_order(cut_file, ((file, self.config.format) for file in files))
        pieces = [(piece(files=[f], _span=span), None) for f, spans in zip(files, cuts, strict=True) for span in spans]
        pieces += [(piece(_first_row=row), frame) for frame, row in ([] if files else cut_frame(self.frame, site))]
        return self.but(site=site, _pieces=pieces)

    def keep(self, work: Callable[[Self], Any]) -> list[Handle]:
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

    @property
    def has_pipe(self) -> bool:
        return not all(map(paths.is_replayable, self.files))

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
        return filter(len, parallel.in_order(_with_every_column, pending, self.config.threads))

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


def _with_every_column(parse: PendingChunk) -> Chunk:
    """Made now, on this thread, where a reader would wait to be asked for each."""
    chunk = parse()
    chunk.columns = dict(chunk.columns)
    return chunk


def _on_piece(work: Callable[..., Result], piece: Source, frame: Any, *shared: Any) -> Result:
    return work(piece.but(frame=frame), *shared)


def _listed(work: Callable[..., Iterable[Result]], *arguments: Any) -> list[Result]:
    return list(work(*arguments))

"""Whatever the user passed as data, read as chunks: here, or in pieces by a cluster's workers."""

import copy
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self

import pyarrow as pa

from clickleaf.cluster.connecting import connect
from clickleaf.cluster.executor import Cluster, Executor, Handle
from clickleaf.config.training import Config, Format
from clickleaf.data.parsing.chunk import Chunk, PendingChunk
from clickleaf.data.readers import blocks, paths
from clickleaf.data.readers.base import RULES, EmptyFileError, Reading, Span
from clickleaf.data.readers.formats import FORMATS, format_of, is_sparse, reader_of
from clickleaf.data.readers.frames import cut_frame, is_dask_frame, read_frame
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.runtime import parallel
from clickleaf.runtime.errors import InputError, without_secrets
from clickleaf.runtime.files import absolute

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
        self.executor = Executor()
        self._begun: dict[str, Iterator[PendingChunk]] = {}
        self._pieces: list[tuple[Self, Handle]] = []
        self.is_piece = False
        self._span: Span | None = None
        self._extents: dict[str, Span | None] = {}
        folders = {pair for file in self.files for pair in paths.folder_values(file).items()}
        self._partitioned_by = {name for name, count in Counter(name for name, _ in folders).items() if count > 1}
        self._named_alone = len(self.files) == 1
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
        with connect(cluster, self.config.threads) as executor:
            yield self.over(executor)

    def over(self, executor: Executor) -> Self:
        if not executor.remote:
            return self
        if self.has_pipe:
            raise InputError("A cluster's workers cannot read a pipe. Name files that they can all reach.")
        piece, files = partial(self.but, is_piece=True, frame=None), list(map(absolute, self.files))
        cuts = executor.in_order(_cut_file, ((file, format_of(file, self.config.format)) for file in files))
        pieces = [(piece(files=[f], _span=span), None) for f, spans in zip(files, cuts, strict=True) for span in spans]
        pieces += [(piece(_first_row=row), frame) for frame, row in ([] if files else cut_frame(self.frame, executor))]
        return self.but(executor=executor, _pieces=pieces)

    def keep(self, work: Callable[[Self], Any]) -> list[Handle]:
        """`work` of each piece, left where it was done."""
        if not self.executor.remote:
            return [work(self)]
        return [
            self.executor.submit(_on_piece, work, *piece, affinity=affinity)
            for affinity, piece in enumerate(self._pieces)
        ]

    def stream[Result](self, work: Callable[..., Iterable[Result]], *shared: Any) -> Iterator[Result]:
        """All that `work(piece, *shared)` yields, in the log's order."""
        if not self.executor.remote:
            return iter(work(self, *shared))
        handles = list(map(self.executor.share, shared))
        calls = ((partial(_listed, work), *piece, *handles) for piece in self._pieces)
        return chain.from_iterable(self.executor.in_order(_on_piece, calls))

    @property
    def name(self) -> str:
        return without_secrets(self.files[0]) if len(self.files) == 1 else "The data"

    @property
    def has_pipe(self) -> bool:
        return not all(map(paths.is_replayable, self.files))

    def read(self, file: str, names: Collection[str], everything: bool, rules: int = RULES) -> Iterator[PendingChunk]:
        if file in self._begun:
            yield from self._begun.pop(file)
        elif not file:
            yield from read_frame(self.frame, None if everything else names, self._first_row)
        else:
            form, span = format_of(file, self.config.format), self._span or self._extents.get(absolute(file))
            constants = {} if is_sparse(form) else paths.folder_values(file)
            if everything and not FORMATS[form].has_schema:
                constants = {name: value for name, value in constants.items() if name in self._partitioned_by}
            reading = Reading(form, names, everything, self.config.decimal, span, rules)
            try:
                yield from (partial(_with_constants, parse, constants) for parse in reader_of(form).read(file, reading))
            except EmptyFileError:  # a job leaves one for each task that had no rows
                if self._named_alone:
                    raise

    def as_it_stands(self) -> Self:
        """For reading twice: it leaves out what is appended to its text files from now on."""
        texts = (file for file in self.files if not FORMATS[format_of(file, self.config.format)].has_schema)
        return self.but(_extents={absolute(file): blocks.extent(file) for file in texts})

    def chunks(self, names: Collection[str]) -> Iterator[Chunk]:
        """Every row and column, unconverted. `names` are columns that the header is known to have."""
        pending = (chunk for file in self.files or [""] for chunk in self.read(file, names, everything=True))
        return filter(len, parallel.in_order(_with_every_column, pending, self.config.threads))

    def sample(self, names: Collection[str]) -> list[Chunk]:
        """The first rows of the log and of some later files, from which to tell what its columns are."""
        files = self.files or [""]
        step = -(-len(files) // _SAMPLED_FILES)
        chosen = {*files[::step], files[-1]}
        forms = {file: format_of(file, self.config.format) for file in self.files}
        chosen.update({reader_of(f).columns(file): file for file, f in forms.items() if FORMATS[f].has_schema}.values())
        chunks: list[Chunk] = []
        for file in files:
            if file in chosen or sum(map(len, chunks)) < _SAMPLE_ROWS:
                pending = self.read(file, names, everything=True)
                if (first := next(pending, None)) is not None:
                    chunks.append(first())
                    if file and not paths.is_replayable(file):
                        self._begun[file] = chain([first], pending)
        return chunks


def _cut_file(file: str, form: Format) -> list[Span | None]:
    return reader_of(form).cut(file, form)


def _with_constants(parse: PendingChunk, constants: dict[str, str]) -> Chunk:
    """The `name=value` folders above a file are columns, unless it has its own."""
    chunk = parse()
    added = {name: pa.repeat(value, chunk.rows) for name, value in constants.items() if not chunk.name_among([name])}
    if not added:
        return chunk
    if isinstance(chunk.columns, PlainCells):
        return replace(chunk, columns=chunk.columns.beside(added))
    return replace(chunk, columns=added | dict(chunk.columns))


def _with_every_column(parse: PendingChunk) -> Chunk:
    """Made now, on this thread, where a reader would wait to be asked for each."""
    chunk = parse()
    chunk.columns = dict(chunk.columns)
    return chunk


def _on_piece[Result](work: Callable[..., Result], piece: Source, frame: Any, *shared: Any) -> Result:
    return work(piece.but(frame=frame), *shared)


def _listed[Result](work: Callable[..., Iterable[Result]], *arguments: Any) -> list[Result]:
    return list(work(*arguments))

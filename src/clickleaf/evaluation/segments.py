"""Cutting a log into the segments that `--by` asks for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from clickleaf.data.column_kinds import kind_of
from clickleaf.data.log import Log
from clickleaf.data.parsing import labels
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Chunk, fold
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.schema import Schema
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.model.novelty import is_unseen
from clickleaf.runtime.arrays import F64, U64, Array
from clickleaf.runtime.errors import InputError

MAX_SEGMENTS, NEW = 10_000, "(new since training)"
_FEW_NUMBERS, _BANDS = 24, 5


def too_many_segments() -> InputError:
    return InputError(f"--by gives over {MAX_SEGMENTS:,} values, which is the limit.")


def band_edges(values: F64, bands: int) -> F64:
    """Round numbers that cut these into about equal parts."""
    known = values[np.isfinite(values)]
    if not len(known):
        return known
    cuts = np.quantile(known, np.arange(1, bands) / bands, method="nearest")
    step = np.diff(np.unique([known.min(), *cuts, known.max()])).min(initial=np.ptp(known) or 1)
    return np.unique(cuts.round(1 - int(np.floor(np.log10(step)))))


def banded(values: F64, edges: F64) -> tuple[list[str], Array]:
    """The bands' names, and each value's place among them."""
    bounds = [f"{edge:.12g}" for edge in edges] or ["0"]
    names = [
        f"under {bounds[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(bounds)),
        f"{bounds[-1]} or more",
    ]
    places = np.searchsorted(edges if len(edges) else [0], values, "right")
    return [*names, "(missing)"], np.where(np.isnan(values), len(names), places)


@dataclass(frozen=True)
class Segmenting:
    """One column, or several crossed."""

    columns: tuple[str, ...]
    edges: tuple[F64 | None, ...]
    """For those that are banded."""
    named: bool
    """A segment's name says its columns too."""
    schema: Schema
    """As the log is read."""

    @classmethod
    def each_of(cls, by: str | Sequence[str] | None, model: ClickModel | ClassModel, log: Log) -> list[Segmenting]:
        specs = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
        known = {*model.schema.unused, *(column.name for column in model.schema.columns)}
        crosses = [
            (spec,) if spec in known else tuple(map(str.strip, re.split("[,*]", spec))) for spec in specs if spec
        ]
        named = sum(map(len, crosses)) > 1
        schema = model.schema.read_as(log.config)
        return [cls(cross, tuple(_edges_of(name, schema, log) for name in cross), named, schema) for cross in crosses]

    def read(self, model: ClickModel | ClassModel, names: dict[int, str], chunk: Chunk) -> U64:
        """Each row's segment as a key, whose name is put in `names`."""
        parts = [self._values(model, chunk, *pair) for pair in zip(self.columns, self.edges, strict=True)]
        texts, codes = parts[0]
        for more, places in parts[1:]:
            pairs, codes = np.unique(codes * len(more) + places, return_inverse=True)
            texts = [f"{texts[pair // len(more)]}, {more[pair % len(more)]}" for pair in pairs.tolist()]
        keys, used = labels.label_keys(texts), np.flatnonzero(np.bincount(codes))
        names.update((int(keys[place]), texts[place]) for place in used.tolist())
        if len(names) > MAX_SEGMENTS:
            raise too_many_segments()
        return np.asarray(keys[codes])

    def _values(
        self, model: ClickModel | ClassModel, chunk: Chunk, name: str, edges: F64 | None
    ) -> tuple[list[str], Array]:
        cells, folded = self.schema.cells(chunk, name), [fold(column.name) for column in model.schema.key_columns]
        texts, codes = labels.distinct_labels(cells) if edges is None else banded(read_numbers(cells), edges)
        texts = [text or "(missing)" for text in texts]
        if edges is None and isinstance(model, ClickModel) and fold(name) in folded:
            place = folded.index(fold(name))
            unseen = is_unseen(model, place, read_keys(cells, model.schema.key_seeds[place]))
            texts, codes = [*texts, NEW], np.where(unseen, len(texts), codes)
        return [f"{name}={text}" for text in texts] if self.named else texts, codes


def _edges_of(name: str, schema: Schema, log: Log) -> F64 | None:
    """From the log's first rows, if the column has many numbers."""
    spellings, kinds = schema.spellings(name), {fold(column.name): column.kind for column in schema.columns}
    chunks = [] if log.has_pipe else log.sample(schema.needed(False) if fold(name) in schema.looked_up else spellings)
    sample = list(filter(None, (schema.find(chunk, name) for chunk in chunks)))
    if not sample or (kinds.get(fold(name)) or kind_of(name, sample)) not in ("number", "integer"):
        return None
    values = np.concatenate([read_numbers(cells) for cells in sample])
    return band_edges(values, _BANDS) if len(np.unique(values)) > _FEW_NUMBERS else None

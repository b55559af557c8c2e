"""Finding the rows that arrive together, from how their labels depend on each other and where they stand."""

import re
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from clickleaf.config.training import NO_GROUP
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import key_of
from clickleaf.data.log import GROUP
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import Batches, PartitionedLog
from clickleaf.features.grouping import Grouping, stated_column
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F64, U64, Array

_ROWS = 40_000  # looked at for each candidate
_SIGNIFICANT = 4.0  # standard errors, as many columns are tried
_FEWEST_GROUPS = 30  # for ten folds
_VISIT_ROWS = 50  # a usual visit has fewer
_NEAR, _STRETCHES = 1 / 200, 50  # in lengths of the log
# Where the rows cannot tell a visit from an id that returns, a column's name may.
_VISIT_NAME = re.compile(r"(.*[_. -])?(session|visit|search|request|auction|page_?view)([_. -]?(id|key|uuid))?")
_ITEM_NAME = re.compile(r"(.*[_. -])?(item|ad|product|creative|campaign|advertiser|keyword|video)([_. -]?(id|key))?")


class _Rows(NamedTuple):
    """All the rows of a random share of a candidate's values."""

    key: U64
    stated: U64
    serial: Array
    clicks: F64
    trials: F64


@dataclass(frozen=True)
class _Evidence:
    grouping: Grouping
    size: float
    """Of the median row's group."""
    repeated: float
    """The share of rows that follow another of their group."""
    correlation: float
    score: float
    """Of labels within a group, in standard errors."""
    near: float
    chance_near: float
    """Among those that follow another, the share that do so closely, and the share that would in a shuffled log."""
    stated_size: float
    """The mean number of rows that share both a row's group and its stated one."""

    @property
    def bunched(self) -> bool:
        return self.repeated * (self.near - self.chance_near) > 0.1

    @property
    def returns(self) -> bool:
        return self.near < 0.95

    @property
    def run(self) -> float:
        """The mean number of rows that stand together, other than by chance."""
        return 1 / (1 - self.repeated * (self.near - self.chance_near) / (1 - self.chance_near + 1e-9) + 1e-9)

    def named(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(fold(name)) for name in self.grouping.names)


def find_grouping(schema: Schema, partitions: PartitionedLog, sample: Batch) -> Grouping:
    """`--group` stands. Otherwise the widest grouping that the rows show, which must keep each request together."""
    wanted, name = fold(schema.config.group or ""), stated_column(schema)
    stated = Grouping("stated", (name,)) if name and GROUP in sample.passthrough else Grouping()
    columns = [_by_column(schema, place) for place, column in enumerate(schema.key_columns) if not column.is_derived]
    if named := next((column for column in columns if fold(column.names[0]) == wanted), None):
        return named
    if wanted == NO_GROUP or (wanted and stated.names):
        return stated
    candidates = [column for column in columns if not schema.key_columns[column.places[0]].few_values]
    candidates += [Grouping("content"), *[Grouping("time")] * bool(schema.config.time), *[stated] * bool(stated.names)]
    evidence = _examine(schema, partitions, candidates)
    request = next((found for found in evidence if found.grouping == stated), None)
    if request:
        evidence = [found for found in evidence if found.stated_size > 0.9 * request.stated_size]
    shown = [
        *_lists(evidence, partitions.rows),
        *_copies(evidence),
        *_visits(evidence, schema, sample, partitions.rows),
    ]
    size, grouping = max(shown, key=lambda pair: pair[0], default=(0.0, stated))
    if request and request.size >= size:
        size, grouping = request.size, stated
    if schema.config.time:
        return grouping if size else Grouping()
    return replace(grouping if size else Grouping(), doubtful=_doubtful(evidence, size))


def is_scattered(schema: Schema, partitions: PartitionedLog, grouping: Grouping) -> bool:
    """Whether a group's rows lie all over the log, so that any cut would split most groups."""
    found = _examine(schema, partitions, [grouping]) if grouping.by != "row" and not grouping.span else []
    return any(evidence.near < 0.5 for evidence in found)


def _by_column(schema: Schema, place: int) -> Grouping:
    missing = int(key_of(schema.key_seeds[place], ""))
    return Grouping("features", (schema.key_columns[place].name,), (place,), missing)


def _lists(evidence: list[_Evidence], rows: int) -> list[tuple[float, Grouping]]:
    """Where one row's click makes another's less likely, they compete on a page, or are the halves of a count.

    Every column that a list's rows share shows this too, so the finest is the list. Without an id, all of them are.
    """
    competing = sorted(
        (found for found in evidence if found.score < -_SIGNIFICANT), key=lambda found: found.correlation
    )
    if not competing:
        return []
    finest, columns = competing[0], [found.grouping for found in competing if found.grouping.places]
    if finest.size <= _VISIT_ROWS or len(columns) < 2:
        return [(finest.size, finest.grouping)] if finest.size * _FEWEST_GROUPS <= rows else []
    names, places = zip(*((column.names[0], column.places[0]) for column in columns), strict=True)
    return [(_VISIT_ROWS, replace(columns[0], names=names, places=places))]


def _copies(evidence: list[_Evidence]) -> list[tuple[float, Grouping]]:
    """Rows that are alike by chance have labels that are far less so."""
    alike = (found for found in evidence if found.grouping.by == "content" and found.size <= _VISIT_ROWS)
    return [(found.size, found.grouping) for found in alike if found.correlation > 0.5 and found.score > 3]


def _visits(evidence: list[_Evidence], schema: Schema, sample: Batch, rows: int) -> list[tuple[float, Grouping]]:
    """Values whose rows stand together and have alike labels. In a log sorted by item, the first says nothing."""
    timed = bool(schema.config.time)
    by_item = not timed and any(
        found.bunched and not found.returns and (found.size > _VISIT_ROWS or found.named(_ITEM_NAME))
        for found in evidence
        if not found.named(_VISIT_NAME) and found.score > -_SIGNIFICANT
    )
    span = float(np.ptp(sample.time) if timed else rows) / _STRETCHES
    visits = []
    for found in (found for found in evidence if found.score > _SIGNIFICANT and found.size * _FEWEST_GROUPS <= rows):
        if found.bunched and not by_item and found.grouping.names and found.run <= _VISIT_ROWS:
            size, own_span = (found.run, span) if found.returns else (found.size, 0.0)
            visits.append((found.correlation, size, replace(found.grouping, span=own_span)))
        elif found.named(_VISIT_NAME) and not (timed and found.returns):
            visits.append((found.correlation, found.size, found.grouping))
    # A visitor's traits stand together as the visitor does, and by chance a little more. The id has likest labels.
    widest = [visit for visit in visits if visit[1] > 0.8 * max(size for _, size, _ in visits)]
    return [max(widest, key=lambda visit: visit[0])[1:]] if widest else []


def _doubtful(evidence: list[_Evidence], kept_size: float) -> str | None:
    small = (found for found in evidence if found.grouping.places and kept_size < found.size <= _VISIT_ROWS)
    alike = [found for found in small if found.score > _SIGNIFICANT and found.size > 1 and not found.named(_ITEM_NAME)]
    return max(alike, key=lambda found: found.correlation).grouping.names[0] if alike else None


def _examine(schema: Schema, partitions: PartitionedLog, candidates: list[Grouping]) -> list[_Evidence]:
    gather = partial(_gather, schema, candidates, _ROWS / partitions.rows)
    parts = zip(*partitions.each(gather, schema.config.threads), strict=True)
    rows = (_Rows._make(map(np.concatenate, zip(*part, strict=True))) for part in parts)
    pairs = zip(candidates, rows, strict=True)
    return list(
        filter(None, parallel.in_order(lambda pair: _weigh(*pair, partitions.rows), pairs, schema.config.threads))
    )


def _gather(schema: Schema, candidates: list[Grouping], share: float, batches: Batches) -> list[_Rows]:
    """Values are sampled, not rows, so that groups stay whole in a log of any size and order."""
    limit = np.uint64(min(share, 0.999999) * 2.0**64)
    common = [_common_keys(schema, candidate) for candidate in candidates]
    found: list[list[_Rows]] = [[] for _ in candidates]
    for batch in batches:
        stated = batch.passthrough.get(GROUP, np.zeros(len(batch), np.uint64))
        clicks = batch.trials * (batch.clicks % 2) if schema.classes else batch.clicks
        for candidate, skipped, parts in zip(candidates, common, found, strict=True):
            keys = candidate.shared_keys(batch)
            rows = np.flatnonzero(keys <= limit)
            rows = rows[(keys[rows] != skipped[:, None]).all(axis=0)]
            if sum(len(part.key) for part in parts) < 4 * _ROWS:  # a value may still have very many rows
                parts.append(_Rows._make(a[rows] for a in (keys, stated, batch.serial, clicks, batch.trials)))
    return [_Rows._make(map(np.concatenate, zip(*parts, strict=True))) for parts in found]


def _common_keys(schema: Schema, candidate: Grouping) -> U64:
    """Frequent values are no groups, and may be placeholders among ids that are."""
    levels = (schema.key_columns[p].level_keys for p in candidate.places[:1])
    return np.concatenate([np.zeros(1, np.uint64), *levels])


def _weigh(grouping: Grouping, rows: _Rows, log_rows: int) -> _Evidence | None:
    """None if hardly any rows share a value."""
    order = np.argsort(rows.key, kind="stable")
    key, stated, serial, clicks, trials = (array[order] for array in rows)
    follows = np.append(False, key[1:] == key[:-1])[: len(key)]
    if follows.sum() < _SIGNIFICANT**2 or not trials.sum():
        return None
    group = np.cumsum(~follows) - 1
    sizes, errors = np.bincount(group), clicks - trials * clicks.sum() / trials.sum()
    squares = np.bincount(group, errors**2)
    products = np.bincount(group, errors) ** 2 - squares
    _, within = np.unique(key + np.where(stated == 0, serial.view(np.uint64), stated), return_counts=True)
    return _Evidence(
        grouping,
        size=float(np.median(sizes[group])),
        repeated=float(follows.mean()),
        correlation=float(products.sum() / ((sizes - 1) @ squares + 1e-300)),
        score=float(products.sum() / np.sqrt(products @ products + 1e-300)),
        near=float((np.diff(serial)[follows[1:]] <= max(_NEAR * log_rows, 1)).mean()),
        chance_near=float(1 - ((1 - _NEAR) ** sizes[group][follows]).mean()),
        stated_size=float(within @ within / len(key)),
    )

"""What changed in a log at some time, and how much of the change in p and in calibration each column explains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
lazy from scipy.special import chdtrc

from clickleaf.data.batch import Batch
from clickleaf.data.hashing import key_of, seed_of, with_rules
from clickleaf.data.log import Log
from clickleaf.data.parsing import labels
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.times import Moment, read_moment
from clickleaf.data.schema import Column
from clickleaf.data.source import Data
from clickleaf.evaluation.segments import NEW, band_edges, banded
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.model.novelty import is_unseen
from clickleaf.model.pairing import paired
from clickleaf.runtime.arrays import F64, Array, Bools
from clickleaf.runtime.errors import InputError

_SAMPLED_ROWS, _SWAPPED_ROWS, _FEWEST_ROWS = 200_000, 20_000, 100
_BANDS, _VALUES = 10, 30
_LEAST_MOVE, _FALSE_ALARMS, _MOST_EXTRAPOLATION = 0.02, 0.01, 3.0
_UNEVENNESS = 1.5  # turnover comes in lumps, as when one large campaign ends
_ANY_CASE = with_rules(seed_of(""), True, False)


class Side(msgspec.Struct, frozen=True):
    rows: int
    mean_p: float
    click_rate: float
    calibration: float | None


class ColumnDrift(msgspec.Struct, frozen=True):
    name: str
    how: str
    moved: float
    """The share of rows that would need another value for the column to be as it was."""
    p_change: float
    calibration_change: float
    """The relative changes that it explains."""


class Drift(msgspec.Struct, frozen=True):
    before: Side
    after: Side
    summary: str
    columns: list[ColumnDrift]
    """Those that moved beyond chance and beyond their own gradual drift, the most to blame first."""


class _Rows(NamedTuple):
    """A sample of one side, in time order."""

    batch: Batch
    p: F64
    side: Side


def drift(
    model: ClickModel | ClassModel, data: Data, at: Moment, *, where: Mapping[str, Any] | None = None, **reading: Any
) -> Drift:
    """Compare the labelled rows before `at` with the rest. `where` keeps those with some columns' given values."""
    if not isinstance(model, ClickModel) or not model.config.time:
        raise InputError("drift needs a click model that was trained with --time.")
    log = model.open(data, **{"presampled_negatives": 1.0} | reading)
    before, after = _sides(model, log, read_moment(at, "--at", model.config.timezone), where or {})
    columns = [column for column in model.schema.columns if not column.is_derived]
    found = filter(None, (_examine(model, column, before, after, _FALSE_ALARMS / len(columns)) for column in columns))
    blamed = [column for _, column in sorted(found, key=lambda pair: -pair[0])]
    summary = f"Mean p changed by {after.side.mean_p / before.side.mean_p - 1:+.1%}"
    summary += f", and calibration by {np.expm1(_calibration_change(before, after)):+.1%}. "
    summary += f"{blamed[0].name} is the most to blame." if blamed else "No column moved: any change is in the clicks."
    return Drift(before.side, after.side, summary, blamed)


def _sides(model: ClickModel, log: Log, at: float, where: Mapping[str, Any]) -> list[_Rows]:
    schema = model.schema.read_as(log.config)

    def matches(chunk: Chunk) -> Bools:
        wanted = labels.label_keys(list(map(str, where.values())), _ANY_CASE)
        found = [
            read_keys(schema.cells(chunk, name), _ANY_CASE) == key for name, key in zip(where, wanted, strict=True)
        ]
        return np.asarray(np.all([np.ones(chunk.rows, bool), *found], axis=0))

    samples, totals, random = [list[Batch](), list[Batch]()], np.zeros((2, 4)), np.random.default_rng(0)
    model.find_cut(log)
    for batch in log.batches(model.schema, {"(where)": matches}, list(where)):
        for number, parts in enumerate(samples):
            if not (rows := batch.take(batch.passthrough["(where)"] & ((batch.time >= at) == number))):
                continue
            p, (clicks, trials) = model.probabilities(_as_stale(model, rows)), rows.true_counts()
            totals[number] += len(rows), trials.sum(), clicks.sum(), p @ trials
            parts.append(replace(rows, passthrough={"draw": random.random(len(rows)), "p": p}))
            if sum(map(len, parts)) > 2 * _SAMPLED_ROWS:
                parts[:] = [_lowest_draws(parts)]
    if totals[:, 0].min() < _FEWEST_ROWS:
        counts = "{:,.0f} rows before --at and {:,.0f} from then on".format(*totals[:, 0])
        raise InputError(
            f"{log.name} has {counts}{' that match --where' * bool(where)}. Each side needs {_FEWEST_ROWS}."
        )
    sides = [
        Side(round(rows), due / trials, seen / trials, due / seen if seen else None)
        for rows, trials, seen, due in totals.tolist()
    ]
    return [
        _Rows(rows, rows.passthrough["p"], side) for rows, side in zip(map(_lowest_draws, samples), sides, strict=True)
    ]


def _as_stale(model: ClickModel, rows: Batch) -> Batch:
    """So that the steady head scores both sides: the fresh one would count only for rows just after its last update."""
    return replace(rows, time=np.full(len(rows), -np.inf)) if model.fresh else rows


def _lowest_draws(parts: list[Batch]) -> Batch:
    rows = Batch.concatenate(parts)
    rows = rows.take(np.argsort(rows.passthrough["draw"])[:_SAMPLED_ROWS])
    return rows.take(np.argsort(rows.time, kind="stable"))


def _cells(model: ClickModel, column: Column, before: Batch, after: Batch) -> tuple[list[str], list[Array]]:
    """A few kinds of value, and each side's rows' places among them."""
    schema, sides = model.schema, (before, after)
    number, place = schema.record_places.get(column.name, (-1, -1))
    if column.length:
        return _vector_cells([rows.numbers[schema.vector_rows[column.name]] for rows in sides])
    if place < 0 or (number >= 0 and not column.few_values):
        if number >= 0:
            values = [rows.numbers[number] for rows in sides]
        else:
            bags = (rows.bags.only(rows.bags.columns == schema.bag_columns.index(column)) for rows in sides)
            values = [np.diff(bag.offsets).astype(np.float64) for bag in bags]
        edges = np.union1d(*(band_edges(own, _BANDS) for own in values))
        names, places = zip(*(banded(own, edges) for own in values), strict=True)
        return [name + " entries" * (number < 0) for name in names[0]], list(places)
    keys, counts = np.unique(both := np.concatenate([rows.keys[place] for rows in sides]), return_counts=True)
    known = dict(zip(column.level_keys.tolist(), column.levels, strict=True)) | {int(key_of(column.seed, "")): ""}
    common = np.union1d(keys[np.argsort(-counts)[:_VALUES]], np.array(list(known), np.uint64))
    found = np.searchsorted(common, both).clip(max=len(common) - 1)
    found = np.where(
        is_unseen(model, place, both), len(common), np.where(common[found] == both, found, len(common) + 1)
    )
    spelled = [known.get(key, "one rarer value") or "(missing)" for key in common.tolist()]
    return [*spelled, NEW, "the rare values"], np.split(found, [len(before)])


def _vector_cells(sides: list[F64]) -> tuple[list[str], list[Array]]:
    """By length, and by the sign of the first part, which a vector from another model is unlikely to keep both of."""
    values = [np.copysign(np.linalg.norm(parts, axis=0), parts[0]) for parts in sides]
    edges = np.union1d(*(band_edges(own, _BANDS) for own in values))
    names, places = zip(*(banded(own, edges) for own in values), strict=True)
    return [f"signed length {name}" for name in names[0]], list(places)


def _examine(
    model: ClickModel, column: Column, before: _Rows, after: _Rows, chance: float
) -> tuple[float, ColumnDrift] | None:
    """How much it is to blame, and why."""
    names, places = _cells(model, column, before.batch, after.batch)

    def shares(own: Array) -> F64:
        return np.asarray(np.bincount(own, minlength=len(names)) / len(own))

    def distance(one: Array, other: Array) -> float:
        return float(np.abs(shares(one) - shares(other)).sum() / 2)

    was, now, pooled = shares(places[0]), shares(places[1]), shares(np.concatenate(places))
    surprise = np.sum((now - was) ** 2 / (pooled + 1e-12)) / sum(1 / len(own) for own in places)
    # What each side's halves differ by, by chance or by turnover, is to be expected between the sides too.
    size = sum(rows.side.rows for rows in (before, after))
    halves = (distance(*np.array_split(own, 2)) for own in places)
    usual = min(
        d * min(size / rows.side.rows, _MOST_EXTRAPOLATION) for d, rows in zip(halves, (before, after), strict=True)
    )
    moved = distance(*places)
    if moved - _UNEVENNESS * usual < _LEAST_MOVE or chdtrc(max(np.count_nonzero(pooled) - 1, 1), surprise) > chance:
        return None
    on_p, change = _effect_on_p(model, column, before.batch, after.batch), _calibration_change(before, after)
    # Either p followed values that the clicks did not, or rows came in which p was wrong.
    effects = np.array([on_p, _effect_of_mix(after, (was / (now + 1e-12))[places[1]])]) * np.sign(change)
    on_calibration = float(np.sign(change) * np.clip(effects.max(), 0, abs(change)))
    grown, shrunk = int(np.argmax(now - was)), int(np.argmin(now - was))
    how = "; ".join(f"{names[n]}: {was[n]:.0%} to {now[n]:.0%} of rows" for n in (grown, shrunk))
    found = ColumnDrift(
        column.name, _medians(model, column, before, after) + how, moved, *np.expm1([on_p, on_calibration]).tolist()
    )
    return moved - usual + abs(on_p) + abs(on_calibration), found


def _medians(model: ClickModel, column: Column, *sides: _Rows) -> str:
    number = model.schema.record_places.get(column.name, (-1,))[0]
    values = [rows.batch.numbers[number] for rows in sides] if number >= 0 else []
    medians = {float(np.nanmedian(own)): None for own in values if not np.isnan(own).all()}
    return "median {:.4g} to {:.4g}; ".format(*medians) if len(medians) == 2 else ""


def _effect_on_p(model: ClickModel, column: Column, before: Batch, after: Batch) -> float:
    """Later rows given other later rows' values in the column, against earlier rows': both are equally made up."""
    random = np.random.default_rng(0)
    rows, *donors = (side.take(random.integers(0, len(side), _SWAPPED_ROWS)) for side in (after, after, before))
    now, was = (
        model.probabilities(_as_stale(model, paired(model.schema, rows, d, [column.name]))).mean() for d in donors
    )
    return float(np.log(now / was))


def _effect_of_mix(after: _Rows, weights: F64) -> float:
    """The later calibration, against what it would be with the earlier mix of the column's values."""
    clicks, trials = after.batch.true_counts()
    due = after.p * trials
    return float(np.log((due.sum() + 1) / (clicks.sum() + 1) * (weights @ clicks + 1) / (weights @ due + 1)))


def _calibration_change(before: _Rows, after: _Rows) -> float:
    was, now = before.side.calibration, after.side.calibration
    return float(np.log(now / was)) if was and now else 0.0

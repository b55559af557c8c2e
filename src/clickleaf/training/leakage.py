"""Refusing columns that are the label in disguise, which were filled in after the click."""

from collections.abc import Iterator, Sequence

import numpy as np

from clickleaf import metrics
from clickleaf.data.batch import Batch
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.schema import Column, Schema
from clickleaf.features.folds import Folds
from clickleaf.features.grouping import Grouping
from clickleaf.model.importance import gain_by_column
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.errors import InputError, listed
from clickleaf.training.calibration.level import Scored
from clickleaf.training.dataset import Dataset
from clickleaf.training.treatments import count, start_treatments
from clickleaf.trees.growing import Grower, TreeParameters

_ROWS_PER_CLASS = 1000
_FEWEST_PER_CLASS = 15  # with fewer, an honest column could separate them by luck
_MOST_ERRORS = 0.005
_CHANCE_ROUGHNESS = 0.34  # the mean of z² / (1 + z²)
_SUSPECT_AUC, _LEAKING_AUC = 0.95, 0.985
_GROWN_ROWS, _PARAMETERS, _TREES = 40_000, TreeParameters(15, 0.2), 100


def refuse_leaks(schema: Schema, sample: Batch) -> None:
    """One that alone tells nearly every click from every non-click, or a report's click rate."""
    for column in _separating_columns(schema, sample):
        if _is_checked(schema, column):
            raise _refusal(
                column.sources or [column.name], "alone, it tells clicks from other rows almost without error"
            )
    for column in _rate_columns(schema, sample) if schema.config.out_of else ():
        if _is_checked(schema, column):
            raise _refusal([column.name], "it tells each row's clicks more exactly than chance would let any forecast")


def refuse_joint_leak(schema: Schema, sample: Sequence[Batch], grouping: Grouping, held_out: Scored) -> None:
    """Those that nearly decide the label together. Only a model that scores very well is worth the search."""
    checked = {column.name for column in schema.columns if _is_checked(schema, column)}
    if not checked or not _auc(*held_out) > _SUSPECT_AUC:
        return
    step = sum(map(len, sample)) // _GROWN_ROWS + 1
    rows = Batch.concatenate([part.take(np.arange(0, len(part), step)) for part in sample])
    folds = Folds(len(rows), False, schema.config.seed, grouping)
    treatments = start_treatments(schema, rows, folds, float(rows.trials.sum()))
    tested = folds.of(rows) < folds.count // 3
    count(treatments, [rows.take(~tested)], folds)
    variables = treatments.variables(schema)
    kept = np.flatnonzero([set(variable.sources) <= checked for variable in variables])
    train, test = (
        Dataset(part, treatments.matrix(part, folds.of(part))[kept]) for part in map(rows.take, (~tested, tested))
    )
    if not len(kept) or min(train.batch.rarer_outcomes(), test.batch.rarer_outcomes()) < _FEWEST_PER_CLASS:
        return
    grown = train.tree_rows(float(metrics.logit(np.divide(*np.sum(rows.true_counts(), axis=1)))))
    forest = Grower(grown, schema.config.seed, parallel.thread_count(schema.config.threads)).grow(_PARAMETERS, _TREES)
    auc = _auc(forest.route(test.tree_rows(0).matrix, 0)[0], test.batch)
    if auc - 2 * np.sqrt((1 - auc + 1 / len(rows)) / 3 / test.batch.rarer_outcomes()) > _LEAKING_AUC:
        gains = gain_by_column([variables[n] for n in kept], forest)
        names = [
            name for name in sorted(gains, key=lambda name: -gains[name]) if gains[name] > sum(gains.values()) / 20
        ]
        sources = {column.name: column.sources or [column.name] for column in schema.columns}
        blamed = dict.fromkeys(source for name in names or gains for source in sources[name])
        raise _refusal(list(blamed), f"with an AUC of {auc:.3f} on held-out rows, the label is nearly decided")


def _is_checked(schema: Schema, column: Column) -> bool:
    allowed = set(map(fold, schema.config.allow)) & set(map(fold, (column.name, *column.sources)))
    return not column.clock and column.kind != "sparse" and not allowed


def _refusal(names: Sequence[str], reason: str) -> InputError:
    subject = f"Column {names[0]!r} gives" if len(names) == 1 else f"Columns {listed(names)} give"
    return InputError(
        f"{subject} the label away: {reason}. Pass --ignore {names[0]} to leave out what is filled in after the click, "
        f"or --allow {names[0]} to keep what really is known before."
    )


def _auc(logits: F64, rows: Batch) -> float:
    return metrics.auc(logits, rows.clicks, rows.trials) or 0.0


def _separating_columns(schema: Schema, sample: Batch) -> Iterator[Column]:
    classes = np.flatnonzero(sample.clicks > 0), np.flatnonzero(sample.clicks == 0)
    count = min(*map(len, classes), _ROWS_PER_CLASS)
    if count < _FEWEST_PER_CLASS:
        return
    random = np.random.default_rng(0)  # evenly spaced rows could all fall on one slot of a page
    rows = np.concatenate([random.choice(members, count, replace=False) for members in classes])
    clicked = np.arange(2 * count) < count
    scores = [
        *zip(schema.key_columns, (_others_rate(keys[rows], clicked) for keys in sample.keys), strict=True),
        *(
            (column, np.nan_to_num(sign * values[rows], nan=missing))
            for column, values in zip(schema.number_columns, sample.numbers, strict=True)
            for sign in (1, -1)
            for missing in ((-1e308, 1e308) if np.isnan(values[rows]).any() else (0,))
        ),
    ]
    yield from (column for column, score in scores if _errors(score, clicked) <= _MOST_ERRORS * len(rows))


def _rate_columns(schema: Schema, sample: Batch) -> Iterator[Column]:
    """Even the true rate leaves a count's own noise. So neighbours in a column's order, or in that of the column over
    the impressions, differ by at least that much, unless the column was computed from the clicks."""
    distinct = np.unique(sample.digests(), return_index=True)[1][: 5 * _ROWS_PER_CLASS]
    clicks, trials = (counts[distinct] for counts in sample.true_counts())
    counted = (trials >= 2) & np.isclose(clicks, clicks.round())
    rates, trials = clicks[counted] / trials[counted], trials[counted]

    def roughness(score: F64) -> float:
        """Its upper bound."""
        order = np.argsort(score, kind="stable")[: np.count_nonzero(~np.isnan(score))]
        noise, gaps = (rates * (1 - rates) / (trials - 1))[order], np.diff(rates[order]) ** 2
        totals = gaps + noise[1:] + noise[:-1]
        pairs = np.count_nonzero(totals)
        return float((gaps / (totals + 1e-300)).sum() / pairs + 0.5 / np.sqrt(pairs)) if pairs else np.inf

    least = min(roughness(trials), _CHANCE_ROUGHNESS) / 2  # a report may list only rows that were clicked
    for column, values in zip(schema.number_columns, sample.numbers[:, distinct[counted]], strict=True):
        if min(roughness(values), roughness(values / trials)) < least:
            yield column


def _others_rate(keys: Array, clicked: Array) -> Array:
    """The click rate of the other rows with the same key."""
    _, level, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray((np.bincount(level, clicked)[level] - clicked + 0.5) / counts[level])


def _errors(score: Array, clicked: Array) -> int:
    """The fewest errors of any rule that calls high scores clicks."""
    high, low = np.sort(score[clicked]), np.sort(score[~clicked])
    return int((np.searchsorted(high, high) + len(low) - np.searchsorted(low, high)).min())

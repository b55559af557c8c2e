"""Fitting treatments: counting click rates over the whole log, and choosing crosses on its sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import Batches
from clickleaf.features.crosses import screen_crosses
from clickleaf.features.design import significance
from clickleaf.features.folds import Folds
from clickleaf.features.pagerank import NodeRanks
from clickleaf.features.rates import Cross, Rates
from clickleaf.features.treatments import Treatments
from clickleaf.model.click_model import ClickModel
from clickleaf.model.importance import gain_by_column
from clickleaf.runtime import parallel, progress
from clickleaf.training.dataset import Dataset, DatasetBuilder
from clickleaf.training.recipes import recipe_for
from clickleaf.training.splitting import TrainingData, split
from clickleaf.trees.growing import Grower, TreeParameters

_SCREENED_ROWS = 150_000
_SCREENED_COLUMNS = 22
_FIRST_PARAMETERS, _FIRST_TREES = (
    TreeParameters(15, 0.08, 0.3),
    12,
)  # a full fit would leave residuals that it has memorised
_NOISE_P_VALUE = 0.05


def named_crosses(schema: Schema) -> list[Cross]:
    """Without their idle clocks."""
    named = ({schema.key_index(name, "A cross") for name in names} for names in schema.config.crosses)
    crosses = (tuple(sorted(n for n in cross if not schema.key_columns[n].idle)) for cross in named)
    return list(dict.fromkeys(cross for cross in crosses if len(cross) > 1))


def fit_treatments(
    data: TrainingData, builder: DatasetBuilder, bias: float, live: ClickModel | None
) -> tuple[Treatments, list[Cross]]:
    """Counted on the training rows alone. With the crosses that were found."""
    schema, folds = data.schema, data.folds
    train = builder.in_period(split(data.sample, folds)[0])
    treatments = start_treatments(schema, train, folds, data.partitions.trials, live)
    count_log(treatments, data, builder, held_out=False)
    prune_codes(schema, treatments, train, folds)
    if found := find_crosses(schema, treatments, train, folds, bias, recipe_for(data.config).crosses):
        count_log(treatments, data, builder, held_out=False, crosses=found)
    treatments.crosses += found
    return treatments, found


def start_treatments(
    schema: Schema, sample: Batch, folds: Folds, trials: float, live: ClickModel | None = None
) -> Treatments:
    config = schema.config
    rates = Rates.empty(folds.count, config.memory_bytes // 3, trials)
    if live and live.treatments:
        graphs = live.treatments.graphs
    else:
        graphs = [NodeRanks.of(graph, schema) for graph in config.pagerank]
    treatments = Treatments.plan(schema, sample, rates, graphs)
    treatments.crosses += named_crosses(schema)
    return treatments


def prune_codes(schema: Schema, treatments: Treatments, sample: Batch, folds: Folds) -> None:
    """Drop the codes of columns that have no frequent value and look like noise, such as unique ids.

    Other variables stay whatever their score: trees find interactions that a single score cannot see.
    """
    sample = sample.take(np.arange(0, len(sample), len(sample) // _SCREENED_ROWS + 1))
    plain = [cross for cross in treatments.crosses if len(cross) == 1 and not schema.key_columns[cross[0]].levels]
    codes, fold_of_row = np.empty((2, len(sample)), np.float32), folds.of(sample)
    for cross in (cross for cross in plain if not schema.key_columns[cross[0]].clock):
        treatments.rates.codes(sample.keys[cross[0]], fold_of_row, *codes)
        if significance(codes, sample).min() > _NOISE_P_VALUE and treatments.width > 2:
            treatments.crosses.remove(cross)


def count(treatments: Treatments, batches: Batches, folds: Folds) -> None:
    _count(batches, treatments.rates, lambda batch: batch, folds, treatments.crosses, True)


def count_log(
    treatments: Treatments, data: TrainingData, builder: DatasetBuilder, held_out: bool, crosses: Sequence[Cross] = ()
) -> None:
    """Count one side of the split, which is new to the table; or just `crosses`, for rows that it has had."""
    partitions = data.partitions.after(data.folds.first_held_out) if held_out else data.partitions
    rates, pick = treatments.rates, partial(replace(builder, treatments=None).counted, held_out)
    keyed = list(crosses or treatments.crosses)
    partitions.fold(rates, _count, Rates.merge, pick, data.folds, keyed, not crosses, start=rates.blank())


def _count(
    batches: Batches, rates: Rates, pick: Callable[[Batch], Batch], folds: Folds, crosses: list[Cross], new_rows: bool
) -> None:
    for batch in filter(len, parallel.ahead(map(pick, progress.counting(batches, "Counting clicks")), None)):
        fold_of_row = folds.of(batch)
        if new_rows:
            rates.count_rows(batch, fold_of_row)
        rates.count(batch, fold_of_row, crosses)


def find_crosses(
    schema: Schema, treatments: Treatments, train: Batch, folds: Folds, bias: float, most: int
) -> list[Cross]:
    """Crosses that explain what a quick first forest leaves over."""
    columns = schema.active_keys
    if not most or len(columns) < 2 or len(train) < 200:
        return []
    batch = train.take(np.arange(0, len(train), len(train) // _SCREENED_ROWS + 1))
    threads = parallel.thread_count(schema.config.threads)
    rows = Dataset(batch, treatments.matrix(batch, folds.of(batch), threads=threads)).tree_rows(bias)
    forest = Grower(rows, schema.config.seed, threads).grow(_FIRST_PARAMETERS, _FIRST_TREES)
    p = rows.observed(forest.route(rows.matrix, 0, threads)[0])
    gains = gain_by_column(treatments.variables(schema), forest)
    ranked = sorted(range(len(columns)), key=lambda column: -gains[columns[column].name])
    weights = batch.trials / batch.trials.mean()
    residuals, curvatures = batch.clicks / batch.trials.mean() - p * weights, p * (1 - p) * weights
    with progress.task("Screening crosses"):
        found = screen_crosses(
            batch.keys,
            ranked[:_SCREENED_COLUMNS],
            residuals.astype(np.float32),
            curvatures.astype(np.float32),
            most,
            threads,
        )
    return [cross for cross in found if cross not in treatments.crosses]

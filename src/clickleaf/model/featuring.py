"""Fitting the features: counting click rates over the whole log, and choosing crosses on its sample."""

from collections.abc import Callable

import numpy as np

from clickleaf import parallel, progress
from clickleaf.data.batch import Batch
from clickleaf.data.chunk import fold
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Batches, Spool
from clickleaf.errors import InputError, suggest
from clickleaf.features.crosses import screen_crosses
from clickleaf.features.design import significance
from clickleaf.features.folds import Folds
from clickleaf.features.pagerank import NodeRanks
from clickleaf.features.rates import Cross, Rates
from clickleaf.features.treatments import Treatments
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Head
from clickleaf.model.importance import gain_by_column
from clickleaf.model.sample import Part
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import Grower, Style
from clickleaf.trees.importers import import_file

_SCREENED_ROWS = 150_000
_SCREENED_COLUMNS = 22
_FIRST_STYLE, _FIRST_TREES = Style(15, 0.08, 0.3), 12  # a full fit would leave residuals that it has memorised
_NOISE_P_VALUE = 0.05


def named_crosses(schema: Schema) -> list[Cross]:
    """Without their idle clocks."""
    named = ({schema.key_index(name, "A cross") for name in names} for names in schema.config.crosses)
    crosses = (tuple(sorted(n for n in cross if not schema.key_columns[n].idle)) for cross in named)
    return list(dict.fromkeys(cross for cross in crosses if len(cross) > 1))


def start_treatments(
    schema: Schema, sample: Batch, folds: Folds, trials: float, inherited: ClickModel | None = None
) -> Treatments:
    config = schema.config
    rates = Rates.empty(folds.count, config.memory_bytes // 3, trials)
    if inherited and inherited.treatments:
        graphs = inherited.treatments.graphs
    else:
        graphs = [NodeRanks.of(graph, schema) for graph in config.pagerank]
    treatments = Treatments.plan(schema, sample, rates, graphs)
    treatments.crosses += named_crosses(schema)
    treatments.folds_by_content = folds.by_content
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


def count_over(
    spool: Spool, treatments: Treatments, pick: Callable[[Batch], Batch], folds: Folds, crosses: list[Cross] | None
) -> None:
    """Count the picked rows, which are new to the table; or, given `crosses`, just those for rows that it has had."""
    rates, keyed = treatments.rates, treatments.crosses if crosses is None else crosses
    spool.fold(rates, _count, Rates.merge, pick, folds, keyed, crosses is None, start=rates.blank())


def _count(
    batches: Batches, rates: Rates, pick: Callable[[Batch], Batch], folds: Folds, crosses: list[Cross], new_rows: bool
) -> None:
    for batch in filter(len, map(pick, progress.counting(batches, "Counting clicks"))):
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
    rows = Part(batch, treatments.frame(batch, folds.of(batch))).tree_rows(bias)
    threads = parallel.thread_count(schema.config.threads)
    forest = Grower(rows, schema.config.seed, threads).grow(_FIRST_STYLE, _FIRST_TREES)
    p = sigmoid(rows.base + forest.route(rows.frame, 0, threads)[0])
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


def imported_head(schema: Schema, path: str) -> Head:
    """A forest from elsewhere takes the log's numbers by name, or in order if it has no names."""
    trees = import_file(path)
    if trees.recodes_categories:
        raise InputError(f"{path} was trained on a frame's own category codes, which a log lacks. Train it on numbers.")
    numbers = [column.name for column in schema.number_columns if not column.clock]
    places = {fold(name).replace(" ", "_"): place for place, name in enumerate(numbers)}
    if not trees.names and len(numbers) != trees.features:
        raise InputError(
            f"{path} takes {trees.features} unnamed features, and the log has {len(numbers)} numeric columns. "
            "Use --ignore and --numeric to make them agree."
        )
    for name in trees.names:
        if fold(name).replace(" ", "_") not in places:
            raise InputError(f"{path} needs the numeric column {name!r}. {suggest(name, numbers)} (See --numeric.)")
    taken = [places[fold(name).replace(" ", "_")] for name in trees.names] or list(range(len(numbers)))
    return Head(0.0, Forest(trees), trees.sigmoid or 1.0, taken)

"""Choosing how a head's trees grow, and how many there are."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clickleaf.config.training import Config
from clickleaf.features.variables import Variable, coarse
from clickleaf.metrics import log_loss
from clickleaf.runtime import parallel
from clickleaf.training.dataset import Dataset
from clickleaf.training.recipes import recipe_for
from clickleaf.training.validation import can_validate
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import MOST_TREES, Grower, TreeParameters, TreeRows

_FINAL_RATE = 0.06
_REGROWTH = {False: 1.2, True: 1.5}  # more rows and shorter steps bear more trees, above all with random thresholds
_PILOT_RATE, _PILOT_TREES = 0.3, 10
_CLOSE, _FEW_ROWS = 1.01, 50_000


def search(
    config: Config,
    splits: Iterable[tuple[Dataset, Dataset]],
    train: Dataset,
    validation: Dataset,
    bias: float,
    variables: list[Variable],
    small: bool,
) -> tuple[TreeParameters, Forest]:
    """The recipe's best parameters, and their forest. With too few validation rows, it goes by the `splits`."""
    grower = Grower(train.tree_rows(bias), config.seed, parallel.thread_count(config.threads), coarse(variables))
    rows = validation.tree_rows(bias) if can_validate(validation.batch) else None
    binned = [] if rows else [(grower.binned(a.tree_rows(bias)), grower.binned(b.tree_rows(bias))) for a, b in splits]

    def trial(parameters: TreeParameters) -> tuple[float, TreeParameters, Forest]:
        if rows is None:
            count, loss = grower.cross_validate(parameters, binned)
            return loss, parameters, grower.grow(parameters, config.trees or count)
        forest = grower.grow(_slowed(parameters, config.trees) if config.trees else parameters, config.trees, rows)
        return _loss(forest, rows), parameters, forest

    choices = _after_pilot_runs(config, grower, rows, small) if rows else recipe_for(config).trees
    return min(parallel.side_by_side(trial, choices, config.threads), key=lambda tried: tried[0])[1:]


def _after_pilot_runs(config: Config, grower: Grower, validation: TreeRows, small: bool) -> tuple[TreeParameters, ...]:
    """The choice that leads after a few long steps. A small log also tries those close behind, and a tiny one all."""

    def pilot_run(parameters: TreeParameters) -> float:
        return _loss(grower.grow(replace(parameters, rate=_PILOT_RATE), _PILOT_TREES), validation)

    choices = recipe_for(config).trees
    if len(choices) == 1 or (small and grower.rows < _FEW_ROWS):
        return choices
    losses = parallel.side_by_side(pilot_run, choices, config.threads)
    return tuple(c for c, loss in zip(choices, losses, strict=True) if loss <= min(losses) * (_CLOSE if small else 1))


def final_growth(config: Config, parameters: TreeParameters, trial: Forest) -> tuple[TreeParameters, int]:
    """How to grow the trial forest again, on more rows and with shorter steps."""
    slow = _slowed(parameters, config.trees)
    count = round(_REGROWTH[parameters.random_thresholds] * len(trial) * parameters.rate / slow.rate)
    return slow, config.trees or min(MOST_TREES, count)


def _slowed(parameters: TreeParameters, trees: int | None) -> TreeParameters:
    """A short forest that the user asked for needs long steps."""
    return replace(parameters, rate=float(np.clip(8 / trees, _FINAL_RATE, 0.3)) if trees else _FINAL_RATE)


def _loss(forest: Forest, rows: TreeRows) -> float:
    return log_loss(rows.observed(forest.route(rows.matrix, 0)[0]), rows.clicks, rows.trials)

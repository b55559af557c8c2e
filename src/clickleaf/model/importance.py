"""Which columns matter: to a whole model's predictions, and to a forest's splits."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.parsing.chunk import fold
from clickleaf.data.schema import Column
from clickleaf.features.variables import Variable
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.model.pairing import paired
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F64
from clickleaf.trees.forest import Forest

_SCORED_VALUES, _MOST_ROUNDS = 4_000_000, 8


class Importance(msgspec.Struct, frozen=True):
    column: str
    share: float
    historical_share: float
    """The part of `share` that comes from historical variables."""


def is_historical(model: ClickModel, variable: Variable) -> bool:
    """The user's marks come first: a column may itself hold a past click rate."""
    sources = set(map(fold, variable.sources))
    if sources & set(map(fold, model.config.historical)):
        return True
    return variable.historical and not (sources and sources <= set(map(fold, model.config.contextual)))


def gain_by_column(variables: list[Variable], forest: Forest) -> defaultdict[str, float]:
    """What each column gains without the help of another. It is never quite 0."""
    gains: defaultdict[str, float] = defaultdict(lambda: 1e-9)
    for variable, gain in zip(variables, forest.trees.gain_by_feature().tolist(), strict=True):
        if len(variable.sources) == 1:
            gains[variable.sources[0]] += gain
    return gains


def importance(model: ClickModel) -> list[Importance]:
    """Largest first, by the loss that typical rows would gain from another row's value in the column.

    That is measured against the model's own predictions, so it needs no labels. Only the trees' splits can say which
    part is historical.
    """
    if (probe := model.probe) is None:
        return []
    schema, head = model.schema, model.heads[-1]
    rounds = np.clip(_SCORED_VALUES // (len(probe) * len(schema.columns) ** 2), 1, _MOST_ROUNDS)
    places = np.tile(np.arange(len(probe)), rounds)
    rows, others = probe.take(places), probe.take(np.random.default_rng(0).permutation(places))
    latest = model.history and model.history.known_until

    def logits(batch: Batch) -> F64:
        """Of every head, as of the last update."""
        read = model.read(replace(batch, time=np.full(len(batch), latest)) if latest else batch)
        return np.array([output.logits for output in model.forward(read, every_head=True).heads.values()])

    own = logits(rows)

    def gained(column: Column) -> float:
        moved = logits(paired(schema, rows, others, [column.name]))
        return float(np.sum((sigmoid(moved) - sigmoid(own)) * (moved - own)))

    gains = list(parallel.in_order(gained, schema.columns, model.config.threads))
    in_trees = split_importance(model, model.variables(head), head.forest) if head.forest else []
    historical = {entry.column: entry.historical_share / entry.share for entry in in_trees if entry.share}
    shares = {column.name: gain / (sum(gains) or 1.0) for column, gain in zip(schema.columns, gains, strict=True)}
    ranked = sorted(shares, key=lambda name: -shares[name])
    return [Importance(name, shares[name], shares[name] * historical.get(name, 0.0)) for name in ranked]


def split_importance(model: ClickModel, variables: list[Variable], forest: Forest) -> list[Importance]:
    """The loss that the trees' splits saved, largest first. Overall history counts toward the time column.

    A cross's gain is split by what its columns gain alone, so that noise gets no credit for its company.
    """
    by_variable = list(zip(variables, forest.trees.gain_by_feature().tolist(), strict=True))
    alone = gain_by_column(variables, forest)
    gains = dict.fromkeys((column.name for column in model.schema.columns), 0.0)
    historical: defaultdict[str, float] = defaultdict(float)
    for variable, gain in by_variable:
        sources = variable.sources or (model.config.time or "",)
        for source in sources:
            part = gain * alone[source] / sum(alone[name] for name in sources)
            gains[source] = gains.get(source, 0.0) + part
            historical[source] += part * is_historical(model, variable)
    total = sum(gains.values()) or 1.0
    ranked = sorted(gains, key=lambda name: -gains[name])
    return [Importance(name, gains[name] / total, historical[name] / total) for name in ranked]

"""Which columns matter: the trees' cumulative loss reduction, summed over what each column gave rise to."""

from collections import defaultdict

import msgspec

from clickleaf.data.parsing.chunk import fold
from clickleaf.features.variables import Variable
from clickleaf.model.click_model import ClickModel
from clickleaf.trees.forest import Forest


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
    head = model.heads[-1]
    return [] if head.forest is None else importance_of(model, model.variables(head), head.forest)


def importance_of(model: ClickModel, variables: list[Variable], forest: Forest) -> list[Importance]:
    """Largest first. Overall history counts toward the time column.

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

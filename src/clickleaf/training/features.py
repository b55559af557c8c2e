"""The second stage: all that the heads share. Position bias, treatments, crosses and history."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clickleaf import metrics
from clickleaf.data.batch import Batch
from clickleaf.features.history import History
from clickleaf.features.offsets import Periods, PositionBias, with_position_bias
from clickleaf.features.rates import Cross
from clickleaf.features.treatments import Treatments
from clickleaf.learners import learner_named
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Head
from clickleaf.runtime import progress
from clickleaf.training.calibration.level import Scored
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import DatasetBuilder
from clickleaf.training.last_layer import LastLayer
from clickleaf.training.recipes import recipe_for
from clickleaf.training.splitting import TrainingData
from clickleaf.training.treatments import fit_treatments, named_crosses

_HISTORY_CROSSES = 6


@dataclass(frozen=True)
class Features:
    data: TrainingData
    """With each row's position term and history attached."""
    model: ClickModel
    """It has the features, and a head that predicts the overall level alone."""
    periods: Periods
    found_crosses: list[Cross]
    position_bias: PositionBias | None
    """None also where the rows come with their offsets."""

    @property
    def bias(self) -> float:
        return self.model.steady.bias

    def builder(self, fresh: bool) -> DatasetBuilder:
        data = self.data
        return DatasetBuilder(data.config, data.folds, self.periods, self.position_bias, self.model.treatments, fresh)

    def last_layer(self, fresh: bool) -> LastLayer:
        found = self.found_crosses if learner_named(self.data.config.learner).takes_crosses else []
        sampled = not self.data.sampling.keeps_all
        return LastLayer(self.data.schema, named_crosses(self.data.schema) + found, self.data.bits, fresh, sampled)


def fit_features(data: TrainingData, checkpoints: Checkpoints, live: ClickModel | None = None) -> Features:
    """A `live` model has read the rows already. Its position bias and history stay."""
    config, periods, bias = data.config, Periods.fit(data.sample), float(metrics.logit(data.click_rate))
    model = ClickModel(schema=data.schema, rows=data.partitions.rows, background=data.click_rate, steady=Head(bias))
    found: list[Cross] = []
    position_bias = PositionBias.fit(data.schema, data.sample) if config.position and not live else None
    model.position_bias = live.position_bias if live else position_bias
    data = replace(data, sample=with_position_bias(data.sample, position_bias))
    if (live or position_bias) and data.sample.offset.any():  # the level is now that of a row with no offset
        bias = model.steady.bias = Scored(data.sample.offset, data.sample).next_shift()
    if recipe_for(config).trees:
        fit = partial(fit_treatments, data, DatasetBuilder(config, data.folds, periods, position_bias), bias, live)
        model.treatments, found = checkpoints.cached("features", tuple[Treatments, list[Cross]], fit)
    if live:
        model.history = live.history
    elif config.label_delay:
        data, model.history = _read_history(data, model, found)
    return Features(data, model, periods, found, position_bias)


def _read_history(data: TrainingData, model: ClickModel, found: list[Cross]) -> tuple[TrainingData, History]:
    """This uses up the log of `data`."""
    singles: list[Cross] = [(n,) for n, column in enumerate(data.schema.key_columns) if not column.clock]
    keyed = singles + named_crosses(data.schema) + found[:_HISTORY_CROSSES] if model.treatments else []
    history = History.empty(data.schema, keyed, float(metrics.sigmoid(np.array(model.steady.bias))))
    with data.partitions as unread, progress.task("Reading history"):
        partitions, history = unread.through(history, partial(_read_and_count, model.position_bias))
    return data.drawn_from(partitions), history


def _read_and_count(position_bias: PositionBias | None, history: History, batch: Batch) -> Batch:
    batch = with_position_bias(batch, position_bias)
    return replace(batch, history=history.read_and_count(batch))

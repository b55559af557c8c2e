"""The last stage: setting the model's level, and recording how it did."""

import numpy as np
from msgspec.structs import replace

from clickleaf import metrics
from clickleaf.data.batch import Batch
from clickleaf.features.offsets import volatility
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64
from clickleaf.training.dataset import Dataset, head_logits
from clickleaf.training.plan import Plan
from clickleaf.training.splitting import TrainingData, split
from clickleaf.training.validation import record_held_out

_LEVEL_HALVINGS = 3  # of a row's weight, from the end of the log to its start


def calibrate(model: ClickModel, plan: Plan, dataset: Dataset, data: TrainingData) -> ClickModel:
    """The steady head is shrunk only now: beforehand, its learner would make up for that."""
    steady, treatments = model.steady.shrunk(plan.steady.lasting_share), model.treatments
    logits = head_logits(steady, dataset, data.sample, data.config.threads)
    steady.bias += level_shift(logits, data.sample, data.partitions.rows)
    model = replace(
        model,
        steady=steady,
        treatments=treatments and replace(treatments, rates=treatments.rates.frozen()),
        volatility=volatility(data.sample, logits) if data.config.time else 0.0,
    )
    model.keep_probe(data.sample)
    validation = split(data.sample, data.folds)[1]
    rows = len(validation) if data.folds.by_content else data.folds.held_out_rows()
    record_held_out(model, validation, plan.validation_logits, rows)
    return model


def level_shift(logits: F64, sample: Batch, rows: int) -> float:
    """What makes the mean prediction right. Later rows count for more, as the future is likelier to resemble them."""
    weights = np.exp2(_LEVEL_HALVINGS * (sample.serial / rows - 1))
    counts = weights * sample.clicks, weights * sample.trials
    return metrics.level_shift(logits, *counts, sample.kept_negatives, sample.coverage)

"""Training a model for a label with many classes."""

from dataclasses import replace
from functools import partial

import numpy as np

from clickleaf import progress
from clickleaf.arrays import F64
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Spool
from clickleaf.errors import InputError
from clickleaf.features.folds import Folds
from clickleaf.features.inputs import Inputs
from clickleaf.learners import learner_named
from clickleaf.model.class_model import ClassModel
from clickleaf.model.featuring import named_crosses
from clickleaf.model.head import Encoder, Layer
from clickleaf.model.sample import split, table_bits
from clickleaf.model.tuning import Trial, blueprint_for, create, search_rate, with_early_stopping

_MOST_SAMPLED_ROWS = 200_000
_SEARCH_BUDGET = 2e8  # rows times scores a row, above which one pass at the default rate must do
_BINARY_OPTIONS = ("out_of", "positive", "position", "baseline", "label_delay", "forest", "trees", "top_features")


def fit_classes(schema: Schema, spool: Spool) -> ClassModel:
    config, classes = schema.config, len(schema.classes)
    binary = [name for name in _BINARY_OPTIONS if getattr(config, name)]
    if binary or config.keep_negatives < 1 or config.presampled_negatives < 1:
        raise InputError(
            f"--learner {config.learner} cannot use --{(binary or ['keep_negatives'])[0].replace('_', '-')}."
        )
    counts = sum(np.bincount(batch.clicks.astype(np.int64), batch.trials, classes) for batch in spool) + np.zeros(
        classes
    )
    share = min(config.keep_rows, _MOST_SAMPLED_ROWS / spool.rows)
    sample = Batch.concatenate([sampling.keep_rows(batch, share, config.seed) for batch in spool])
    train, held = split(sample, Folds(spool.rows, bool(config.time), config.seed))
    encoder = Encoder(Inputs.plan(schema, sample, named_crosses(schema), 0))
    taught, asked = (encoder(batch, None, None, np.zeros(len(batch))) for batch in (train, held))
    bits = table_bits(spool, len(taught.hashes) / max(taught.rows, 1))
    blueprint = replace(blueprint_for(config, encoder, taught, bits, on_base=False), class_counts=counts)
    work = len(train) * (classes if config.learner == "softmax" else 30 * classes.bit_length())
    searched = work < _SEARCH_BUDGET and len(held) >= 10
    most = config.passes or (learner_named(config.learner).most_passes if searched and share == config.keep_rows else 1)

    def model_with(scale: float) -> ClassModel:
        return ClassModel(schema=schema, rows=spool.rows, layer=Layer(encoder, create(blueprint, scale)), counts=counts)  # type: ignore[arg-type]

    def attempt(scale: float) -> Trial:
        learner = model_with(scale).layer.learner

        def judge() -> tuple[F64, F64]:
            return -np.log(learner.likelihoods(asked) + 1e-15) * asked.trials, np.empty(0)

        return with_early_stopping(partial(learner.learn_pass, taught), judge, most)

    with progress.task("Choosing the learning rate"):
        trial = (
            search_rate(attempt, *((0, 0) if config.rate else (-3, 3)))
            if searched or most > 1
            else Trial(np.empty(0), np.empty(0))
        )
    model, folds = model_with(trial.scale), Folds(spool.rows, bool(config.time), config.seed)
    for _ in range(trial.passes):
        model.learn_all(
            batch.take(~folds.held_out(batch)) for batch in progress.counting(spool, "Learning", spool.rows)
        )
    if len(held):
        model.held_out = model.scores(*model.outcomes(held), held.trials)
    model.learn_all(batch.take(folds.held_out(batch)) for batch in spool)
    return model

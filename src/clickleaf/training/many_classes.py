"""Training a model for a label with many classes."""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from clickleaf.config.training import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partitioned_log import Batches, PartitionedLog
from clickleaf.features.folds import Folds
from clickleaf.features.inputs import Inputs
from clickleaf.learners import learner_named
from clickleaf.learners.base import Examples
from clickleaf.model.class_model import ClassModel
from clickleaf.model.head import Encoder, Layer
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.passes import learn_over
from clickleaf.training.rate_search import Trial, create, learner_spec, search_rate, with_early_stopping
from clickleaf.training.splitting import folds_for, split, table_bits
from clickleaf.training.treatments import named_crosses

_MOST_SAMPLED_ROWS = 200_000
_SEARCH_BUDGET = 2e8  # rows times scores a row, above which one pass at the default rate must do
_BINARY_OPTIONS = ("out_of", "positive", "position", "baseline", "label_delay", "forest", "trees", "top_features")


class _Learned(msgspec.Struct):
    model: ClassModel
    passes: int
    rows: int = 0


def fit_classes(schema: Schema, partitions: PartitionedLog, checkpoints: Checkpoints) -> ClassModel:
    config, classes = schema.config, len(schema.classes)
    binary = [name for name in _BINARY_OPTIONS if getattr(config, name)]
    if binary or config.keep_negatives < 1 or config.presampled_negatives < 1:
        raise InputError(
            f"--learner {config.learner} cannot use --{(binary or ['keep_negatives'])[0].replace('_', '-')}."
        )
    counts = np.sum(list(partitions.each(partial(_class_counts, classes))), axis=0)
    share = min(config.keep_rows, _MOST_SAMPLED_ROWS / partitions.rows)
    sample = Batch.concatenate(list(partitions.each(partial(sampling.some_rows, share, config.seed, "rows"))))
    folds = folds_for(schema, partitions, sample)
    train, validation = split(sample, folds)
    schema = schema.seen_over(train.time)
    encoder = Encoder(Inputs.plan(schema, sample, named_crosses(schema), 0))
    examples, queries = (encoder(batch, None, None, np.zeros(len(batch))) for batch in (train, validation))
    bits = table_bits(partitions, len(examples.hashes) / max(examples.rows, 1))
    spec = replace(learner_spec(config, encoder, examples, bits, on_base=False), class_counts=counts)
    work = len(train) * (classes if config.learner == "softmax" else 30 * classes.bit_length())
    searched = work < _SEARCH_BUDGET and len(validation) >= 10
    most = config.passes or (learner_named(config.learner).most_passes if searched and share == config.keep_rows else 1)

    def model_with(scale: float) -> ClassModel:
        return ClassModel(schema=schema, rows=partitions.rows, layer=Layer(encoder, create(spec, scale)), counts=counts)  # type: ignore[arg-type]

    def attempt(scale: float) -> Trial:
        learner = model_with(scale).layer.learner

        def validate() -> tuple[F64, F64]:
            return -np.log(learner.likelihoods(queries) + 1e-15) * queries.trials, np.empty(0)

        return with_early_stopping(learner, [examples], validate, most)

    if not (learned := checkpoints.recall("learner", _Learned)):
        with progress.task("Choosing the learning rate"):
            trial = Trial(np.empty(0), np.empty(0))
            if searched or most > 1:
                trial = search_rate(attempt, *((0, 0) if config.rate else (-3, 3)))
        learned = _Learned(model_with(trial.scale), trial.passes)
    model: ClassModel = learned.model
    model.grouping = folds.grouping
    learner, encode = model.layer.learner, partial(_examples, config, encoder, folds)
    for rows in learn_over(partitions, learner, partial(encode, False), learned.passes, config.threads, learned.rows):
        learned.rows = rows
        checkpoints.keep("learner", learned)
    if len(validation):
        model.held_out = model.scores(model.terms(validation))
    for _ in learn_over(partitions.after(folds.first_held_out), learner, partial(encode, True), 1, config.threads):
        pass
    return model


def _class_counts(classes: int, batches: Batches) -> F64:
    return np.asarray(np.sum([np.bincount(b.clicks.astype(np.int64), b.trials, classes) for b in batches], axis=0))


def _examples(config: Config, encoder: Encoder, folds: Folds, held_out: bool, batch: Batch) -> Examples:
    rows = sampling.as_configured(batch.take(folds.held_out(batch) == held_out), config)
    return encoder(rows, None, None, np.zeros(len(rows)))

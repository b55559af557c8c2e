"""The network of a log that is larger than its sample. It makes one pass: the training rows, and later the rest."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np

from clickleaf.config.training import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.features.inputs import Inputs
from clickleaf.features.scaling import Scaler
from clickleaf.features.treatments import centred_numbers
from clickleaf.learners import AnyLearner
from clickleaf.learners.base import Examples
from clickleaf.model.head import Encoder, Layer
from clickleaf.runtime.arrays import F64
from clickleaf.training import rate_search
from clickleaf.training.checkpoints import Checkpoints
from clickleaf.training.dataset import DatasetBuilder
from clickleaf.training.features import Features
from clickleaf.training.passes import learn_over

_MOST_BITS = 22


class _Progress(msgspec.Struct):
    layer: Layer[AnyLearner]
    rows: int = 0


def learn_training_rows(features: Features, checkpoints: Checkpoints) -> Layer[AnyLearner]:
    done: _Progress = checkpoints.recall("network", _Progress) or _Progress(_new_network(features))
    for rows in _pass(features, done.layer, False, done.rows):
        done.rows = rows
        checkpoints.keep("network", done)
    return done.layer


def learn_held_out_rows(features: Features, layer: Layer[AnyLearner]) -> None:
    for _ in _pass(features, layer, True, 0):
        pass


def _new_network(features: Features) -> Layer[AnyLearner]:
    """Over raw values and the log's own numbers. Click rates as inputs would double its time."""
    data, origins = features.data, _origins(features)
    encoder = Encoder(Inputs.plan(data.schema, data.sample, [], 0), Scaler.fit(centred_numbers(data.sample, origins)))
    config, few = Config(learner="dcn", seed=data.config.seed), data.sample.take(slice(0, 100))
    examples = encoder(few, centred_numbers(few, origins), None, np.zeros(len(few)))
    spec = rate_search.learner_spec(config, encoder, examples, min(data.bits, _MOST_BITS), on_base=False)
    return Layer(encoder, rate_search.create(spec))  # type: ignore[arg-type]


def _pass(features: Features, layer: Layer[AnyLearner], held_out: bool, done: int) -> Iterator[int]:
    data, builder = features.data, dataclasses.replace(features.builder(fresh=False), treatments=None)
    partitions = data.partitions.after(data.folds.first_held_out) if held_out else data.partitions
    encode = partial(_examples, builder, layer.encoder, _origins(features), features.bias, held_out)
    return learn_over(partitions, layer.learner, encode, 1, data.config.threads, done)


def _origins(features: Features) -> F64:
    assert features.model.treatments
    return features.model.treatments.origins


def _examples(
    builder: DatasetBuilder, encoder: Encoder, origins: F64, bias: float, held_out: bool, batch: Batch
) -> Examples:
    rows = sampling.as_configured(builder.counted(held_out, batch), builder.config)
    return encoder(rows, centred_numbers(rows, origins), None, bias + rows.offset)

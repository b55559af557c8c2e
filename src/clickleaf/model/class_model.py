"""The model for a label with many classes: hashed columns under a flat or hierarchical softmax."""

from collections.abc import Iterable, Iterator
from typing import Self

import msgspec
import numpy as np

from clickleaf.config.tools import Evaluating
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.schema import Schema
from clickleaf.data.source import Data
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.learners import AnyClassLearner
from clickleaf.learners.base import Examples
from clickleaf.learners.online import Update, predict_then_learn
from clickleaf.metrics import Scores
from clickleaf.model.head import Encoder, Layer
from clickleaf.model.model import Model
from clickleaf.runtime.arrays import F64, I64, Array, require
from clickleaf.runtime.errors import InputError

TOP = Evaluating.top


class ClassModel(Model, tag="classes", kw_only=True):
    layer: Layer[AnyClassLearner]
    counts: F64
    """Each class's rows in training, whose entropy NE divides by."""

    def __post_init__(self) -> None:
        self.layer.check(self.schema, None, 0, self.learns)
        require(self.counts.shape == (len(self.classes),) == (self.layer.learner.classes,), "classes")

    @property
    def classes(self) -> list[str]:
        """In the order of `predict`'s columns."""
        return self.schema.classes

    def examples(self, batch: Batch) -> Examples:
        return self.layer.encoder(batch, None, None, np.zeros(len(batch)))

    def predict_log(self, log: Log) -> F64:
        if not (examples := list(log.stream(_examples, self.schema, self.layer.encoder))):
            return np.empty((0, len(self.classes)))
        return self.layer.learner.probabilities(Examples.concatenate(examples))

    def top(self, data: Data, k: int = TOP) -> tuple[Array, F64]:
        """The k likeliest classes of each row, exactly, and their probabilities. Both have shape (rows, k)."""
        parts = list(self.open(data).map(self.schema, lambda batch, *_: self.top_numbers(batch, k), labelled=False))
        numbers, probabilities = map(np.concatenate, zip(*parts, strict=True)) if parts else np.empty((2, 0, k), int)
        return np.array(self.classes)[numbers], probabilities

    def top_numbers(self, batch: Batch, k: int) -> tuple[I64, F64]:
        if k < 1:
            raise InputError("Ask for at least one class.")
        return self.layer.learner.top(self.examples(batch), min(k, len(self.classes)))

    def terms(self, batch: Batch, k: int = TOP) -> F64:
        """What scores are sums of: for each row 1, its weight, loss, and hits in the top 1 and the top k.

        A class that training never saw counts as a miss, with the probability of one row in training.
        """
        known = batch.clicks >= 0
        p = np.full(len(batch), 1 / (self.counts.sum() + 1))
        p[known] = self.layer.learner.likelihoods(self.examples(batch.take(known)))
        hits, ones = self.top_numbers(batch, k)[0] == batch.clicks[:, None], np.ones(len(batch))
        weighted = np.stack([ones, -np.log(np.maximum(p, 1e-15)), hits[:, 0], hits.any(axis=1)]) * batch.trials
        return np.concatenate([[ones], weighted])

    def scores(self, terms: F64, k: int = TOP) -> Scores:
        shares = self.counts[self.counts > 0] / self.counts.sum()
        rows, weight, *sums = terms.sum(axis=1).tolist()
        loss, first, among = (total / max(weight, 1e-300) for total in sums)
        entropy = max(float(-shares @ np.log(shares)), 1e-12)
        return Scores(round(rows), loss, loss / entropy, None, None, {1: first, k: among})

    def _check_update(self, partitions: PartitionedLog, stated_sampling: bool) -> None:
        if unseen := sum(int(np.sum(batch.clicks < 0)) for batch in partitions):
            raise InputError(
                f"{unseen:,} rows have a class that the model was not trained with, and it cannot add classes. "
                "Train it again, or remove those rows."
            )

    def learn_all(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            examples = self.examples(sampling.keep_rows(batch, self.config.keep_rows, self.config.seed))
            predict_then_learn(self.layer.learner, Update.of(examples))

    def snapshot(self) -> Self:
        return msgspec.structs.replace(self, layer=self.layer.snapshot(), learns=False)


def _examples(log: Log, schema: Schema, encoder: Encoder) -> Iterator[Examples]:
    return log.map(schema, lambda batch, *_: encoder(batch, None, None, np.zeros(len(batch))), labelled=False)

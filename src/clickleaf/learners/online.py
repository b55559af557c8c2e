"""The one predict-then-learn loop, under `update`, replay, the search for a rate and the live trainer."""

from typing import NamedTuple

import numpy as np

from clickleaf.learners.base import Examples, Learner
from clickleaf.runtime.arrays import F64, I64


class Update(NamedTuple):
    examples: Examples
    due: I64
    """For each row to be predicted, how many of the examples are learned before it."""

    @classmethod
    def of(cls, examples: Examples) -> Update:
        """With no row to be predicted."""
        return cls(examples, np.empty(0, np.int64))


def predict_then_learn(learner: Learner, update: Update, queries: Examples | None = None) -> F64:
    """Learn the examples in order, and give the logit of each query as the learner stood when it came."""
    examples, due = update
    logits, learned = np.empty(len(due)), 0
    if queries:
        starts = np.flatnonzero(np.diff(due, prepend=-1)).tolist()
        for start, stop, until in zip(starts, [*starts[1:], len(due)], due[starts].tolist(), strict=True):
            learner.learn(examples, learned, until)
            learner.score(queries, start, stop, logits)
            learned = until
    learner.learn(examples, learned, examples.rows)
    return logits

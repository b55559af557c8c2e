"""The interface of learners for labels with many classes. `Examples.clicks` holds each row's class."""

from typing import ClassVar

import numpy as np

from clickleaf.learners.base import Examples, Learner, LearnerSpec
from clickleaf.runtime.arrays import F32, F64, I64, allocate


class ClassLearner(Learner):
    most_passes: ClassVar[int] = 20
    most_trees: ClassVar[int] = 0

    @property
    def classes(self) -> int:
        raise NotImplementedError

    def fill_probabilities(self, examples: Examples, out: F64) -> None:
        raise NotImplementedError

    def likelihoods(self, examples: Examples) -> F64:
        """The probability of each row's own class, which must be known."""
        raise NotImplementedError

    def top(self, examples: Examples, k: int) -> tuple[I64, F64]:
        """The k likeliest classes of each row, exactly, and their probabilities: both (rows, k)."""
        raise NotImplementedError

    def probabilities(self, examples: Examples) -> F64:
        out = allocate((examples.rows, self.classes), np.float64, "Every probability", "Ask for the top classes.")
        self.fill_probabilities(examples, out)
        return out


def class_weights(spec: LearnerSpec, shape_after: tuple[int, ...], spare: int = 0) -> F32:
    """Space for about 65,000 inputs with a weight for every class, up to 2^26 weights."""
    config = spec.config
    bits = config.bits or min(26, spec.bits - 4 + len(spec.class_counts).bit_length())
    return allocate(((1 << bits) + spare, *shape_after), np.float32, f"The {config.learner} model", "Lower --bits.")

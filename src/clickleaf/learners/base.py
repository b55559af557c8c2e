"""The interface behind which every learner stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Selection, offsets_of, take_ragged
from clickleaf.learners.curve import NO_CURVE, check_curve
from clickleaf.runtime.arrays import F32, F64, I64, U16, U32, Array, allocate, require, within


class Examples(NamedTuple):
    """Rows as a learner sees them. Row i has the inputs `offsets[i]` to `offsets[i + 1]`."""

    offsets: I64
    fields: U16
    hashes: U32
    values: F32
    dense: F32
    """Shape (rows, width)."""
    base: F64
    """The logit that the learner adds to."""
    clicks: F64
    trials: F64
    kept_negatives: F64
    coverage: F64
    offset: F64
    """The part of `base` that the curve leaves alone."""
    curve: F64 = NO_CURVE
    """For all the rows. A label is compared with the logit as this calibrates it."""

    @property
    def rows(self) -> int:
        return len(self.base)

    def take(self, rows: Selection) -> Examples:
        offsets, entries = take_ragged(self.offsets, rows)
        return Examples._make([offsets, *(a[entries] for a in self[1:4]), *(a[rows] for a in self[4:-1]), self.curve])

    def check(self, fields: int, dense: int) -> None:
        offsets, rows = self.offsets, self.rows
        require(offsets.shape == (rows + 1,) and offsets[0] == 0 and (np.diff(offsets) >= 0).all(), "rows")
        require(all(a.shape == (offsets[-1],) for a in self[1:4]) and within(self.fields, fields), "rows")
        require(self.dense.shape == (rows, dense) and all(a.shape == (rows,) for a in self[5:-1]), "rows")
        check_curve(self.curve)

    @classmethod
    def concatenate(cls, parts: Sequence[Examples]) -> Examples:
        offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
        return cls._make([offsets, *map(np.concatenate, list(zip(*parts, strict=True))[1:-1]), parts[-1].curve])

    @classmethod
    def none(cls, dense: int) -> Examples:
        return cls.dense_only(np.empty((0, dense), np.float32), *np.empty((6, 0)))

    @classmethod
    def dense_only(cls, dense: F32, *per_row: F64) -> Examples:
        nothing = np.empty(0, np.uint16), np.empty(0, np.uint32), np.empty(0, np.float32)
        return cls(np.zeros(len(dense) + 1, np.int64), *nothing, dense, *per_row)


@dataclass(frozen=True)
class LearnerSpec:
    """What a new learner must know of its job."""

    config: Config
    scales: F32
    """For each field, the factor on the learner's default rate."""
    paired: I64
    """For each field, its place among those that take part in interactions, or -1."""
    dense: int
    bits: int
    sample: Examples
    class_counts: F64
    tracking: bool = False
    """It will be kept fresh, so it should follow changes more than it should settle."""

    def rates(self, default: float) -> F32:
        return self.scales * np.float32(self.config.rate or default)

    def weights(self, columns: int) -> F32:
        return allocate((1 << self.bits, columns), np.float32, f"The {self.config.learner} model", "Lower --bits.")


class Learner(msgspec.Struct, tag_field="kind", dict=True):
    """Its fields are its whole state. `learn` gives the same state however rows are split among calls.

    A subclass gives its `--learner` name as `tag=`, takes a row's slope from `linear.gradient`, which keeps it on the
    true scale, and checks the sizes of its own arrays in `check`.
    """

    rates: F32
    """A learning rate for each field."""

    most_passes: ClassVar[int] = 1
    most_trees: ClassVar[int] = 64
    """How many trees' leaves it takes, unless the recipe says otherwise."""
    takes_dense: ClassVar[bool] = False
    takes_crosses: ClassVar[bool] = False
    starts_slowly: ClassVar[bool] = False
    """The best rate for the first rows of a long log says nothing of the best for all."""

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        raise NotImplementedError

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        raise NotImplementedError

    def learn_pass(self, examples: Examples, number: int) -> None:
        """Learn all the rows, in pass `number` over them, counting from 1."""
        self.learn(examples, 0, examples.rows)

    def score(self, examples: Examples, start: int, stop: int, logits: F64) -> None:
        """Write the logits of some rows, on the true scale and before any curve. Changes nothing."""
        raise NotImplementedError

    def logits(self, examples: Examples) -> F64:
        logits = np.empty(examples.rows)
        self.score(examples, 0, examples.rows, logits)
        return logits

    def spreads(self, examples: Examples) -> F64 | None:
        """The posterior standard deviation of each logit, from learners that keep one."""
        return None

    def snapshot(self) -> Self:
        """Only what scoring needs."""
        return self

    def check(self, fields: int, dense: int, learns: bool) -> None:
        """Raise unless kernels can safely be given rows of this shape. A snapshot never `learns`."""
        require(self.rates.shape == (fields,), "learner")


def check_table(table: Array, columns: int) -> None:
    rows = len(table)
    require(table.ndim == 2 and rows and rows & (rows - 1) == 0 and table.shape[1] >= columns, "weights")

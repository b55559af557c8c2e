"""A head: a forest and frozen members that give a base logit, under an online learner and a calibrator."""

from copy import deepcopy
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.features.scaling import Scaler
from clickleaf.features.table import RateTable
from clickleaf.learners import AnyLearner
from clickleaf.learners.base import Examples, Learner
from clickleaf.learners.curve import calibrated
from clickleaf.learners.online import Update, predict_then_learn
from clickleaf.model.calibrator import Calibrator
from clickleaf.runtime.arrays import F32, F64, I32, U64, Array, require, within
from clickleaf.trees.forest import Forest


class Encoder(msgspec.Struct):
    """Turns a batch into what one learner takes."""

    inputs: Inputs
    scaler: Scaler | None = None
    """For the matrix, or its first rows, if the model has one, and otherwise for the log's own numbers."""

    @property
    def dense(self) -> int:
        return self.scaler.width if self.scaler else 0

    def __call__(self, batch: Batch, matrix: F32 | None, leaves: I32 | None, base: F64) -> Examples:
        rows = len(batch)
        sparse = self.inputs(batch, np.empty((0, rows), np.int32) if leaves is None else leaves)
        numbers = batch.numbers if matrix is None else matrix
        dense = self.scaler(numbers[: self.scaler.inputs]) if self.scaler else np.empty((rows, 0), np.float32)
        sampling = np.full(rows, batch.kept_negatives), np.full(rows, batch.coverage)
        return Examples(*sparse, dense, base, batch.clicks, batch.trials, *sampling, batch.offset)


class Layer[Kind: Learner](msgspec.Struct):
    encoder: Encoder
    learner: Kind

    def check(self, schema: Schema, width: int | None, trees: int, learns: bool) -> None:
        inputs, scaler = self.encoder.inputs, self.encoder.scaler
        inputs.check(schema)
        require(inputs.trees <= trees, "leaves")
        numbers = len(schema.active_numbers) if width is None else width
        require(not scaler or scaler.inputs <= numbers, "scaler")
        self.learner.check(inputs.fields, self.encoder.dense, learns)

    def snapshot(self) -> Layer[Kind]:
        return Layer(self.encoder, deepcopy(self.learner.snapshot()))


class Member(msgspec.Struct):
    layer: Layer[AnyLearner]
    weight: float

    def term(self, batch: Batch, matrix: F32 | None) -> F64:
        return self.layer.learner.logits(self.layer.encoder(batch, matrix, None, np.zeros(len(batch))))


class HeadOutput(NamedTuple):
    logits: F64
    base: F64
    leaves: I32 | None
    """With `base`, what the last layer was given."""


class CategoryCodes(msgspec.Struct, dict=True):
    """How a forest trained elsewhere numbered the values of one of its features."""

    feature: int
    column: int
    """Its row of `Batch.keys`."""
    keys: U64

    @cached_property
    def _table(self) -> RateTable:
        return RateTable.of(self.keys, np.arange(1, len(self.keys) + 1))

    def __call__(self, batch: Batch) -> F32:
        codes = self._table.look_up(batch.keys, np.array([self.column]))[0] - 1
        return np.where(codes < 0, np.nan, codes)


class Head(msgspec.Struct):
    bias: float
    forest: Forest | None = None
    forest_weight: float = 1.0
    forest_numbers: list[int] | None = None
    """For a forest trained elsewhere, the rows of `Batch.numbers` that it takes in place of the matrix."""
    forest_codes: list[CategoryCodes] = []
    """Its other features, in order."""
    members: list[Member] = []
    last: Layer[AnyLearner] | None = None
    calibrator: Calibrator = msgspec.field(default_factory=Calibrator)

    def forest_input(self, batch: Batch, matrix: F32 | None) -> Array:
        if self.forest_numbers is None:
            assert matrix is not None
            return matrix
        x = batch.numbers[self.forest_numbers]
        for codes in self.forest_codes:
            x = np.insert(x, codes.feature, codes(batch), axis=0)
        return x

    def base(self, batch: Batch, matrix: F32 | None, leaf_trees: int = 0) -> tuple[F64, I32 | None]:
        """The logit before the last layer, and the leaves of the first trees."""
        base, leaves = self.bias + batch.offset, None
        if self.forest is not None:
            scores, leaves = self.forest.route(self.forest_input(batch, matrix), leaf_trees)
            base += self.forest_weight * scores
        for member in self.members:
            base += member.weight * member.term(batch, matrix)
        return base, leaves

    def examples(self, batch: Batch, matrix: F32 | None, encoder: Encoder | None = None) -> Examples:
        """The rows as the last layer sees them."""
        if encoder is None:
            assert self.last
            encoder = self.last.encoder
        base, leaves = self.base(batch, matrix, encoder.inputs.trees)
        return self.encode(encoder, batch, matrix, leaves, base)

    def encode(self, encoder: Encoder, batch: Batch, matrix: F32 | None, leaves: I32 | None, base: F64) -> Examples:
        base, offset = self._with_segments(batch, base)
        return encoder(batch, matrix, leaves, base)._replace(offset=offset, curve=self.calibrator.curve)

    def _with_segments(self, batch: Batch, base: F64) -> tuple[F64, F64]:
        """The base, and the part of it that the curve leaves alone."""
        if not self.calibrator.segments:
            return base, batch.offset
        terms = self.calibrator.segments(batch)
        return base + terms, batch.offset + terms

    def forward(self, batch: Batch, matrix: F32 | None, update: Update | None = None) -> HeadOutput:
        """With an `update`, the last layer learns between the rows. Otherwise nothing changes."""
        if not self.last:
            base, leaves = self.base(batch, matrix)
            return HeadOutput(calibrated(self.calibrator.curve, *self._with_segments(batch, base)), base, leaves)
        encoder, learner = self.last.encoder, self.last.learner
        base, leaves = self.base(batch, matrix, encoder.inputs.trees)
        queries = self.encode(encoder, batch, matrix, leaves, base)
        logits = predict_then_learn(learner, update, queries) if update else learner.logits(queries)
        return HeadOutput(calibrated(queries.curve, logits, queries.offset), base, leaves)

    def logits(self, batch: Batch, matrix: F32 | None) -> F64:
        return self.forward(batch, matrix).logits

    def check(self, schema: Schema, width: int | None, learns: bool) -> None:
        if self.forest is not None:
            taken = width if self.forest_numbers is None else len(self.forest_numbers) + len(self.forest_codes)
            require(within(np.array([codes.column for codes in self.forest_codes]), len(schema.key_columns)), "forest")
            require(self.forest.trees.features == taken, "forest")
            require(within(np.array(self.forest_numbers or []), len(schema.number_columns)), "forest")
        self.calibrator.check(schema)
        for member in self.members:
            member.layer.check(schema, width, 0, learns=False)
        if self.last:
            self.last.check(schema, width, len(self.forest or ()), learns)

    def snapshot(self) -> Head:
        return msgspec.structs.replace(self, last=self.last and self.last.snapshot())

"""A head: an optional forest and frozen members that give a base logit, under an optional online learner."""

from typing import Generic, TypeVar

import msgspec
import numpy as np

from clickleaf.arrays import F32, F64, I32, require, within
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.features.scaling import Scaler
from clickleaf.learners import AnyLearner
from clickleaf.learners.base import Examples, Learner
from clickleaf.trees.forest import Forest

Kind = TypeVar("Kind", bound=Learner)


class Encoder(msgspec.Struct):
    """Turns a batch into what one learner takes."""

    inputs: Inputs
    scaler: Scaler | None = None
    """For the frame if the model has one, and otherwise for the log's own numbers."""

    @property
    def dense(self) -> int:
        return self.scaler.width if self.scaler else 0

    def __call__(self, batch: Batch, frame: F32 | None, leaves: I32 | None, base: F64) -> Examples:
        rows = len(batch)
        sparse = self.inputs(batch, np.empty((0, rows), np.int32) if leaves is None else leaves)
        numbers = batch.numbers if frame is None else frame
        dense = self.scaler(numbers[: self.scaler.inputs]) if self.scaler else np.empty((rows, 0), np.float32)
        sampling = np.full(rows, batch.kept_negatives), np.full(rows, batch.coverage)
        return Examples(*sparse, dense, base, batch.clicks, batch.trials, *sampling)


class Layer(msgspec.Struct, Generic[Kind]):
    encoder: Encoder
    learner: Kind

    def check(self, schema: Schema, width: int | None, trees: int, learns: bool) -> None:
        inputs, scaler = self.encoder.inputs, self.encoder.scaler
        inputs.check(schema)
        require(inputs.trees <= trees, "leaves")
        numbers = len(schema.active_numbers) if width is None else width
        require(not scaler or scaler.inputs == numbers, "scaler")
        self.learner.check(inputs.fields, self.encoder.dense, learns)

    def snapshot(self) -> "Layer[Kind]":
        return Layer(self.encoder, self.learner.snapshot())


class Member(msgspec.Struct):
    layer: Layer[AnyLearner]
    weight: float

    def term(self, batch: Batch, frame: F32 | None) -> F64:
        return self.layer.learner.logits(self.layer.encoder(batch, frame, None, np.zeros(len(batch))))


class Head(msgspec.Struct):
    bias: float
    forest: Forest | None = None
    forest_weight: float = 1.0
    forest_numbers: list[int] | None = None
    """For a forest trained elsewhere, the rows of `Batch.numbers` that it takes in place of the frame."""
    members: list[Member] = []
    last: Layer[AnyLearner] | None = None

    def base(self, batch: Batch, frame: F32 | None, leaf_trees: int = 0) -> tuple[F64, I32 | None]:
        """The logit before the last layer, and the leaves of the first trees."""
        base, leaves = self.bias + batch.offset, None
        if self.forest is not None:
            x = frame if self.forest_numbers is None else batch.numbers[self.forest_numbers]
            assert x is not None
            scores, leaves = self.forest.route(x, leaf_trees)
            base += self.forest_weight * scores
        for member in self.members:
            base += member.weight * member.term(batch, frame)
        return base, leaves

    def examples(self, batch: Batch, frame: F32 | None, encoder: Encoder | None = None) -> Examples:
        """The rows as the last layer sees them."""
        if encoder is None:
            assert self.last
            encoder = self.last.encoder
        base, leaves = self.base(batch, frame, encoder.inputs.trees)
        return encoder(batch, frame, leaves, base)

    def logits(self, batch: Batch, frame: F32 | None) -> F64:
        return self.traced(batch, frame)[0]

    def traced(self, batch: Batch, frame: F32 | None) -> tuple[F64, F64, I32 | None]:
        """The logits, with the base and the leaves that the last layer was given."""
        last = self.last
        base, leaves = self.base(batch, frame, last.encoder.inputs.trees if last else 0)
        return last.learner.logits(last.encoder(batch, frame, leaves, base)) if last else base, base, leaves

    def fade(self, share: float) -> None:
        self.forest_weight *= share
        self.members = [Member(member.layer, member.weight * share) for member in self.members]

    def check(self, schema: Schema, width: int | None, learns: bool) -> None:
        if self.forest is not None:
            taken = width if self.forest_numbers is None else len(self.forest_numbers)
            require(self.forest.trees.features == taken, "forest")
            require(within(np.array(self.forest_numbers or []), len(schema.number_columns)), "forest")
        for member in self.members:
            member.layer.check(schema, width, 0, learns=False)
        if self.last:
            self.last.check(schema, width, len(self.forest or ()), learns)

    def snapshot(self) -> "Head":
        return msgspec.structs.replace(self, last=self.last and self.last.snapshot())

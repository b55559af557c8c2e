"""From a training log's rows to what trees and learners take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.config.training import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch, Selection, take_rows
from clickleaf.features.folds import Folds
from clickleaf.features.history import with_readings
from clickleaf.features.offsets import Periods, PositionBias, with_position_bias
from clickleaf.features.treatments import Treatments
from clickleaf.learners.base import Examples
from clickleaf.model.head import Encoder, Head
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, F64, Array
from clickleaf.trees.growing import TreeRows

_PIECE_ROWS, _KEPT_BYTES = 8192, 150 << 20
_PARTS = 5  # of a cross-validation


class Dataset(NamedTuple):
    """Rows with their feature matrix, of shape (variables, rows). A model without trees has none."""

    batch: Batch
    matrix: F32 | None

    def tree_rows(self, bias: float) -> TreeRows:
        assert self.matrix is not None
        batch = self.batch
        return TreeRows(
            self.matrix, batch.clicks, batch.trials, bias + batch.offset, batch.kept_negatives, batch.coverage
        )

    def take(self, rows: Selection) -> Dataset:
        return Dataset(self.batch.take(rows), None if self.matrix is None else take_rows(self.matrix, rows))

    def some(self, most: int) -> Dataset:
        """Evenly spaced rows."""
        return self.take(np.arange(0, len(self.batch), len(self.batch) // most + 1))

    def map[Result](
        self, function: Callable[[Batch, F32 | None], Result], threads: int | None, order: Array | None = None
    ) -> Iterable[Result]:
        """A few rows at a time. It can be gone through again, and for a large sample is then made again."""
        pieces = _Pieces(self, function, threads, order)
        return pieces if self.matrix is not None and self.matrix.nbytes > _KEPT_BYTES else list(pieces)


@dataclass(frozen=True)
class _Pieces[Result]:
    dataset: Dataset
    function: Callable[[Batch, F32 | None], Result]
    threads: int | None
    order: Array | None

    def __iter__(self) -> Iterator[Result]:
        spans = parallel.spans(len(self.dataset.batch), _PIECE_ROWS)
        pieces: Sequence[Selection] = spans if self.order is None else [self.order[span] for span in spans]
        return parallel.in_order(lambda rows: self.function(*self.dataset.take(rows)), pieces, self.threads)


@dataclass(frozen=True)
class DatasetBuilder:
    """For one head. It holds no rows, so workers can be sent it."""

    config: Config
    folds: Folds
    periods: Periods
    position_bias: PositionBias | None
    treatments: Treatments | None = None
    fresh: bool = False

    def in_period(self, batch: Batch) -> Batch:
        return replace(batch, offset=batch.offset + self.periods(batch.time))

    def counted(self, held_out: bool, batch: Batch) -> Batch:
        """The held-out rows or the others, as click-rate tables count them."""
        wanted = self.folds.held_out(batch) == held_out
        return self.in_period(with_position_bias(batch if wanted.all() else batch.take(wanted), self.position_bias))

    def dataset(self, batch: Batch, out_of_fold: bool = True) -> Dataset:
        """The steady head learns with each period's level given. The fresh head has history to tell it."""
        treatments, batch = self.treatments, with_position_bias(batch, self.position_bias)
        folds = self.folds.of(batch) if out_of_fold and treatments else None
        matrix = treatments.matrix(batch, folds, True, self.config.threads) if treatments else None
        if self.fresh:
            return Dataset(batch, None if matrix is None else with_readings(matrix, batch))
        return Dataset(self.in_period(batch), matrix)

    def cross_validation(self, batch: Batch) -> Iterator[tuple[Dataset, Dataset]]:
        """Splits of counted rows. A split's held-out rows are in none of its codes, or trees would gain from noise."""
        assert self.treatments
        folds = self.folds.of(batch)
        parts = folds % _PARTS if np.ptp(folds % _PARTS) else np.arange(len(batch)) % 2
        for held_out in (parts == part for part in np.unique(parts)):
            rates = self.treatments.rates.without(np.setdiff1d(folds[held_out], folds[~held_out]).astype(np.int64))
            builder = replace(self, treatments=msgspec.structs.replace(self.treatments, rates=rates))
            yield builder.dataset(batch.take(~held_out)), builder.dataset(batch.take(held_out), out_of_fold=False)

    def examples(self, head: Head, encoder: Encoder, batch: Batch) -> Examples:
        return head.examples(*self.dataset(sampling.as_configured(batch, self.config)), encoder)


def head_logits(head: Head, dataset: Dataset, sample: Batch, threads: int | None) -> F64:
    """Of the dataset that was built from `sample`, but without the periods' terms, as predictions are."""
    return np.asarray(np.concatenate([*dataset.map(head.logits, threads)]) - (dataset.batch.offset - sample.offset))

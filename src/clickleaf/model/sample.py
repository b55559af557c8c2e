"""The bounded sample of a log on which trees grow and settings are chosen."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from clickleaf import metrics, parallel
from clickleaf.arrays import F32, F64, Array
from clickleaf.config import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.spool import Batches, Spool
from clickleaf.errors import InputError
from clickleaf.features.folds import Folds
from clickleaf.model.recipes import Recipe
from clickleaf.parallel import Result
from clickleaf.trees.growing import Rows

SMALL_ROWS = 150_000
_USUAL_ROWS, _PIECE_ROWS, _KEPT_BYTES = 500_000, 8192, 150 << 20
_NEGATIVES_PER_CLICK = 3
_LEVEL_HALVINGS = 3  # of a row's weight, from the end of the log to its start
_ENOUGH_TO_JUDGE = 60  # held-out rows of the rarer outcome


class Part(NamedTuple):
    batch: Batch
    frame: F32 | None

    def tree_rows(self, bias: float) -> Rows:
        assert self.frame is not None
        batch = self.batch
        return Rows(
            self.frame, batch.clicks, batch.trials, bias + batch.offset + np.log(batch.coverage / batch.kept_negatives)
        )

    def take(self, rows: Array) -> "Part":
        return Part(self.batch.take(rows), None if self.frame is None else self.frame.take(rows, axis=1))

    def some(self, most: int) -> "Part":
        """Evenly spaced rows."""
        return self.take(np.arange(0, len(self.batch), len(self.batch) // most + 1))

    def map(
        self, function: Callable[[Batch, F32 | None], Result], threads: int | None, order: Array | None = None
    ) -> Iterable[Result]:
        """A few rows at a time. It can be gone through again, and for a large sample is then made again."""
        pieces = _Pieces(self, function, threads, np.arange(len(self.batch)) if order is None else order)
        return pieces if self.frame is not None and self.frame.nbytes > _KEPT_BYTES else list(pieces)


@dataclass(frozen=True)
class _Pieces(Generic[Result]):
    part: Part
    function: Callable[[Batch, F32 | None], Result]
    threads: int | None
    order: Array

    def __iter__(self) -> Iterator[Result]:
        spans = parallel.spans(len(self.order), _PIECE_ROWS)
        return parallel.in_order(lambda span: self.function(*self.part.take(self.order[span])), spans, self.threads)


@dataclass(frozen=True)
class Thinning:
    """Negatives go first, as they carry the least. Rows go only once few negatives are left."""

    rows: float
    negatives: float
    seed: int

    @classmethod
    def to_fit(cls, most: int, rows: float, clicked: float, seed: int) -> "Thinning":
        others = max(rows - clicked, 1)
        negatives = min(1.0, max(most - clicked, _NEGATIVES_PER_CLICK * clicked, 1) / others)
        return cls(min(1.0, most / (clicked + negatives * others)), negatives, seed)

    @property
    def keeps_all(self) -> bool:
        return self.rows == self.negatives == 1

    def __call__(self, batch: Batch) -> Batch:
        thinned = sampling.keep_rows(batch, self.rows, self.seed, "sample rows")
        return sampling.keep_negatives(thinned, self.negatives, self.seed, "sample negatives")

    def draw(self, config: Config, batches: Batches) -> Batch:
        return Batch.concatenate([self(sampling.as_configured(batch, config)) for batch in batches])


def plan_thinning(schema: Schema, spool: Spool, recipe: Recipe) -> tuple[Thinning, Thinning | None]:
    """For the sample, and for the trees if they are to have more rows than one worker holds."""
    config = schema.config
    row_bytes = 3 * spool.nbytes / spool.rows + 16 * (3 * len(schema.columns) + 2 * recipe.crosses)
    fitting = max(int(config.memory_bytes / row_bytes), 2000)
    clicked = spool.clicked_rows * config.keep_rows
    rows = clicked + (spool.rows - spool.clicked_rows) * config.keep_rows * config.keep_negatives
    telling = min(max(SMALL_ROWS, (1 + recipe.negatives_per_click) * max(clicked, 1)), _USUAL_ROWS)
    sample = Thinning.to_fit(min(config.tree_rows or int(telling), fitting), rows, clicked, config.seed)
    wanted = int(min(config.tree_rows or 0, rows))
    if wanted <= fitting:
        return sample, None
    if wanted > fitting * spool.site.workers:
        needed = wanted * row_bytes / spool.site.workers / 2**30
        raise InputError(
            f"Trees on {wanted:,} rows need --memory {needed:.2g}, and it is {config.memory:g}. "
            "Raise that, lower --tree-rows, or share the rows among the workers of a --cluster."
        )
    return sample, Thinning.to_fit(wanted, rows, clicked, config.seed)


def level_shift(logits: F64, sample: Batch, rows: int) -> float:
    """What makes the mean prediction right. Later rows count for more, as the future is likelier to resemble them."""
    weights = np.exp2(_LEVEL_HALVINGS * (sample.serial / rows - 1))
    counts = weights * sample.clicks, weights * sample.trials
    return metrics.level_shift(logits, *counts, sample.kept_negatives, sample.coverage)


def split(sample: Batch, folds: Folds) -> tuple[Batch, Batch]:
    """The rows to learn from, and the held-out ones."""
    held = folds.held_out(sample)
    return sample.take(~held), sample.take(held)


def can_judge(held: Batch) -> bool:
    return held.rarer_outcomes() >= _ENOUGH_TO_JUDGE


def require_both_outcomes(clicks: float, trials: float, label: str | None, where: str = "") -> None:
    if not 0 < clicks < trials:
        which = "no row is a click" if clicks == 0 else "every row is a click"
        raise InputError(
            f"Column {label!r} has one class only{where}: {which}, so there is nothing to learn. "
            "Check the label, --positive, and any weights or sampling."
        )


def table_bits(spool: Spool, inputs_per_row: float) -> int:
    """Room for every input that the log could hold, and for as many again from later updates."""
    return int(np.clip(np.ceil(np.log2(2 * spool.rows * inputs_per_row + 1)), 18, 22 if spool.rows < 10**7 else 24))

"""Uniform subsampling and negative downsampling. A row's fate depends on its serial and the seed alone."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform


def keep_rows(batch: Batch, rate: float, seed: int, purpose: str = "rows") -> Batch:
    return batch if rate >= 1 else batch.take(uniform(batch.serial, purpose, seed) < rate)


def thinned(batch: Batch, rows: float, negatives: float, seed: int, purpose: str = "") -> Batch:
    """A share of the rows, less some without a click. One with clicks keeps that share of its negatives."""
    if negatives >= 1:
        return keep_rows(batch, rows, seed, f"{purpose}rows")
    chosen = (batch.clicks > 0) | (uniform(batch.serial, f"{purpose}negatives", seed) < negatives)
    kept = batch.take(chosen & (uniform(batch.serial, f"{purpose}rows", seed) < rows) if rows < 1 else chosen)
    trials = np.where(kept.clicks > 0, kept.clicks + (kept.trials - kept.clicks) * negatives, kept.trials)
    return replace(kept, trials=trials, kept_negatives=batch.kept_negatives * negatives)


def as_configured(batch: Batch, config: Config) -> Batch:
    return thinned(batch, config.keep_rows, config.keep_negatives, config.seed)


def some_rows(rate: float, seed: int, purpose: str, batches: Iterable[Batch]) -> Batch:
    return Batch.concatenate([keep_rows(batch, rate, seed, purpose) for batch in batches])

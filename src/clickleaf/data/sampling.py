"""Uniform subsampling and negative downsampling. A row's fate depends on its serial and the seed alone."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.data.hashing import uniform


def keep_rows(batch: Batch, rate: float, seed: int, purpose: str = "rows") -> Batch:
    return batch if rate >= 1 else batch.take(uniform(batch.serial, purpose, seed) < rate)


def keep_negatives(batch: Batch, rate: float, seed: int, purpose: str = "negatives") -> Batch:
    """Drop rows without a click. A row that has clicks as well as negatives keeps that share of them."""
    if rate >= 1:
        return batch
    kept = batch.take((batch.clicks > 0) | (uniform(batch.serial, purpose, seed) < rate))
    trials = np.where(kept.clicks > 0, kept.clicks + (kept.trials - kept.clicks) * rate, kept.trials)
    return replace(kept, trials=trials, kept_negatives=batch.kept_negatives * rate)


def as_configured(batch: Batch, config: Config) -> Batch:
    return keep_negatives(keep_rows(batch, config.keep_rows, config.seed), config.keep_negatives, config.seed)


def some_rows(rate: float, seed: int, purpose: str, batches: Iterable[Batch]) -> Batch:
    return Batch.concatenate([keep_rows(batch, rate, seed, purpose) for batch in batches])

"""Fitting the expected value of a positive, on all of a log's positives or a bounded sample of them."""

from functools import partial

import numpy as np

from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.storage.partitioned_log import Batches
from clickleaf.features.values import Values, has_value
from clickleaf.runtime import progress
from clickleaf.runtime.errors import InputError
from clickleaf.training.splitting import TrainingData

_MOST_POSITIVES = 500_000
_LEAST_SEEN_SHARE = 0.05


def fit_values(data: TrainingData) -> tuple[Values, int]:
    """With the count of positives that have no usable value."""
    config, partitions = data.config, data.partitions
    parts, counts = zip(
        *partitions.each(partial(_positives, _MOST_POSITIVES / partitions.clicked_rows, config.seed)), strict=True
    )
    positives, bad = Batch.concatenate(parts), sum(counts)
    if positives.values is None or not positives.values.any():
        raise InputError(f"Column {config.value!r} has no value above 0 on a positive row, so there is none to learn.")
    if bad:
        progress.note(f"{bad:,} positives have a value that is missing, negative or not finite. It is left out.")
    weights = positives.clicks.copy()
    if positives.delays is not None:  # slow outcomes may be the dearer ones, and only old rows can have had them
        ages = np.sort(data.sample.time.max() - data.sample.time)
        weights /= np.maximum(1 - np.searchsorted(ages, positives.delays) / len(ages), _LEAST_SEEN_SHARE)
    return Values.fit(positives, weights), bad


def _positives(share: float, seed: int, batches: Batches) -> tuple[Batch, int]:
    positives = Batch.concatenate([batch.take(batch.clicks > 0) for batch in batches])
    valued = positives.take(has_value(positives))
    return sampling.keep_rows(valued, share, seed, "values"), len(positives) - len(valued)

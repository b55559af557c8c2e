"""What the held-out rows can tell, and the scores that a model reports of them."""

import msgspec

from clickleaf import metrics
from clickleaf.data.batch import Batch
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64

_ENOUGH_OUTCOMES = 60  # rows of the rarer one


def can_validate(validation: Batch) -> bool:
    return validation.rarer_outcomes() >= _ENOUGH_OUTCOMES


def record_held_out(model: ClickModel, validation: Batch, logits: F64, rows: int) -> None:
    """`validation` is a sample of so many `rows`."""
    if len(validation):
        p, counts = metrics.sigmoid(logits), validation.true_counts()
        model.held_out = msgspec.structs.replace(metrics.score(p, *counts, model.background), rows=rows)
        if baseline := model.config.baseline:
            model.held_out_baseline = metrics.compare(p, validation.passthrough[baseline], *counts, model.background)

"""Scoring an impression once, when it comes. What the trees made of it waits with it, to be learned from."""

from dataclasses import replace

import numpy as np

from clickleaf.arrays import Array
from clickleaf.data.batch import Batch
from clickleaf.learners.base import Examples
from clickleaf.model.click_model import ClickModel

SERVED, EXPECTED = "logit", "expected"
"""Notes of a row's logit before anything was learned from it: the model's, and its steady head's."""
_BASE, _LEAVES = "base", "leaves"


def forecast(model: ClickModel, batch: Batch) -> dict[str, Array]:
    """Notes for rows that have been read."""
    notes, logits = {}, []
    for index, (head, frame) in enumerate(zip(model.heads, model.frames(batch), strict=True)):
        own, base, leaves = head.traced(batch, frame)
        logits.append(own)
        if head.forest and leaves is not None and head.last and not head.last.encoder.scaler:
            notes[f"{_BASE}{index}"] = base - batch.offset
            notes[f"{_LEAVES}{index}"] = leaves.T.astype(np.min_scalar_type(head.forest.trees.leaf_id.max()), "C")
    return notes | {EXPECTED: logits[0], SERVED: model.blend(batch, logits.__getitem__)}


def lessons(model: ClickModel, batch: Batch) -> list[Examples | None]:
    """`model.examples`, without the trees if their work is noted."""
    if any(f"{_BASE}{index}" not in batch.notes for index in range(len(model.heads))):
        return model.examples(batch)
    found: list[Examples | None] = []
    for index, head in enumerate(model.heads):
        assert head.last
        base, leaves = batch.notes[f"{_BASE}{index}"], batch.notes[f"{_LEAVES}{index}"]
        found.append(head.last.encoder(batch, None, leaves.T.astype(np.int32, "C"), base + batch.offset))
    return found


def without_leaves(batch: Batch) -> Batch:
    """For rows that are to outlive the trees."""
    return replace(batch, notes={name: batch.notes[name] for name in (SERVED, EXPECTED)})

"""Making a learner, and choosing its rate and its passes on held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from clickleaf.arrays import F32, F64, Array
from clickleaf.config import Config
from clickleaf.learners import learner_named
from clickleaf.learners.base import Blueprint, Examples, Learner
from clickleaf.metrics import losses, observed
from clickleaf.model.head import Encoder

MOST_PAIRED_FIELDS = 128
_RATE_STEP = 2.5
_LEAF_SCALE, _RAW_SCALE = 0.02, 0.1


def blueprint_for(config: Config, encoder: Encoder, sample: Examples, bits: int, on_base: bool) -> Blueprint:
    """Over a trained base, rates are far lower: many leaves fire on every row, and their steps add up."""
    inputs = encoder.inputs
    first_cross, first_tree = 1 + inputs.columns, inputs.fields - inputs.trees
    scales = np.ones(inputs.fields, np.float32)
    if on_base:
        scales[:first_tree], scales[first_tree:] = _RAW_SCALE, _LEAF_SCALE
    paired = np.zeros(inputs.fields, bool)
    paired[[*inputs.key_fields, *inputs.binned[:, 1], *inputs.bag_fields]] = True
    paired[first_cross:first_tree], paired[first_tree:] = False, True
    places = np.where(paired, (np.cumsum(paired) - 1) % MOST_PAIRED_FIELDS, -1)
    return Blueprint(config, scales, places, encoder.dense, config.bits or bits, sample, np.empty(0))


def create(blueprint: Blueprint, scale: float = 1.0) -> Learner:
    scales: F32 = blueprint.scales * np.float32(scale)
    return learner_named(blueprint.config.learner).create(replace(blueprint, scales=scales))


def loss_of(logits: Array, examples: Examples) -> float:
    """Log loss, in nats, of the rows as they were observed."""
    p = observed(logits, examples.kept_negatives, examples.coverage)
    return float(losses(p, examples.clicks, examples.trials).sum())


@dataclass(frozen=True)
class Trial:
    loss: float
    outputs: F64
    """What the learner said of the held-out rows."""
    scale: float = 1.0
    passes: int = 1


def with_early_stopping(learn_once: Callable[[], None], judge: Callable[[], tuple[float, F64]], most: int) -> Trial:
    best = None
    for passes in range(1, most + 1):
        learn_once()
        loss, outputs = judge()
        if best and not loss < best.loss * (1 - 1e-4):
            break
        best = Trial(loss, outputs, passes=passes)
    assert best
    return best


def search_rate(attempt: Callable[[float], Trial], lowest: int, highest: int) -> Trial:
    """Climb from the default rate, by at most so many steps down or up, for as long as that helps."""

    @cache
    def at(step: int) -> Trial:
        return replace(attempt(_RATE_STEP**step), scale=_RATE_STEP**step)

    step = 0
    for direction in (-1, 1):
        while lowest <= step + direction <= highest and at(step + direction).loss < at(step).loss:
            step += direction
    return at(step)

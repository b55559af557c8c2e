"""Making a learner, and choosing its rate and its passes on held-out rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.batch import Batch
from clickleaf.learners import learner_named
from clickleaf.learners.base import Examples, Learner, LearnerSpec
from clickleaf.metrics import losses, observed
from clickleaf.model.head import Encoder
from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F32, F64, Array
from clickleaf.training.plan import LearnerPlan

MOST_PAIRED_FIELDS = 128
RATE_STEP = 2.5
_RUNS = 8
_LEAF_SCALE, _RAW_SCALE = 0.02, 0.1


def learner_spec(
    config: Config, encoder: Encoder, sample: Examples, bits: int, on_base: bool, unpaired: Sequence[int] = ()
) -> LearnerSpec:
    """Over a trained base, rates are far lower: many leaves fire on every row, and their steps add up."""
    inputs = encoder.inputs
    first_cross, first_tree = 1 + inputs.columns, inputs.fields - inputs.trees
    scales = np.ones(inputs.fields, np.float32)
    if on_base:
        scales[:first_tree], scales[first_tree:] = _RAW_SCALE, _LEAF_SCALE
    paired = np.zeros(inputs.fields, bool)
    paired[[*inputs.key_fields, *inputs.binned[:, 1], *inputs.bag_fields]] = True
    paired[first_cross:first_tree], paired[first_tree:] = False, True
    paired[list(unpaired)] = False
    places = np.where(paired, (np.cumsum(paired) - 1) % MOST_PAIRED_FIELDS, -1)
    return LearnerSpec(config, scales, places, encoder.dense, config.bits or bits, sample, np.empty(0))


def create(spec: LearnerSpec, scale: float = 1.0) -> Learner:
    scales: F32 = spec.scales * np.float32(scale)
    return learner_named(spec.config.learner).create(replace(spec, scales=scales))


def losses_of(logits: Array, rows: Examples | Batch) -> F64:
    """Log loss, in nats, of each row as it was observed."""
    return losses(observed(logits, rows.kept_negatives, rows.coverage), rows.clicks, rows.trials)


@dataclass(frozen=True)
class Trial:
    losses: F64
    outputs: F64
    """What the learner said of the held-out rows."""
    scale: float = 1.0
    passes: int = 1

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    @property
    def plan(self) -> LearnerPlan:
        return LearnerPlan(self.scale, self.passes)

    def beats(self, other: Trial, margin: float) -> bool:
        """By `margin` standard errors. They come from runs of rows, since neighbours in time err together."""
        gains = np.array([run.sum() for run in np.array_split(other.losses - self.losses, _RUNS)])
        return bool(gains.mean() > margin * gains.std(ddof=1) / np.sqrt(_RUNS))


def learn_passes(learner: Learner, pieces: Iterable[Examples], last: int, first: int = 1) -> None:
    for number in range(first, last + 1):
        for examples in pieces:
            learner.learn_pass(examples, number)


def with_early_stopping(
    learner: Learner, pieces: Iterable[Examples], validate: Callable[[], tuple[F64, F64]], most: int
) -> Trial:
    best = None
    for passes in range(1, most + 1):
        learn_passes(learner, pieces, passes, first=passes)
        trial = Trial(*validate(), passes=passes)
        if best and not trial.loss < best.loss * (1 - 1e-4):
            break
        best = trial
    assert best
    return best


def search_rate(
    attempt: Callable[[float], Trial], lowest: int, highest: int, margin: float = 0.0, threads: int | None = 1
) -> Trial:
    """Climb from the default rate, by at most so many steps down or up. A step up must win by `margin`."""

    @cache
    def at(step: int) -> Trial:
        return replace(attempt(RATE_STEP**step), scale=RATE_STEP**step)

    step = min(max(lowest, 0), highest)
    parallel.side_by_side(at, range(max(step - 1, lowest), min(step + 1, highest) + 1), threads)
    for direction, needed in ((-1, 0.0), (1, margin)):
        while lowest <= step + direction <= highest and at(step + direction).beats(at(step), needed):
            step += direction
    return at(step)

"""Planning a head's online learner: what it sees, how fast it learns, and for how many passes."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clickleaf import parallel, progress
from clickleaf.arrays import F32, F64
from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.features.rates import Cross
from clickleaf.features.scaling import Scaler
from clickleaf.learners import AnyLearner, learner_named
from clickleaf.learners.base import Blueprint
from clickleaf.learners.logistic import PAPER_RATES
from clickleaf.metrics import level_shift
from clickleaf.model.head import Encoder, Head, Layer
from clickleaf.model.recipes import recipe_for
from clickleaf.model.replay import lessons_due, predict_then_learn
from clickleaf.model.sample import Part, can_judge
from clickleaf.model.tuning import (
    RATE_STEP,
    Trial,
    blueprint_for,
    create,
    losses_of,
    search_rate,
    with_early_stopping,
)

_CALIBRATION_ROWS, _RARITY_ROWS = 50_000, 4000
_RARE = 0.01
_TRACKER_TRIALS, _MOST_SCALE = 5, 5000.0


@dataclass(frozen=True)
class LastLayer:
    schema: Schema
    crosses: list[Cross]
    bits: int
    tracking: bool
    """For the fresh head, whose rate is chosen by replay. The steady head's is chosen frozen."""
    jitter: float = np.inf
    """How far a tracker's overall level may wander by chance, as a standard deviation of the logit."""

    def encoder(self, head: Head, sample: Part) -> Encoder:
        config, batch = self.schema.config, sample.batch
        kind, from_base = learner_named(config.learner), recipe_for(config).from_base
        trees = len(head.forest or ())
        if from_base or kind.most_trees < 64:
            trees = min(trees, kind.most_trees)
        inputs = Inputs.plan(self.schema, batch, self.crosses, trees, raw=from_base)
        numbers = batch.numbers[: len(self.schema.active_numbers)] if sample.frame is None else sample.frame
        return Encoder(inputs, Scaler.fit(numbers) if kind.takes_dense and from_base else None)

    def _blueprint(self, head: Head, encoder: Encoder, sample: Part) -> tuple[Blueprint, F64]:
        """With, for a tracker, the chance for each field that two rows share an input of it."""
        few = head.examples(*sample.some(_RARITY_ROWS), encoder)
        plan = blueprint_for(self.schema.config, encoder, few, self.bits, _has_base(head))
        if not self.tracking:
            return plan, np.empty(0)
        _, inputs, counts = np.unique(few.hashes, return_inverse=True, return_counts=True)
        frequencies = np.bincount(few.fields, counts[inputs], len(plan.scales)) / max(few.rows, 1) ** 2
        return replace(plan, tracking=True, scales=plan.scales * _rarity(frequencies)), frequencies

    def create(self, head: Head, sample: Part, scale: float) -> Layer[AnyLearner]:
        encoder = self.encoder(head, sample)
        return Layer(encoder, create(self._blueprint(head, encoder, sample)[0], scale))  # type: ignore[arg-type]

    def audition(self, head: Head, train: Part, held: Part, held_extra: F64 | float, most_passes: int) -> Trial:
        """`held_extra` is what the held-out rows' base logits have besides the head's."""
        config, encoder = self.schema.config, self.encoder(head, train)
        lessons, asked = (
            train.map(partial(head.examples, encoder=encoder), config.threads),
            head.examples(*held, encoder),
        )
        asked = asked._replace(base=asked.base + held_extra)
        (blueprint, frequencies), judged = self._blueprint(head, encoder, train), can_judge(held.batch)
        if _has_base(head) or self.tracking:
            most_passes = 1
        due = lessons_due(held.batch, held.batch, config.delay) if self.tracking else None
        spread = head.examples(*train.some(_CALIBRATION_ROWS), encoder) if config.time and due is None else None

        def attempt(scale: float) -> Trial:
            learner = create(blueprint, scale)

            def judge() -> tuple[F64, F64]:
                if due is not None:
                    logits = predict_then_learn(learner, asked, asked, due)
                else:
                    logits = learner.logits(asked)
                    logits += level_shift(learner.logits(spread), *spread[6:]) if spread else 0
                return losses_of(logits, asked), logits

            trial = replace(with_early_stopping(learner, lessons, judge, most_passes), scale=scale)
            return trial if judged else replace(trial, passes=max(trial.passes, min(most_passes, 3)))

        threads = config.threads if isinstance(lessons, list) else 1  # else making the lessons has them all
        if config.rate or not judged:
            return attempt(1.0)
        with progress.task("Choosing the learning rate"):
            if self.tracking:
                most = _scale_within(self.jitter, blueprint, frequencies)
                scales = [most / RATE_STEP**step for step in range(_TRACKER_TRIALS)]
                return min(parallel.in_order(attempt, scales, threads), key=lambda trial: trial.loss)
            if _has_base(head):  # too high a rate would overfit the log's last hours
                return search_rate(attempt, -1, 5, doubt=2.5, threads=threads)
            return search_rate(attempt, -5, 5, threads=threads)


def _has_base(head: Head) -> bool:
    return head.forest is not None and head.forest_weight != 0


def _scale_within(jitter: float, blueprint: Blueprint, frequencies: F64) -> float:
    """The largest factor on the rate. If a click moves the level by g, chance alone spreads it by sqrt(g / 2)."""
    if blueprint.config.learner != "logistic" or blueprint.config.schedule not in (None, "constant"):
        return RATE_STEP**_TRACKER_TRIALS
    per_click = float(blueprint.rates(PAPER_RATES["constant"]) @ frequencies)
    return min(2 * jitter**2 / per_click, _MOST_SCALE)


def _rarity(frequencies: F64) -> F32:
    """For each field, a factor up to 1 on a tracker's rate, which goes as 1 over an input's frequency.

    At one rate for all, the inputs that most rows share would make the overall level jump with every click.
    """
    return np.asarray(_RARE / np.maximum(frequencies, _RARE), np.float32)

"""A head's online learner: what it sees, how fast it learns, and for how many passes."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.features.rates import Cross
from clickleaf.features.scaling import Scaler
from clickleaf.learners import AnyLearner, learner_named
from clickleaf.learners.base import Examples, LearnerSpec
from clickleaf.learners.logistic import PAPER_RATES
from clickleaf.learners.online import Update, predict_then_learn
from clickleaf.metrics import LOGIT_LIMIT, level_shift
from clickleaf.model.head import Encoder, Head, Layer
from clickleaf.model.replay import labels_due
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F32, F64
from clickleaf.training.dataset import Dataset
from clickleaf.training.plan import LearnerPlan
from clickleaf.training.rate_search import (
    RATE_STEP,
    Trial,
    create,
    learn_passes,
    learner_spec,
    losses_of,
    search_rate,
    with_early_stopping,
)
from clickleaf.training.recipes import recipe_for
from clickleaf.training.validation import can_validate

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
    sampled: bool = False
    """It is searched on some of the rows that it is to learn."""

    def encoder(self, head: Head, sample: Dataset) -> Encoder:
        config, batch = self.schema.config, sample.batch
        kind, from_base = learner_named(config.learner), recipe_for(config).from_base
        trees = len(head.forest or ())
        if from_base or kind.most_trees < 64:
            trees = min(trees, kind.most_trees)
        inputs = Inputs.plan(
            self.schema, batch, self.crosses, trees, from_base, vectors=not trees and not kind.takes_dense
        )
        numbers = batch.numbers[: len(self.schema.active_numbers)] if sample.matrix is None else sample.matrix
        return Encoder(inputs, Scaler.fit(numbers) if kind.takes_dense and from_base else None)

    def _spec(self, head: Head, encoder: Encoder, sample: Dataset) -> tuple[LearnerSpec, F64]:
        """With, for a tracker, the chance for each field that two rows share an input of it."""
        few = head.examples(*sample.some(_RARITY_ROWS), encoder)
        spec = learner_spec(self.schema.config, encoder, few, self.bits, _has_base(head))
        if not self.tracking:
            return spec, np.empty(0)
        _, inputs, counts = np.unique(few.hashes, return_inverse=True, return_counts=True)
        frequencies = np.bincount(few.fields, counts[inputs], len(spec.scales)) / max(few.rows, 1) ** 2
        return replace(spec, tracking=True, scales=spec.scales * _rarity(frequencies)), frequencies

    def fit(self, head: Head, dataset: Dataset, plan: LearnerPlan) -> Layer[AnyLearner]:
        encoder = self.encoder(head, dataset)
        learner = create(self._spec(head, encoder, dataset)[0], plan.scale)
        if plan.passes:
            examples = dataset.map(partial(head.examples, encoder=encoder), self.schema.config.threads)
            learn_passes(learner, examples, plan.passes)
        return Layer(encoder, learner)  # type: ignore[arg-type]

    def search(
        self,
        head: Head,
        train: Dataset,
        validation: Dataset,
        most_passes: int,
        blended: F64 | float = 0.0,
        jitter: float = np.inf,
    ) -> Trial:
        """`blended` is what the validation rows' base logits have besides the head's.

        `jitter` is how far a tracker's overall level may wander by chance, as a standard deviation of the logit.
        """
        config, encoder = self.schema.config, self.encoder(head, train)
        examples = train.map(partial(head.examples, encoder=encoder), config.threads)
        queries = head.examples(*validation, encoder)
        queries = queries._replace(base=queries.base + blended)
        (spec, frequencies), enough = self._spec(head, encoder, train), can_validate(validation.batch)
        if _has_base(head) or self.tracking:
            most_passes = 1
        due = labels_due(validation.batch, validation.batch, config.delay) if self.tracking else None
        levelling = head.examples(*train.some(_CALIBRATION_ROWS), encoder) if config.time and due is None else None

        def attempt(scale: float) -> Trial:
            learner = create(spec, scale)

            def validate() -> tuple[F64, F64]:
                if due is not None:
                    logits = predict_then_learn(learner, Update(queries, due), queries)
                else:
                    logits = learner.logits(queries)
                    if levelling:
                        shift, loss = _levelled(learner.logits(levelling), levelling)
                        # A quick learner can win on the last rows by unlearning the rest, and is not safe to freeze.
                        if scale > 1 and loss > _levelled(levelling.base, levelling)[1]:
                            return queries.trials * LOGIT_LIMIT, logits
                        logits += shift
                return losses_of(logits, queries), logits

            trial = replace(with_early_stopping(learner, examples, validate, most_passes), scale=scale)
            return trial if enough else replace(trial, passes=max(trial.passes, min(most_passes, 3)))

        threads = config.threads if isinstance(examples, list) else 1  # else making the examples has them all
        if config.rate or not enough or (self.sampled and learner_named(config.learner).starts_slowly):
            return attempt(1.0)
        with progress.task("Choosing the learning rate"):
            if self.tracking:
                most = _scale_within(jitter, spec, frequencies)
                scales = [most / RATE_STEP**step for step in range(_TRACKER_TRIALS)]
                return min(parallel.side_by_side(attempt, scales, threads), key=lambda trial: trial.loss)
            if _has_base(head):  # too high a rate would overfit the log's last hours
                return search_rate(attempt, -1, 5, margin=2.5, threads=threads)
            return search_rate(attempt, -5, 5, threads=threads)


def _levelled(logits: F64, rows: Examples) -> tuple[float, float]:
    """The shift that makes their mean right, and their loss with it."""
    shift = level_shift(logits, rows.clicks, rows.trials, rows.kept_negatives, rows.coverage)
    return shift, float(losses_of(logits + shift, rows).sum())


def _has_base(head: Head) -> bool:
    return head.forest is not None and head.forest_weight != 0


def _scale_within(jitter: float, spec: LearnerSpec, frequencies: F64) -> float:
    """The largest factor on the rate. If a click moves the level by g, chance alone spreads it by sqrt(g / 2)."""
    if spec.config.learner != "logistic" or spec.config.schedule not in (None, "constant"):
        return RATE_STEP**_TRACKER_TRIALS
    per_click = float(spec.rates(PAPER_RATES["constant"]) @ frequencies)
    return min(2 * jitter**2 / per_click, _MOST_SCALE)


def _rarity(frequencies: F64) -> F32:
    """For each field, a factor up to 1 on a tracker's rate, which goes as 1 over an input's frequency.

    At one rate for all, the inputs that most rows share would make the overall level jump with every click.
    """
    return np.asarray(_RARE / np.maximum(frequencies, _RARE), np.float32)

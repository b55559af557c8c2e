"""Terms of the logit that are learned apart from the features: the slot's, and the period's."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
lazy from scipy import optimize, sparse

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.features.inputs import Inputs
from clickleaf.metrics import level_shift, logit, losses, observed, sigmoid
from clickleaf.runtime.arrays import F64, Array, require
from clickleaf.runtime.errors import InputError

MAX_SLOTS = 1000
_WEEK = 7 * 86_400
_RIDGE, _SLOT_RIDGE = 2.0, 0.05


class PositionBias(msgspec.Struct):
    """The top slot is the lowest position, and its term is 0."""

    positions: F64
    terms: F64

    def __post_init__(self) -> None:
        require(self.terms.ndim == 1 and len(self.terms) and self.terms.shape == self.positions.shape, "slots")

    def __call__(self, slot: F64) -> F64:
        return np.nan_to_num(np.interp(slot, self.positions, self.terms)) * ~np.isnan(slot)

    @classmethod
    def fit(cls, schema: Schema, sample: Batch) -> PositionBias:
        """Jointly with an effect for every other value, since better ads are also shown higher."""
        sample = sample.take(np.flatnonzero(~np.isnan(sample.slot))[:: len(sample) // 300_000 + 1])
        positions, slot = np.unique(sample.slot, return_inverse=True)
        if not 0 < len(positions) <= MAX_SLOTS:
            raise InputError(f"Column {schema.config.position!r} must hold from 1 to {MAX_SLOTS} different positions.")
        rows, clicks, trials = len(sample), sample.clicks, sample.trials
        offsets, _, hashes, values = Inputs.plan(schema, sample, [], 0)(sample, np.empty((0, rows), np.int32))
        places = hashes & (2**18 - 1)
        used = np.bincount(places) > 0
        features = sparse.csr_array(
            (values.astype(np.float64), (np.cumsum(used) - 1)[places], offsets), (rows, used.sum())
        )
        design = sparse.hstack([sparse.csr_array((np.ones(rows), slot, np.arange(rows + 1))), features], "csr")
        ridge = np.where(np.arange(design.shape[1]) < len(positions), _SLOT_RIDGE, _RIDGE)
        rate = (clicks.sum() + 0.5) / (trials.sum() + 1)
        scale = 1 / np.sqrt(design.power(2).T @ (trials * rate * (1 - rate)) + ridge)  # evens out the curvature

        sampling = sample.kept_negatives, sample.coverage
        start = level_shift(np.zeros(1), np.array([rate]), np.ones(1), sampling[0], float(np.mean(sampling[1])))

        def loss(scaled: Array) -> tuple[float, Array]:
            weights = scaled * scale
            logits = start + design @ weights
            p, q = observed(logits, *sampling), sigmoid(logits)
            slope = design.T @ ((p * trials - clicks) * (1 - q) / (1 - sample.coverage * q)) + ridge * weights
            return float(losses(p, clicks, trials).sum() + ridge @ weights**2 / 2), slope * scale

        solved = optimize.minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B", options={"maxiter": 80})
        terms = (solved.x * scale)[: len(positions)]
        return cls(positions, terms - terms[0])


def with_position_bias(batch: Batch, bias: PositionBias | None) -> Batch:
    return replace(batch, offset=bias(batch.slot)) if bias else batch


@dataclass(frozen=True)
class Periods:
    """How far the click rate of each run of whole weeks lay from the log's.

    Training takes these terms as given, so that it does not credit a stormy month to whatever ran in it.
    Prediction goes without them. A log of under four weeks has one period.
    """

    start: float
    length: float
    terms: F64

    @classmethod
    def fit(cls, sample: Batch) -> Periods:
        start, weeks = sample.time.min(), np.ptp(sample.time) / _WEEK
        if not weeks >= 4:
            return cls(0.0, np.inf, np.zeros(1))
        length = _WEEK * np.ceil(weeks / 10)
        period = np.minimum((sample.time - start) // length, round(weeks * _WEEK / length) - 1).astype(np.int64)
        clicks, trials = (np.bincount(period, counts) for counts in sample.true_counts())
        rate = min(clicks.sum() / trials.sum(), 1 - 1e-9)
        prior_trials = 50 / (rate * (1 - rate))
        return cls(start, length, logit((clicks + rate * prior_trials) / (trials + prior_trials)) - logit(rate))

    def __call__(self, time: F64) -> F64:
        period = np.nan_to_num((time - self.start) / self.length).astype(np.int64)
        return self.terms.take(period, mode="clip")


def volatility(sample: Batch, logits: F64) -> float:
    """The standard deviation, beyond chance, of the log of an hour's clicks over their expectation."""
    _, hour = np.unique(sample.time // 3600, return_inverse=True)
    p = observed(logits, sample.kept_negatives, sample.coverage)
    clicks, expected, chance = (
        np.bincount(hour, w) for w in (sample.clicks, p * sample.trials, p * (1 - p) * sample.trials)
    )
    level = clicks.sum() / expected.sum()
    excess = max(float(np.sum((clicks - level * expected) ** 2 - chance)), 0) / np.sum((level * expected) ** 2)
    return float(np.sqrt(np.log1p(excess)) / max(1 - clicks.sum() / sample.trials.sum(), 0.25))

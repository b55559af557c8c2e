"""Fitting the calibration curve, on predictions of rows that the model had not learned."""

import numpy as np

from clickleaf.learners.curve import NO_CURVE, calibrated, curve_through, raised
from clickleaf.metrics import level_shift, sigmoid
from clickleaf.runtime.arrays import F64
from clickleaf.training.calibration.level import Scored
from clickleaf.training.validation import can_validate

_DEGREE, _KNOTS, _PERIODS = 3, 33, 10
_TAIL = 0.001  # of the information in the rows; a polynomial says nothing past where they lie
_LEAST_SLOPE = 0.1


def fit_curve(held_out: Scored, learned: Scored, timed: bool) -> F64:
    """A cubic that leaves the mean prediction as it is. Each term counts only as far as it stands out from chance.

    No term goes further than the learned rows bear out, but for a slope under 1: they cannot show that effects are
    overfitted or drift away. The end of a timed log is one period with a shape of its own, so chance there includes how
    far the log's oddest period lies.
    """
    logits, rows = held_out
    if not can_validate(rows):
        return NO_CURVE
    p, x = held_out.observed(held_out.shift()), logits - rows.offset
    information = p * (1 - p) * rows.trials
    low, high = np.quantile(x, [_TAIL, 1 - _TAIL], weights=information, method="inverted_cdf")
    if not high - low > 1e-3:
        return NO_CURVE
    knots = np.linspace(low, high, _KNOTS)
    basis = _orthonormal_powers(x.clip(low, high), knots, information)
    terms, errors = _regress(held_out, knots, basis)
    periods = np.array_split(np.arange(len(learned.rows)), _PERIODS if timed else 1)
    by_period = np.array([_regress(Scored(learned.logits[p], learned.rows.take(p)), knots, basis)[0] for p in periods])
    usual = by_period.mean(axis=0)
    errors = np.maximum(errors, np.square(by_period - usual).max(axis=0))
    terms *= np.maximum(1 - 2 * errors / (terms**2 + 1e-300), 0)  # Akaike's price of a term
    lowest, highest = np.append(-np.inf, np.minimum(usual[1:], 0)), np.maximum(usual, 0)
    additions = terms.clip(lowest, highest) @ basis
    if not additions.any():
        return NO_CURVE
    steps = np.maximum(np.diff(additions), (_LEAST_SLOPE - 1) * np.diff(knots))
    curve = curve_through(low, high, additions[0] + np.append(0, np.cumsum(steps)))
    expected, sampling = held_out.observed() * rows.trials, (rows.kept_negatives, rows.coverage)
    return raised(curve, level_shift(calibrated(curve, logits, rows.offset), expected, rows.trials, *sampling))


def _orthonormal_powers(x: F64, knots: F64, weights: F64) -> F64:
    """Polynomials of degree 1 and up, orthonormal over `x`, at the knots. Few distinct values leave higher ones 0."""
    powers = np.vander((np.append(x, knots) - knots.mean()) / np.ptp(knots), _DEGREE + 1, increasing=True)
    shares = np.append(weights / weights.sum(), np.zeros(len(knots)))
    for degree in range(_DEGREE + 1):
        lower, own = powers[:, :degree], powers[:, degree]
        own -= lower @ (shares * own @ lower)
        size = np.sqrt(shares @ own**2)
        own *= 1 / size if size > 1e-3 else 0
    return powers[len(x) :, 1:].T


def _regress(scored: Scored, knots: F64, basis: F64) -> tuple[F64, F64]:
    """The polynomials' coefficients and their variances, by Fisher scoring under a unit prior."""
    logits, rows = scored
    design = np.array([*(np.interp(logits - rows.offset, knots, values) for values in basis), np.ones(len(rows))])
    found, start = np.zeros(len(design)), scored.shift()
    for _ in range(10):
        added = start + found @ design
        p, q = scored.observed(added), sigmoid(logits + added)
        slope = (1 - q) / (1 - rows.coverage * q)  # of the observed logit against the true one
        residuals, weights = (rows.clicks - p * rows.trials) * slope, p * (1 - p) * rows.trials * slope**2
        inverse = np.linalg.inv(design * weights @ design.T + np.eye(len(found)))
        step = inverse @ (design @ residuals - found)
        found += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-3:
            break
    influence = inverse @ (design * residuals)
    return found[:_DEGREE], np.maximum(np.diag(inverse), np.square(influence).sum(axis=1))[:_DEGREE]

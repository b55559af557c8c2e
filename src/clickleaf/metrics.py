"""Log loss, normalized entropy, calibration and AUC, of rows that may carry weights."""

import math

import msgspec
import numpy as np

from clickleaf.runtime.arrays import F64, Array

# No logit leaves this range, so that p is never 0 or 1 and one bad row has a finite loss.
LOGIT_LIMIT = 30.0


class Scores(msgspec.Struct, frozen=True, omit_defaults=True):
    """`calibration` and `auc` are None where the rows leave them undefined."""

    rows: int
    log_loss: float
    ne: float
    calibration: float | None
    auc: float | None
    top_k_accuracy: dict[int, float] | None = None
    """For a label with many classes."""


class Interval(msgspec.Struct, frozen=True):
    """An estimate with its 95% confidence interval."""

    estimate: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """For a difference in loss."""
        return "better" if self.high < 0 else "worse" if self.low > 0 else "no clear difference"


class Comparison(msgspec.Struct, frozen=True):
    """A baseline's scores on the same rows."""

    scores: Scores
    log_loss_difference: Interval
    """The model's log loss minus the baseline's."""


def sigmoid(logits: Array) -> F64:
    return np.asarray(1 / (1 + np.exp(-np.clip(logits, -LOGIT_LIMIT, LOGIT_LIMIT), dtype=np.float64)))


def logit(p: Array | float) -> F64:
    p = np.clip(p, math.exp(-LOGIT_LIMIT), 1 - math.exp(-LOGIT_LIMIT))
    return np.asarray(np.log(p) - np.log1p(-p))


def observed(logits: Array, kept_negatives: Array | float, coverage: Array | float) -> F64:
    """The click rate to expect in a log that kept only some negatives and caught only some clicks."""
    caught = coverage * sigmoid(logits)
    return np.asarray(caught / (caught + kept_negatives * (1 - caught)))


def level_shift(
    logits: Array, clicks: Array, trials: Array, kept_negatives: Array | float, coverage: Array | float
) -> float:
    """What to add to every logit for the expected clicks to equal the observed ones."""
    shift = 0.0
    for _ in range(30):
        p = observed(logits + shift, kept_negatives, coverage)
        step = float(np.sum(clicks - p * trials) / (np.sum(p * (1 - p) * trials) + 1e-9))
        shift += min(max(step, -1), 1)
        if abs(step) < 1e-4:
            break
    return shift


def losses(p: Array, clicks: Array, trials: Array) -> F64:
    """Each row's log loss, summed over its trials."""
    p = np.clip(p, 1e-15, 1 - 1e-15)
    return np.asarray(-clicks * np.log(p) - (trials - clicks) * np.log1p(-p))


def log_loss(p: Array, clicks: Array, trials: Array) -> float:
    return float(losses(p, clicks, trials).sum() / max(trials.sum(), 1e-300))


def entropy(rate: float) -> float:
    return log_loss(np.array(rate), np.array(rate), np.array(1.0))


def auc(p: Array, clicks: Array, trials: Array) -> float | None:
    """The chance that a click outranks a non-click, with ties as a half."""
    _, tie = np.unique(p, return_inverse=True)
    positives, negatives = np.bincount(tie, clicks), np.bincount(tie, trials - clicks)
    pairs = positives.sum() * negatives.sum()
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / pairs) if pairs else None


def terms(p: Array, clicks: Array, trials: Array) -> F64:
    """What scores are sums of: for each row 1, its clicks, trials, loss and expected clicks."""
    return np.stack([np.ones(len(p)), clicks, trials, losses(p, clicks, trials), p * trials])


def score_cells(ranks: Array, sums: F64, background: float) -> Scores:
    """From the `terms` of rows, or of sets of rows that rank alike. NE divides by the entropy of `background`."""
    rows, clicks, trials, loss, expected = sums.sum(axis=1).tolist()
    loss /= max(trials, 1e-300)
    calibration = expected / clicks if clicks else None
    return Scores(round(rows), loss, loss / entropy(background), calibration, auc(ranks, sums[1], sums[2]))


def score(p: Array, clicks: Array, trials: Array, background: float) -> Scores:
    return score_cells(p, terms(p, clicks, trials), background)


def difference_sums(p: Array, other: Array, clicks: Array, trials: Array) -> F64:
    gaps = losses(p, clicks, trials) - losses(other, clicks, trials)
    return np.array([gaps.sum(), trials.sum(), gaps @ gaps, gaps @ trials, trials @ trials])


def difference_from(sums: F64) -> Interval:
    gaps, trials, squares, products, trial_squares = sums.tolist()
    mean = gaps / trials
    margin = 1.96 * math.sqrt(max(squares - 2 * mean * products + mean**2 * trial_squares, 0)) / trials
    return Interval(mean, mean - margin, mean + margin)


def paired_difference(p: Array, other: Array, clicks: Array, trials: Array) -> Interval:
    """Log loss of `p` minus that of `other` on the same rows. Negative means that `p` is better."""
    return difference_from(difference_sums(p, other, clicks, trials))


def compare(p: Array, baseline: Array, clicks: Array, trials: Array, background: float) -> Comparison:
    return Comparison(score(baseline, clicks, trials, background), paired_difference(p, baseline, clicks, trials))

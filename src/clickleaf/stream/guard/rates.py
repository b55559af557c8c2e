"""Finding the moment at which a segment's click rate changed, and measuring the rate since.

Clicks are compared with the steady head's expectation: the fresh head would follow a change and hide it.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.metrics import logit, sigmoid
from clickleaf.runtime.arrays import F64, Array, require

CLICKS, EXPECTED, SQUARES, UNMATCHED, LATE = range(5)
"""What is summed. `SQUARES` is of each row's expectation times its p. The last two are of clicks that joined no row."""

_CELLS = 192
_CELL_SECONDS, _FEWEST_CELL_CLICKS, _MOST_CELL_CLICKS = 300.0, 4.0, 60.0
_HALF_LIFE, _HOUR = 86_400.0, 3600.0
_PRIOR_CLICKS = 40.0
_FIRST_SWING, _LEAST_SWING, _SWING_RATE = 0.05, 0.03, 0.05
# Squared standard scores. Every run of cells is tested in every segment, but a return is looked for in one place.
_SUSPICIOUS, _RETURNED, _CHANGED = 10.0, 16.0, 27.0
_NEARLY_AS_LIKELY = 0.7


class Change(NamedTuple):
    segment: int
    cell: int


class Measurement(NamedTuple):
    term: float
    error: float
    totals: F64
    settled: bool
    """More clicks would hardly make it more exact."""


def deviance(count: Array, expected: Array) -> F64:
    """Poisson's, which is about chi-squared with one degree of freedom."""
    return np.asarray(2 * (count * np.log((count + 1e-12) / (expected + 1e-12)) - count + expected))


def contrast(clicks: Array, expected: Array, other_clicks: Array, other_expected: Array) -> F64:
    """The deviance against two sets of rows having one ratio of clicks to expectation."""
    pooled = (clicks + other_clicks) / (expected + other_expected + 1e-12)
    return deviance(clicks, expected * pooled) + deviance(other_clicks, other_expected * pooled)


class Rates(msgspec.Struct):
    """For each segment, the totals since its rate last changed. The latest are kept apart, in short cells."""

    starts: F64
    cells: F64
    """Shape (cells, segments, totals)."""
    earlier: F64
    """Those before the first cell, fading over days so that a slow drift is no change."""
    priors: F64
    """Clicks over expectation where the rate is a usual one, or else NaN."""
    biases: F64
    """The steady head's own error, as that ratio."""
    swings: F64
    """The standard deviation, beyond chance, of the log of an hour's ratio."""
    hour: F64
    """The clicks and expectation of the hour so far."""
    usual_misses: F64
    """Unmatched and late clicks for each expected one, before the rate changed."""
    suspect_since: float | None = None
    """When all traffic's rate seems to have changed, though chance might yet explain it."""

    def __post_init__(self) -> None:
        require(self.cells.shape == (len(self.starts), *self.earlier.shape), "guard")

    @classmethod
    def empty(cls, segments: int, volatility: float) -> Rates:
        totals = np.empty(0), np.empty((0, segments, LATE + 1)), np.zeros((segments, LATE + 1))
        swings = np.full(segments, max(volatility, _FIRST_SWING))
        return cls(*totals, np.ones(segments), np.ones(segments), swings, np.zeros((segments, 2)), np.zeros(2))

    def add(self, totals: F64, start: float, end: float) -> None:
        size = self.cells[-1, :, EXPECTED].max() if len(self.starts) else np.inf
        if size < _FEWEST_CELL_CLICKS or (size < _MOST_CELL_CLICKS and start < self.starts[-1] + _CELL_SECONDS):
            self.cells[-1] += totals
        else:
            if dropped := int(len(self.starts) == _CELLS):
                self.earlier = self.earlier * 0.5 ** ((self.starts[1] - self.starts[0]) / _HALF_LIFE) + self.cells[0]
            self.starts = np.append(self.starts[dropped:], start)
            self.cells = np.concatenate([self.cells[dropped:], [totals]])
        self.hour += totals[:, :SQUARES]
        if start // _HOUR != end // _HOUR:
            self._learn_swings()

    def _learn_swings(self) -> None:
        """An hour moves the estimate only as far as its clicks can tell a swing from chance."""
        (clicks, expected), (all_clicks, all_expected) = self.hour.T, self._with_priors(self._whole())
        due, variance = expected * (all_clicks + 0.5) / (all_expected + 0.5) + 1e-9, self.swings**2
        surprise = np.minimum((clicks / due - 1) ** 2 / (variance + 1 / due), _SUSPICIOUS)
        variance *= 1 + _SWING_RATE * variance / (variance + 1 / due) * (surprise - 1)
        self.swings, self.hour = np.maximum(np.sqrt(variance), _LEAST_SWING), np.zeros_like(self.hour)

    def _whole(self) -> F64:
        return np.asarray(self.earlier + self.cells.sum(axis=0))

    def _with_priors(self, totals: F64) -> tuple[F64, F64]:
        weights = _PRIOR_CLICKS * ~np.isnan(self.priors)
        return totals[..., CLICKS] + weights * np.nan_to_num(self.priors), totals[..., EXPECTED] + weights

    def find_change(self, usual_terms: dict[int, list[float]]) -> Change | None:
        """Tests every trailing run of cells against all before it. `usual_terms` are the levels to return to."""
        runs = np.cumsum(self.cells[::-1], axis=0)[::-1]
        clicks, expected = runs[..., CLICKS], runs[..., EXPECTED]
        before = self._with_priors(np.maximum(self.earlier + runs[0] - runs, 0))
        usual = (before[0] + 0.5) / (before[1] + 0.5)
        by_chance, shift = contrast(clicks, expected, *before), np.log((clicks + 0.5) / (expected * usual + 0.5))
        scores = 1 / (1 / np.maximum(by_chance, 1e-9) + self.swings**2 / (shift**2 + 1e-12))
        changed = scores > _CHANGED
        for segment, terms in usual_terms.items():
            for term in terms:
                way = np.log(self.ratio_at(segment, term) / usual[:, segment])
                returned = np.abs(shift[:, segment] - way) < np.abs(way) / 2
                changed[:, segment] |= returned & (scores[:, segment] > _RETURNED)
        likeliest, onsets = by_chance.max(axis=0), by_chance.argmax(axis=0)
        self.suspect_since = float(self.starts[onsets[0]]) if scores[:, 0].max() > _SUSPICIOUS else None
        segment = int(np.argmax(likeliest * changed.any(axis=0)))
        if likeliest[0] > _NEARLY_AS_LIKELY * likeliest[segment]:  # a large segment is only the likeliest to show it
            segment = 0
        return Change(segment, int(onsets[segment])) if changed[:, segment].any() else None

    def begin(self, change: Change, served_term: float | None) -> bool:
        """Start the segment's totals again. `served_term` is that of the rate that ends, if the model had it.

        Returns whether that rate was seen in just one cell.
        """
        segment, cell = change
        ended = self.cells[:cell, segment]
        totals = self.earlier[segment] + ended.sum(axis=0)
        brief = bool(np.count_nonzero(ended[:, EXPECTED]) <= 1 and not self.earlier[segment, EXPECTED])
        if served_term is not None and not brief:
            expected = totals[EXPECTED] * self.ratio_at(segment, served_term)
            self.biases[segment] *= (totals[CLICKS] + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS)
            if not segment:
                self.usual_misses = totals[UNMATCHED:] / (totals[EXPECTED] + _PRIOR_CLICKS)
        own = self.cells[cell:, segment].copy()
        self.discard(self.starts[cell])  # the other segments' share of these rows would show the same change again
        self.restart(segment)
        self.cells[cell:, segment] = own
        return brief

    def discard(self, since: float) -> None:
        self.cells[self.starts >= since], self.suspect_since = 0, None

    def restart(self, segment: int) -> None:
        self.cells[:, segment] = self.earlier[segment] = self.hour[:] = 0
        self.priors[segment] = np.nan

    def measure(self, segment: int) -> Measurement:
        totals = self._whole()[segment]
        rate, bias = _typical_p(totals), self.biases[segment]
        found = min(rate * (totals[CLICKS] + 0.5) / (totals[EXPECTED] * bias + 0.5), 0.999)
        error = np.sqrt(1 / (totals[CLICKS] + 0.5) + self.swings[segment] ** 2) / (1 - min(found, 0.75))
        return Measurement(
            float(logit(found) - logit(rate)),
            float(error),
            totals,
            bool(totals[CLICKS] * self.swings[segment] ** 2 > 1),
        )

    def ratio_at(self, segment: int, term: float) -> float:
        rate = _typical_p(self.earlier[segment] + self.cells[:, segment].sum(axis=0))
        return float(self.biases[segment] * sigmoid(logit(rate) + term) / rate)


def _typical_p(totals: F64) -> float:
    """That of a row which moves with a term as all do together."""
    return float(np.clip(totals[SQUARES] / (totals[EXPECTED] + 1e-12), 1e-6, 0.99))

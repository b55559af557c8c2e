"""How long outcomes take, with no assumed shape. A row's coverage is the share that have come by its age.

A young row has had no time for a slow outcome, so plain shares of the delays seen would be too quick. Delays are cut
into steps instead. A step's hazard is the share of the outcomes up to its end that fall within it, taken among rows
that are old enough for it, and coverage is a product over the later steps (Lynden-Bell, 1971). Each stage multiplies
the odds of those hazards by the segments of one column, shrunk as far as leaving one outcome out bears.
"""

from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from clickleaf.data.outcomes.segments import Segments, in_stages
from clickleaf.runtime.arrays import F32, F64, I64, U32, Array, require
from clickleaf.runtime.jit import kernel
from clickleaf.runtime.parallel import spans

_STEPS_AN_OCTAVE, _MOST_OCTAVES = 3, 16
_OLD_ROWS = 0.05  # the last step ends where this share of the outcomes' rows are old enough for it
_PRIOR_OUTCOMES, _LEAST_HAZARD = 3, 1e-5
_STRENGTHS = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100)  # in outcomes
_LEAST_GAIN = 8.0  # nats; chance gives the best of a hundred columns about half of it
_OPEN_STEPS, _OPEN_SHARE = 2, 0.03
_ALL_ROWS, _PIECE_ROWS = -1, 4096
LEAST_COVERAGE = 1e-6


class Outcomes(NamedTuple):
    """Of rows that have had one."""

    codes: U32
    delays: F64
    ages: F64


class _Stage(msgspec.Struct):
    column: int
    codes: U32
    lifts: F32
    """A row for each code, and one for any other."""

    def __call__(self, codes: U32) -> F32:
        if self.column == _ALL_ROWS:
            return self.lifts[:1]
        places = np.searchsorted(self.codes, own := codes[self.column]).clip(max=len(self.codes) - 1)
        return self.lifts[np.where(self.codes[places] == own, places, -1)]


class Delays(msgspec.Struct):
    edges: F64
    hazards: F64
    """Of all rows, for the step that ends at each edge but the first."""
    stages: list[_Stage] = []
    prior: Delays | None = None
    """What was known before. As far as it reaches, it stands in place of `hazards`."""
    open_ended: bool = False
    """Outcomes were still coming at the greatest age seen, so some are missing from every row."""

    def __post_init__(self) -> None:
        require(len(self.edges) > 1 and self.hazards.shape == (len(self.edges) - 1,), "delays")
        require(all(s.lifts.shape == (len(s.codes) + 1, len(self.hazards)) for s in self.stages), "delays")

    @classmethod
    def fit(
        cls, outcomes: Outcomes, window: float | None = None, horizon: float = np.inf, prior: Delays | None = None
    ) -> Delays | None:
        """Exact at the `window`, and of no use before it. None if no outcome is known to come later than that."""
        codes, delays, ages = outcomes.codes, outcomes.delays, np.minimum(outcomes.ages, horizon)
        oldest = float(np.quantile(ages, 1 - _OLD_ROWS)) if len(ages) else 0.0
        last = min(max(oldest, prior.edges[-1] if prior else 0), horizon)
        first = max(last / 2**_MOST_OCTAVES if window is None else window, 1e-3)
        if last <= first or not (prior or (delays > first).any()):
            return None
        edges = np.geomspace(first, last, 1 + int(np.ceil(_STEPS_AN_OCTAVE * np.log2(last / first))))
        step, steps_seen = np.searchsorted(edges, delays) - 1, np.searchsorted(edges, ages, "right") - 1
        counted = step < steps_seen
        codes, steps = np.ascontiguousarray(codes[:, counted]), np.stack([step[counted], steps_seen[counted]], 1)
        whole = Segments(_ALL_ROWS, np.zeros(1, np.uint32), np.zeros(len(steps), np.int64))
        in_step, at_risk = _totals(whole, steps, np.zeros((1, len(edges) - 1)))[:2, 0]
        fitted = cls(edges, in_step / (at_risk + _PRIOR_OUTCOMES), prior=prior)
        fitted._add_stages(codes, steps, whole)
        late = 1 - fitted.coverage(codes, edges[max(len(edges) - 1 - _OPEN_STEPS, 0)])
        fitted.open_ended = bool(last < horizon and len(late) and np.quantile(late, 0.99) > _OPEN_SHARE)
        return fitted

    def _add_stages(self, codes: U32, steps: I64, whole: Segments) -> None:
        hazards = self._hazards(codes)

        def gain(segments: Segments) -> float:
            return _best_lifts(_totals(segments, steps, hazards))[0] - _LEAST_GAIN

        firsts = [whole] if self.prior and gain(whole) > 0 else []
        for segments in chain(firsts, in_stages(codes, gain)):
            lifts = _best_lifts(_totals(segments, steps, hazards))[1]
            self.stages.append(
                _Stage(segments.column, segments.codes, np.pad(lifts, ((0, 1), (0, 0)), constant_values=1))
            )
            hazards = self._hazards(codes)

    @property
    def by_segment(self) -> bool:
        return any(stage.column != _ALL_ROWS for stage in self.stages) or bool(self.prior and self.prior.by_segment)

    def _hazards(self, codes: U32) -> F64:
        """Shape (rows, steps), or a single row that stands for all."""
        hazards = self.hazards[None]
        if self.prior:
            come = _interpolated(self.prior.edges, self.prior._arrived(codes), self.edges)
            hazards = np.where(
                self.edges[:-1] < self.prior.edges[-1], 1 - come[:, :-1] / (come[:, 1:] + 1e-300), hazards
            )
        if self.prior or self.stages:
            hazards = hazards.clip(_LEAST_HAZARD, 1 - _LEAST_HAZARD)
        odds = hazards / (1 - hazards)
        for stage in self.stages:
            odds = odds * stage(codes)
        return np.asarray(odds / (1 + odds))

    def _arrived(self, codes: U32) -> F64:
        """The coverage at each edge."""
        later = np.cumprod(1 - self._hazards(codes)[:, ::-1], axis=1)[:, ::-1]
        return np.pad(later, ((0, 0), (0, 1)), constant_values=1)

    def coverage(self, codes: U32, ages: F64 | float) -> F64:
        ages, edges, found = np.full(codes.shape[1], ages), np.append(0, self.edges), np.empty(codes.shape[1])
        for rows in spans(len(ages), _PIECE_ROWS):
            _at_ages(edges, np.pad(self._arrived(codes[:, rows]), ((0, 0), (1, 0))), ages[rows], found[rows])
        return found.clip(LEAST_COVERAGE, 1)

    def quantiles(self, codes: U32, shares: F64) -> F64:
        """The age at which each row has so much coverage."""
        arrived = np.broadcast_to(self._arrived(codes), (len(shares), len(self.edges)))
        step, rows = (arrived[:, 1:-1] < shares[:, None]).sum(axis=1), np.arange(len(shares))
        low, high = arrived[rows, step], arrived[rows, step + 1]
        return np.asarray(
            self.edges[step] + np.diff(self.edges)[step] * ((shares - low) / (high - low + 1e-300)).clip(0, 1)
        )


def _interpolated(edges: F64, arrived: F64, ages: F64) -> F64:
    """Each row of `arrived` at all these ages."""
    shares = np.array([np.interp(ages, np.append(0, edges), unit) for unit in np.eye(len(edges) + 1)[1:]])
    return np.asarray(arrived @ shares)


@kernel(allocates=True)
def _at_ages(edges: F64, arrived: F64, ages: F64, out: F64) -> None:
    for row in range(len(ages)):
        own, step = arrived[min(row, len(arrived) - 1)], 1
        while step < len(edges) - 1 and edges[step] < ages[row]:
            step += 1
        part = min((ages[row] - edges[step - 1]) / (edges[step] - edges[step - 1]), 1.0)
        out[row] = own[step - 1] + part * (own[step] - own[step - 1])


def _totals(segments: Segments, steps: I64, hazards: F64) -> F64:
    """For each segment and step: outcomes in it, those at risk, and both sums of Mantel and Haenszel's odds ratio."""
    totals = np.zeros((len(segments.codes) + 1, hazards.shape[1], 4))
    _add_up(segments.of_row, steps, hazards, totals)
    return np.moveaxis(totals[:-1], 2, 0)


@kernel()
def _add_up(segment: I64, steps: I64, hazards: F64, totals: F64) -> None:
    for row in range(len(segment)):
        own, sums = hazards[min(row, len(hazards) - 1)], totals[segment[row]]
        for step in range(max(steps[row, 0], 0), steps[row, 1]):
            within = step == steps[row, 0]
            sums[step, 0] += within
            sums[step, 1] += 1
            sums[step, 2 if within else 3] += 1 - own[step] if within else own[step]


def _best_lifts(totals: F64) -> tuple[float, F32]:
    """With the nats that they gain on outcomes that are left out in turn."""
    in_step, at_risk, above, below = totals[:, totals[1] > 0]
    mean = (in_step - above + below) / at_risk

    def gain(strength: float) -> float:
        if_within: Array = (np.maximum(above - (1 - mean), 0) + strength) / (below + strength)
        if_earlier: Array = (above + strength) / (np.maximum(below - mean, 0) + strength)
        within = in_step @ np.log(if_within / (1 - mean + mean * if_within))
        return float(within - (at_risk - in_step) @ np.log(1 - mean + mean * if_earlier))

    best, strength = max((gain(strength), strength) for strength in _STRENGTHS)
    return best, ((totals[2] + strength) / (totals[3] + strength)).astype(np.float32)

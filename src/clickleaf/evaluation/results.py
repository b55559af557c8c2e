"""What `evaluate` returns."""

import math

from clickleaf.metrics import Comparison, Interval, Scores
from clickleaf.runtime.display import html_table
from clickleaf.training.gate import Verdict


class SegmentScores(Scores, frozen=True, omit_defaults=True):
    calibration_interval: Interval | None = None
    log_loss_difference: Interval | None = None
    """From the baseline's."""

    @property
    def calibration_span(self) -> str:
        return f"{found.low:.2f} to {found.high:.2f}" if (found := self.calibration_interval) else ""

    @property
    def fault(self) -> tuple[float, float]:
        """How far its calibration is surely off, and then in how many of its margins."""
        if not (found := self.calibration_interval):
            return 0.0, 0.0
        nearest = max(found.low, min(found.high, 1))
        return abs(math.log(nearest)), abs(1 / found.estimate - 1) / (1 / found.low - 1 / found.high + 1e-300)


class Evaluation(Scores, frozen=True, omit_defaults=True):
    groups: dict[str, SegmentScores] = {}
    """The segments that `by` asks for, the worst calibrated first."""
    gate: Verdict | None = None
    baseline: Comparison | None = None
    training_files: list[str] = []
    """Files among the data that the model has learned from, which flatter it."""

    def _repr_html_(self) -> str:
        named = {"all rows": self} | ({"baseline": self.baseline.scores} if self.baseline else {}) | self.groups
        rows = ((name, s.rows, s.log_loss, s.ne, s.calibration, s.auc) for name, s in named.items())
        return html_table(("", "rows", "log_loss", "ne", "calibration", "auc"), rows)

"""What the guard remembers: recent totals, for all traffic and for each segment, and the faults that it has found."""

from functools import cached_property

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.runtime.arrays import F64, Bools, require
from clickleaf.stream.guard.signals import Signals

_CELLS = 72
_CELL_SECONDS, _CELL_CLICKS = 300.0, 60.0
_BASELINE_HALF_LIFE = 86_400.0
PRIOR_CLICKS = 10.0
CLICKS, EXPECTED, ROWS, SHARES = range(4)


class Fault(msgspec.Struct, omit_defaults=True):
    """A period whose rows, in one segment or in all, are not to be learned from."""

    reason: str
    start: float
    end: float | None = None
    segment: int = 0
    by_operator: bool = False
    signal: int = CLICKS
    healthy: float = 0.0
    faulty: float = 0.0
    """The signal's level before the fault and during it."""
    evidence: float = 0.0
    """The deviance gathered in favour of having healed."""


class Guard(msgspec.Struct, dict=True):
    """It keeps recent totals in short cells, and `checks.py` tests every trailing run of cells against the rest.

    Clicks are compared with a slow model's expectation: the fresh model would follow a fault and hide it.
    """

    schema: Schema
    medians: F64
    volatility: float
    """The standard deviation, beyond chance, of the log of an hour's clicks over their expectation."""
    starts: F64
    cells: F64
    """Shape (cells, segments, CLICKS to the last share)."""
    baseline: F64
    """Clicks and expectation of each segment before the first cell, fading over days."""
    swings: F64
    """For each share, the mean square of its usual changes."""
    faults: list[Fault] = []
    trips: int = 0
    suspicious: bool = False

    def __post_init__(self) -> None:
        require(self.cells.shape == (len(self.starts), *self.swings.shape), "guard")

    @classmethod
    def watching(cls, schema: Schema, medians: F64, volatility: float) -> "Guard":
        signals = Signals(schema, medians)
        shape = (len(signals.segments), SHARES + len(signals.shares))
        return cls(
            schema, medians, volatility, np.empty(0), np.empty((0, *shape)), np.zeros((shape[0], 2)), np.zeros(shape)
        )

    @cached_property
    def signals(self) -> Signals:
        return Signals(self.schema, self.medians)

    @property
    def open_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.end is None]

    def suspects(self, batch: Batch) -> Bools:
        suspect = np.zeros(len(batch), bool)
        first, last = batch.time.min(initial=np.inf), batch.time.max(initial=-np.inf)
        for fault in self.faults:
            end = np.inf if fault.end is None else fault.end
            if fault.start <= last and first < end:
                suspect |= (
                    (batch.time >= fault.start) & (batch.time < end) & self.signals.in_segment(batch, fault.segment)
                )
        return suspect

    def forget_usual(self) -> None:
        """Take the stream as it is now for the usual."""
        self.starts, self.cells, self.suspicious = self.starts[:0], self.cells[:0], False
        self.baseline[:] = -0.99 * PRIOR_CLICKS

    def add(self, totals: F64, start: float) -> None:
        if len(self.starts) and start < self.starts[-1] + _CELL_SECONDS and self.cells[-1, 0, EXPECTED] < _CELL_CLICKS:
            self.cells[-1] += totals
        elif totals[0, ROWS]:
            dropped = int(len(self.starts) == _CELLS)
            if dropped:
                self.baseline *= 0.5 ** ((self.starts[1] - self.starts[0]) / _BASELINE_HALF_LIFE)
                self.baseline += self.cells[0, :, :ROWS]
            self.starts, self.cells = (
                np.append(self.starts[dropped:], start),
                np.concatenate([self.cells[dropped:], [totals]]),
            )

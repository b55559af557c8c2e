"""The joined log's rows with all the outcomes that have come since, for growing trees and for exports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from clickleaf.data.outcomes.delays import Delays
from clickleaf.data.outcomes.segments import segment_codes
from clickleaf.runtime.arrays import F64, I64, U32
from clickleaf.stream.scored_rows import ScoredRows


@dataclass(frozen=True)
class LateLabels:
    numbers: I64
    """Of the rows that have had a late outcome, in order, and then one past them all."""
    delays: F64
    values: F64
    known: Delays | None
    now: float

    @classmethod
    def of(cls, logged: Iterable[ScoredRows], known: Delays | None, now: float) -> LateLabels:
        parts = [(np.full(1, np.iinfo(np.int64).max), np.full(1, np.nan), np.full(1, np.nan))]
        for scored in logged:
            late = scored.take(scored.corrections & (scored.rows.clicks > 0))
            assert late.number is not None and late.rows.delays is not None and late.rows.values is not None
            parts.append((late.number, late.rows.delays, late.rows.values))
        numbers, delays, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(numbers)
        return cls(numbers[order], delays[order], values[order], known, now)

    def __call__(self, scored: ScoredRows, codes: U32 | None = None) -> ScoredRows:
        """Without the corrections. `codes` are one row's, to stand for rows whose columns are an earlier model's."""
        scored = scored.take(~scored.corrections)
        rows = scored.rows
        assert scored.number is not None and rows.delays is not None and rows.values is not None
        places = np.searchsorted(self.numbers, scored.number)
        late = self.numbers[places] == scored.number
        codes = segment_codes(rows) if codes is None else codes.repeat(len(rows), axis=1)
        scored.rows = replace(
            rows,
            clicks=np.where(late, rows.trials, rows.clicks),
            delays=np.where(late, self.delays[places], rows.delays),
            values=np.where(late, self.values[places], rows.values),
            coverages=self.known.coverage(codes, self.now - rows.time) if self.known else None,
        )
        return scored

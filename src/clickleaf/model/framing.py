"""From a training log's rows to what trees and learners take. It holds no rows, so workers can be sent it."""

from dataclasses import dataclass, replace

from clickleaf.config import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.spool import Batches
from clickleaf.features.folds import Folds
from clickleaf.features.history import with_readings
from clickleaf.features.offsets import Periods, Slots, with_slots
from clickleaf.features.treatments import Treatments
from clickleaf.learners.base import Examples
from clickleaf.model.head import Encoder, Head
from clickleaf.model.sample import Part, Thinning
from clickleaf.trees.growing import Rows


@dataclass(frozen=True)
class Framing:
    config: Config
    folds: Folds
    periods: Periods
    slots: Slots | None = None
    treatments: Treatments | None = None
    fresh: bool = False

    def in_period(self, batch: Batch) -> Batch:
        return replace(batch, offset=batch.offset + self.periods(batch.time))

    def counted(self, held_out: bool, batch: Batch) -> Batch:
        """The held-out rows or the others, as click-rate tables count them."""
        wanted = self.folds.held_out(batch) == held_out
        return self.in_period(with_slots(batch if wanted.all() else batch.take(wanted), self.slots))

    def part(self, batch: Batch, out_of_fold: bool = True) -> Part:
        """The steady head learns with each period's level given. The fresh head has history to tell it."""
        treatments = self.treatments
        frame = treatments.frame(batch, self.folds.of(batch) if out_of_fold else None) if treatments else None
        if self.fresh:
            return Part(batch, None if frame is None else with_readings(frame, batch))
        return Part(self.in_period(batch), frame)

    def lesson(self, head: Head, encoder: Encoder, batch: Batch) -> Examples:
        return head.examples(*self.part(with_slots(sampling.as_configured(batch, self.config), self.slots)), encoder)


def tree_rows(batches: Batches, framing: Framing, thinning: Thinning, bias: float) -> Rows:
    return framing.part(with_slots(thinning.draw(framing.config, batches), framing.slots)).tree_rows(bias)

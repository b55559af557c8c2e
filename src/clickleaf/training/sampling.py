"""The bounded sample of a log on which trees grow and settings are chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from clickleaf.config.training import Config
from clickleaf.data import sampling
from clickleaf.data.batch import Batch
from clickleaf.data.schema import Schema
from clickleaf.data.storage.partition import Totals
from clickleaf.data.storage.partitioned_log import Batches, PartitionedLog
from clickleaf.runtime.errors import InputError
from clickleaf.training.recipes import Recipe

SMALL_ROWS = 150_000
_USUAL_ROWS, _RESERVOIR_ROWS = 500_000, 300_000
_NEGATIVES_PER_CLICK = 3


@dataclass(frozen=True)
class SamplingPlan:
    """Negatives go first, as they carry the least. Rows go only once few negatives are left."""

    rows: float
    negatives: float
    seed: int

    @classmethod
    def to_fit(cls, most: int, rows: float, clicked: float, seed: int) -> SamplingPlan:
        others = max(rows - clicked, 1)
        negatives = min(1.0, max(most - clicked, _NEGATIVES_PER_CLICK * clicked, 1) / others)
        return cls(min(1.0, most / (clicked + negatives * others)), negatives, seed)

    @property
    def keeps_all(self) -> bool:
        return self.rows == self.negatives == 1

    def __call__(self, batch: Batch) -> Batch:
        return sampling.thinned(batch, self.rows, self.negatives, self.seed, "sample ")

    def draw(self, config: Config, batches: Batches) -> Batch:
        return Batch.concatenate([self(sampling.as_configured(batch, config)) for batch in batches])


def plan_sampling(
    schema: Schema, partitions: PartitionedLog, recipe: Recipe
) -> tuple[SamplingPlan, SamplingPlan | None]:
    """For the sample, and for the trees if they are to have more rows than one worker holds."""
    config = schema.config
    row_bytes = 3 * partitions.nbytes / partitions.rows + 16 * (3 * len(schema.columns) + 2 * recipe.crosses)
    fitting = max(int(config.memory_bytes / row_bytes), 2000)
    clicked = partitions.clicked_rows * config.keep_rows
    rows = clicked + (partitions.rows - partitions.clicked_rows) * config.keep_rows * config.keep_negatives
    useful = min(max(SMALL_ROWS, (1 + recipe.negatives_per_click) * max(clicked, 1)), _USUAL_ROWS)
    sample = SamplingPlan.to_fit(min(config.tree_rows or int(useful), fitting), rows, clicked, config.seed)
    wanted = int(min(config.tree_rows or 0, rows))
    if wanted <= fitting:
        return sample, None
    if wanted > fitting * partitions.executor.workers:
        needed = wanted * row_bytes / partitions.executor.workers / 2**30
        raise InputError(
            f"Trees on {wanted:,} rows need --memory {needed:.2g}, and it is {config.memory:g}. "
            "Raise that, lower --tree-rows, or share the rows among the workers of a --cluster."
        )
    return sample, SamplingPlan.to_fit(wanted, rows, clicked, config.seed)


@dataclass
class Reservoir:
    """A bounded sample of a log whose length is not known. It takes fewer of the batches as they come."""

    plan: SamplingPlan
    most_rows: float
    parts: list[Batch] = field(default_factory=list)
    seen: int = 0
    step: int = 1

    @classmethod
    def like(cls, opening: Sequence[Batch], config: Config) -> Reservoir:
        totals = sum(map(Totals.of, opening), Totals())
        negatives = min(1.0, _NEGATIVES_PER_CLICK * totals.clicked_rows / max(totals.rows - totals.clicked_rows, 1))
        most_rows = min(_RESERVOIR_ROWS, config.memory_bytes / 8 * totals.rows / totals.nbytes)
        return cls(SamplingPlan(1.0, negatives, config.seed), most_rows)

    def add(self, batch: Batch) -> None:
        if self.seen % self.step == 0:
            self.parts.append(self.plan(batch))
        self.seen += 1
        if len(self.parts) > 1 and sum(map(len, self.parts)) > self.most_rows:
            self.parts, self.step = self.parts[::2], 2 * self.step

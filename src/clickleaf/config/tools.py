"""The options of the simulator, of evaluation, and of the smaller commands."""

from dataclasses import dataclass
from typing import Annotated

from clickleaf.config.options import DURATION, NAMES, Names, option
from clickleaf.runtime.errors import InputError


@dataclass(frozen=True)
class Traffic:
    seed: Annotated[int, option("N", "The seed of the random numbers.", ge=0)] = 0
    world: int = 0
    days: Annotated[float, option("X", "How long the log runs.")] = 14
    click_rate: Annotated[float, option("X", "The mean true probability.")] = 0.03
    users: Annotated[int, option("N", "How many users there are.")] = 100_000
    ads: int = 1_000
    """How many run at any time. Each runs for `ad_days`, and then a new one takes its place."""
    ad_days: float = 20
    drift: Annotated[float, option("X", "How far ads' appeal wanders; 0 for not at all.")] = 1.0
    position_bias: float = 0.5
    """How much lower the logit is in each further slot."""
    median_delay: float = 20.0
    """Seconds from impression to click. Delays are log-normal, and 99% are under 30 times this."""
    extra_columns: Annotated[int, option("N", "More counts and ids, of weak signal.", ge=0, le=1000)] = 0

    def __post_init__(self) -> None:
        if not (0 < self.click_rate < 1 and min(self.days, self.users, self.ads, self.ad_days) > 0 <= self.seed):
            raise InputError("The click rate must lie between 0 and 1, and the other settings must be positive.")


@dataclass(frozen=True)
class Evaluating:
    replay: Annotated[bool, option("", "Predict each row, and learn it after the label delay.")] = False
    label_delay: Annotated[str, option(DURATION, "For --replay. Default: the model's.")] | None = None
    gate: Annotated[bool, option("", "Exit 3 if the model is worse than --against or --baseline.")] = False
    baseline: Annotated[str, option("COL", "Another model's predictions to compare with.")] | None = None
    html: Annotated[str, option("FILE", "Also write charts, as one page.")] | None = None
    top: Annotated[int, option("K", "With many classes, the k of top-k accuracy.", ge=1)] = 5


@dataclass(frozen=True)
class Explaining:
    rows: Annotated[int, option("N", "How many rows, from the first.", ge=1)] = 10


@dataclass(frozen=True)
class OffPolicy:
    item: Annotated[str, option("COL", "The item that was shown.")] = "item_id"
    propensity: Annotated[str, option("COL", "The chance that it had of its slot.")] = "propensity"


@dataclass(frozen=True)
class PageRanking:
    damping: Annotated[float, option("X", "The chance of following an edge rather than restarting.")] = 0.85
    restart: Annotated[Names, option(NAMES, "Restart at these nodes only.")] = ()
    max_iterations: Annotated[int, option("N", "The most passes over the edges.", ge=1)] = 1000

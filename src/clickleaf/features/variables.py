"""What a derived variable is called and where it came from."""

from typing import Literal

import msgspec

Treatment = Literal[
    "number", "missing", "impact", "prevalence", "level", "rare", "lowest", "highest", "size", "pagerank", "history"
]


class Variable(msgspec.Struct, frozen=True):
    name: str
    sources: tuple[str, ...]
    treatment: Treatment

    @property
    def historical(self) -> bool:
        """Made from past impressions, as against describing the present one."""
        return self.treatment in ("impact", "prevalence", "rare", "lowest", "highest", "history")


def coarse(variables: list[Variable]) -> list[bool]:
    """Which of them a few thresholds serve as well as many: counts, and the noisy codes of crosses."""
    return [v.treatment == "prevalence" or (v.treatment == "impact" and len(v.sources) > 1) for v in variables]

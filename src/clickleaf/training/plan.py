"""All that the search chooses, as plain data. Refitting follows it, and chooses nothing."""

import msgspec
import numpy as np

from clickleaf.config.training import Config
from clickleaf.learners import AnyLearner
from clickleaf.model.head import Encoder, Head, Layer
from clickleaf.runtime.arrays import F64
from clickleaf.trees.growing import TreeParameters


class LearnerPlan(msgspec.Struct, frozen=True):
    scale: float = 1.0
    """The factor on its default rate."""
    passes: int = 1


class MemberPlan(msgspec.Struct, frozen=True):
    """A learner that is blended with the trees."""

    config: Config
    encoder: Encoder
    learner: LearnerPlan
    bits: int
    unpaired: tuple[int, ...] = ()
    weight: float = 0.0


class HeadPlan(msgspec.Struct, frozen=True):
    trial: Head
    """The bias, with the forest that the search grew or imported."""
    final_trees: tuple[TreeParameters, int] | None = None
    """How to grow that forest again on all rows, and how many trees. Without it, the forest stays."""
    forest_weight: float = 1.0
    members: tuple[MemberPlan, ...] = ()
    network_weight: float = 0.0
    """Of the plan's network."""
    last: LearnerPlan | None = None
    validation_logits: F64 = msgspec.field(default_factory=lambda: np.empty(0))
    """What these choices predicted of the held-out rows, before any was learned."""


class Plan(msgspec.Struct, frozen=True):
    steady: HeadPlan
    fresh: HeadPlan | None
    network: Layer[AnyLearner] | None = None
    """For a log that is larger than its sample. It has learned all the training rows."""

"""A forest in plain arrays, whichever library grew it. This is the form that model files hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from clickleaf.data.batch import offsets_of
from clickleaf.runtime.arrays import F64, I32, I64, U8, Array, require, within

MISSING_GOES_RIGHT, ZERO_IS_MISSING, CATEGORICAL, MEMBERS_GO_RIGHT = 1, 2, 4, 8
MAX_CATEGORY = 1 << 24


class Tree(NamedTuple):
    """Splits, the root first. A child c below 0 is the leaf ~c."""

    feature: Array
    threshold: Array
    """A row goes right if its value is above this. For a categorical split, the index of its set."""
    flags: Array
    left: Array
    right: Array
    gain: Array
    value: Array
    leaf_id: Array
    """What the trainer calls each leaf."""


class Trees(msgspec.Struct):
    """The arrays of every `Tree`, end to end. A tree has one leaf more than it has splits."""

    split_counts: I32
    feature: I32
    threshold: F64
    flags: U8
    left: I32
    right: I32
    gain: F64
    value: F64
    leaf_id: I32
    set_offsets: I64
    set_members: I32
    features: int
    names: list[str] = []
    bias: float = 0.0
    sigmoid: float | None = 1.0
    """The score's factor inside the sigmoid; None if the score itself is the prediction."""
    float32_categories: bool = False
    """XGBoost rounds a value to float32 before it reads it as a category. LightGBM truncates it toward 0."""
    recodes_categories: bool = False
    """The trainer numbered a frame's categories itself, so the trees take its codes and not the values."""
    categories: list[list[Any]] = []
    """Those that it kept, in the order of their codes, for each such column in turn."""
    category_features: list[int] = []
    """The features that those belong to, if the trainer says."""

    def __post_init__(self) -> None:
        per_split = (self.feature, self.threshold, self.flags, self.left, self.right, self.gain)
        splits = int(self.split_counts.sum())
        require(self.split_counts.ndim == 1 and within(self.split_counts, 1 << 24), "trees")
        require(all(array.shape == (splits,) for array in per_split), "splits")
        require(self.value.shape == self.leaf_id.shape == (splits + len(self.split_counts),), "leaves")
        require(within(self.feature, self.features) and not np.isnan(self.threshold).any(), "splits")
        require(within(self.threshold[self.flags & CATEGORICAL > 0], len(self.set_offsets) - 1), "sets")
        require(within(self.set_offsets, len(self.set_members) + 1), "sets")
        require(within(self.set_members, MAX_CATEGORY), "sets")
        require(within(np.array(self.category_features), self.features), "categories")
        require(len(self.category_features) in (0, len(self.categories)), "categories")
        # Each node but the root must be the child of exactly one earlier split.
        count = np.repeat(self.split_counts, self.split_counts)
        first = np.repeat(offsets_of(self.split_counts)[:-1], self.split_counts)
        tree = np.repeat(np.arange(len(self.split_counts)), self.split_counts)
        children = np.stack([self.left, self.right])
        later = (children > np.arange(splits) - first) & (children < count)
        require((later | ((children < 0) & (~children <= count))).all(), "children")
        numbered = np.where(children < 0, splits + first + tree + ~children, first + children)
        require(np.bincount(numbered.ravel()).max(initial=0) <= 1, "children")

    def __len__(self) -> int:
        return len(self.split_counts)

    @classmethod
    def of(cls, trees: Sequence[Tree], sets: Sequence[Array], features: int) -> Trees:
        types = (np.int32, np.float64, np.uint8, np.int32, np.int32, np.float64, np.float64, np.int32)
        joined = (
            np.concatenate([np.empty(0, dtype), *(tree[field] for tree in trees)]).astype(dtype)
            for field, dtype in enumerate(types)
        )
        counts = np.array([len(tree.feature) for tree in trees], np.int32)
        members = np.concatenate([np.empty(0), *sets]).astype(np.int32)
        return cls(counts, *joined, offsets_of(np.array([len(s) for s in sets], np.int64)), members, features)  # type: ignore[call-arg, arg-type]

    def first(self, count: int) -> Trees:
        splits = int(self.split_counts[:count].sum())
        leaves = splits + min(count, len(self))
        per_split = ("feature", "threshold", "flags", "left", "right", "gain")
        return msgspec.structs.replace(
            self,
            split_counts=self.split_counts[:count],
            value=self.value[:leaves],
            leaf_id=self.leaf_id[:leaves],
            **{name: getattr(self, name)[:splits] for name in per_split},
        )

    def gain_by_feature(self) -> F64:
        """Cumulative loss reduction: the paper's measure of importance."""
        return np.bincount(self.feature, self.gain, self.features).astype(np.float64)

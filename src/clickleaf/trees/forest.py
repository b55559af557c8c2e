"""A boosted forest that scores exactly as its trainer would, only faster."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from clickleaf.runtime import parallel
from clickleaf.runtime.arrays import F64, I32, Array
from clickleaf.runtime.errors import InputError
from clickleaf.trees import importers
from clickleaf.trees.feature_arrays import by_feature
from clickleaf.trees.kernels import predict_one, route
from clickleaf.trees.layout import Layout, for_float32, lay_out
from clickleaf.trees.tree import Trees

_ROWS_PER_TASK = 4096


class Forest(msgspec.Struct, dict=True):
    trees: Trees

    @classmethod
    def from_lightgbm(cls, source: Any) -> Forest:
        """From a Booster, a scikit-learn wrapper, or the path of a saved text model."""
        return cls(importers.import_lightgbm(source))

    @classmethod
    def from_xgboost(cls, source: Any) -> Forest:
        """From a Booster, a scikit-learn wrapper, or the path of a saved model."""
        return cls(importers.import_xgboost(source))

    def __len__(self) -> int:
        return len(self.trees)

    def __repr__(self) -> str:
        return f"<Forest of {len(self)} trees over {self.trees.features} features>"

    @cached_property
    def _layout(self) -> Layout:
        return lay_out(self.trees)

    @cached_property
    def _layout32(self) -> Layout:
        return for_float32(self._layout)

    def predict(self, X: Any, raw_score: bool = False, threads: int = 1) -> F64:
        """As LightGBM's `predict`, for an array of shape (rows, features) or a frame."""
        trees = self.trees
        steepness = 0.0 if raw_score else trees.sigmoid or 0.0
        if type(X) is np.ndarray and X.shape == (1, trees.features) and X.dtype.char in "fd":
            return predict_one(X, trees.bias, steepness, *self._layout)
        scores, _ = self.route(by_feature(self.trees, X), 0, threads)
        return np.asarray(1 / (1 + np.exp(np.minimum(-steepness * scores, 700)))) if steepness else scores

    def leaves(self, X: Any, threads: int = 1) -> I32:
        """As `pred_leaf`: the trainer's number for the leaf of each row in each tree, shape (rows, trees)."""
        return self.route(by_feature(self.trees, X), len(self), threads)[1].T

    def route(self, x: Array, leaf_trees: int, threads: int = 1) -> tuple[F64, I32]:
        """Raw scores, and the leaves of the first trees as (trees, rows), for `x` of shape (features, rows)."""
        features, rows = x.shape
        if features != self.trees.features:
            raise InputError(f"The forest takes {self.trees.features} features, and the data has {features}.")
        scores = np.full(rows, self.trees.bias)
        leaves = np.empty((min(leaf_trees, len(self)), rows), np.int32)
        layout = self._layout32 if x.dtype == np.float32 else self._layout
        if threads == 1 or rows <= _ROWS_PER_TASK:
            route(x, 0, rows, layout, scores, leaves)
        else:
            tasks = parallel.spans(rows, _ROWS_PER_TASK)
            list(parallel.in_order(lambda s: route(x, s.start, s.stop, layout, scores, leaves), tasks, threads))
        return scores, leaves

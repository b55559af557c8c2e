"""The model, its leaves and its treatments, behind scikit-learn's interface.

`X` is a frame with columns of any type, or an array of numbers. `options` holds any other training option.
"""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from clickleaf.config.training import configure
from clickleaf.data.batch import Batch, offsets_of
from clickleaf.data.log import Log
from clickleaf.data.readers.frames import frame_columns
from clickleaf.features.folds import Folds
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, Array
from clickleaf.training import transforming
from clickleaf.training.splitting import training_batches
from clickleaf.training.train import fit, prepare

_LABEL, _WEIGHT = "(label)", "(weight)"


class _Estimator(BaseEstimator):  # type: ignore[misc]
    options: dict[str, Any] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

    def _columns(self, X: Any, reset: bool) -> dict[str, Any]:
        if not reset:
            check_is_fitted(self)
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = list(frame_columns(X, None).values())
        else:
            columns = list(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan").T)
        names = getattr(self, "feature_names_in_", [f"x{n}" for n in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _log(self, X: Any, y: Any, sample_weight: Any, many_classes: bool, **settings: Any) -> Log:
        columns = self._columns(X, reset=True)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        y = column_or_1d(y, warn=True)
        check_consistent_length(next(iter(columns.values())), y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has one class only, so there is nothing to learn.")
        if len(self.classes_) > 2 and not many_classes:
            if isinstance(self, ClassifierMixin):
                raise ValueError("Only binary classification is supported. For more classes, use learner='softmax'.")
            labels = labels == np.bincount(labels).argmax()
        floats = [
            name for name, values in columns.items() if isinstance(values, np.ndarray) and values.dtype.kind == "f"
        ]
        defaults = {"label": _LABEL, "allow": list(columns), "numeric": floats}
        if sample_weight is not None:
            check_consistent_length(y, weights := column_or_1d(sample_weight, dtype=np.float64))
            if not weights.any():
                raise ValueError("Every sample weight is zero, so there is nothing to learn.")
            columns[_WEIGHT], defaults["weight"] = weights, _WEIGHT
        return Log(columns | {_LABEL: labels}, configure(**defaults | settings | (self.options or {})))


class ClickClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """`model_` is the fitted clickleaf model."""

    def __init__(
        self,
        recipe: str = "auto",
        learner: str = "logistic",
        trees: int | None = None,
        leaves: int | None = None,
        rate: float | None = None,
        seed: int = 0,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.recipe, self.learner, self.trees, self.leaves = recipe, learner, trees, leaves
        self.rate, self.seed, self.options = rate, seed, options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = str(self.learner).endswith("softmax")
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        settings = {name: value for name, value in self.get_params().items() if name != "options"}
        log = self._log(X, y, sample_weight, str(self.learner).endswith("softmax"), **settings)
        self.model_ = fit(log, prepare(log))
        return self

    def predict_proba(self, X: Any) -> F64:
        columns = self._columns(X, reset=False)
        p = self.model_.predict(columns)
        return p if p.ndim == 2 else np.stack([1 - p, p], axis=1)

    def predict(self, X: Any) -> Array:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])


class _Transformer(TransformerMixin, _Estimator):  # type: ignore[misc]
    """With more than two classes, these learn the most frequent one against the rest."""

    model_: ClickModel

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Log:
        raise NotImplementedError

    def _encode(self, model: ClickModel, batches: list[Batch], folds: Folds | None) -> Any:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._fit(X, y, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Unlike `fit` then `transform`, this codes each row from other folds, so the next step learns no leak."""
        log = self._fit(X, y, sample_weight)
        model, folds = transforming.with_folds(self.model_, log)
        return self._encode(model, list(training_batches(model.schema, log)), folds)

    def transform(self, X: Any) -> Any:
        columns = self._columns(X, reset=False)
        log = self.model_.open(columns)
        return self._encode(
            self.model_, list(log.map(self.model_.schema, lambda batch, *_: batch, labelled=False)), None
        )


class LeafEncoder(_Transformer):
    """He et al.'s transform: a sparse row with a 1 for the leaf reached in each boosted tree."""

    def __init__(
        self, trees: int | None = 100, leaves: int = 12, seed: int = 0, options: dict[str, Any] | None = None
    ) -> None:
        self.trees, self.leaves, self.seed, self.options = trees, leaves, seed, options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Log:
        log = self._log(
            X, y, sample_weight, False, recipe="trees", trees=self.trees, leaves=self.leaves, seed=self.seed
        )
        model = fit(log, prepare(log))
        assert isinstance(model, ClickModel) and model.steady.forest is not None
        self.model_, self.leaf_counts_ = model, model.steady.forest.trees.split_counts + 1
        return log

    def _encode(self, model: ClickModel, batches: list[Batch], folds: Folds | None) -> Any:
        leaves = np.concatenate(
            [transforming.leaves(model, transforming.matrix_of(model, batch, folds)).T for batch in batches]
        )
        first = offsets_of(self.leaf_counts_)
        rows, trees = leaves.shape
        return sparse.csr_matrix(
            (np.ones(leaves.size), (leaves + first[:-1]).ravel(), np.arange(rows + 1) * trees), (rows, first[-1])
        )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.array(
            [f"tree{tree}_leaf{leaf}" for tree, n in enumerate(self.leaf_counts_) for leaf in range(n)], object
        )


class Treatment(_Transformer):
    """vtreat's treatments. `p_values_` scores every variable, and `prune` drops those that look like noise."""

    def __init__(self, prune: bool = True, seed: int = 0, options: dict[str, Any] | None = None) -> None:
        self.prune, self.seed, self.options = prune, seed, options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Log:
        log = self._log(X, y, sample_weight, False, seed=self.seed)
        self.model_ = transforming.treatments_only(prepare(log), log)
        assert self.model_.design
        names = transforming.variable_names(self.model_, prune=False)
        self.p_values_ = dict(zip(names, self.model_.design.p_values.tolist(), strict=True))
        return log

    def _encode(self, model: ClickModel, batches: list[Batch], folds: Folds | None) -> Array:
        matrices = ((batch, transforming.matrix_of(model, batch, folds)) for batch in batches)
        return np.concatenate([transforming.variables(model, *part, self.prune) for part in matrices], axis=1).T

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.array(transforming.variable_names(self.model_, self.prune), object)

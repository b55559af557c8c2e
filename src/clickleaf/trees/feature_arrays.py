"""An array or a frame as the numbers that a forest's own trainer would have made of it."""

from typing import Any

import numpy as np

from clickleaf.runtime.arrays import F32, Array
from clickleaf.runtime.errors import InputError, suggest
from clickleaf.trees.tree import Trees


def by_feature(trees: Trees, X: Any) -> Array:
    """Shape (features, rows)."""
    try:
        x = _from_frame(trees, X).T if hasattr(X, "columns") else _from_array(trees, X)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"A forest takes numbers only: {error}") from None
    if x.ndim != 2:
        raise InputError(f"A forest takes an array of shape (rows, features), not {x.shape}.")
    return x.T


def _from_array(trees: Trees, X: Any) -> Array:
    if hasattr(X, "tocoo"):  # what a sparse matrix lacks is missing to XGBoost, and 0 to LightGBM
        entries, X = X.tocsr().tocoo(), np.full(X.shape, np.nan if trees.float32_categories else 0.0)
        X[entries.row, entries.col] = entries.data
    x = np.asarray(X)
    return x if x.dtype.char in "fd" else x.astype(np.float32)  # as both trainers cast


def _from_frame(trees: Trees, frame: Any) -> Array:
    present = list(getattr(frame, "column_names", frame.columns))
    if trees.names and any(isinstance(name, str) for name in present):
        known = {str(name).replace(" ", "_"): name for name in present} | {str(name): name for name in present}
        if missing := [name for name in trees.names if name not in known]:
            raise InputError(f"The forest needs the column {missing[0]!r}. {suggest(missing[0], map(str, present))}")
        present = [known[name] for name in trees.names]
    columns = [frame[name] for name in present]
    typed = [place for place, column in enumerate(columns) if str(getattr(column, "dtype", "")) == "category"]
    coded = trees.category_features or typed
    if trees.recodes_categories and (not trees.categories or len(coded) != len(trees.categories)):
        raise InputError("This forest was trained on a frame's categories. Give those columns the type `category`.")
    categories = dict(zip(coded, trees.categories, strict=False))
    values = [
        _codes(column, categories[place]) if place in categories else _numbers(column)
        for place, column in enumerate(columns)
    ]
    # LightGBM takes a pandas frame in the least precision that holds all its columns.
    return np.array(values, np.result_type(np.float32, *values) if hasattr(frame, "iloc") else np.float64)


def _numbers(column: Any) -> Array:
    if str(getattr(column, "dtype", "")) == "category":  # a trainer that kept no categories takes the frame's codes
        return _codes(column, column.cat.categories.tolist())
    if kind := getattr(getattr(column, "dtype", None), "numpy_dtype", None):  # pandas' types with a missing value
        return np.asarray(column.to_numpy(np.result_type(np.float32, kind), na_value=np.nan))
    values = np.asarray(column)
    return values if values.dtype.kind in "biuf" else values.astype(np.float64)


def _codes(column: Any, categories: list[Any]) -> F32:
    """NaN for a category that the trainer never saw."""
    known = {category: code for code, category in enumerate(categories)}
    if str(getattr(column, "dtype", "")) == "category":
        own = [known.get(category, np.nan) for category in column.cat.categories.tolist()]
        return np.array([*own, np.nan], np.float32)[np.asarray(column.cat.codes, np.intp)]
    values = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    return np.array([known.get(value, np.nan) for value in values], np.float32)

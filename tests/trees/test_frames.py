"""Forests from elsewhere against their own trainers, over their options and the types of their input."""

import lightgbm
import numpy as np
import pandas as pd
import polars
import pytest
import xgboost
from scipy import sparse

import clickleaf
from clickleaf import Forest, InputError


@pytest.fixture(scope="module")
def frame(log):
    rows = log[["price", "ad", "visits", "site"]].astype({"ad": "category", "site": "category"})
    return rows.assign(**{"long count": 2**24 + log["visits"].to_numpy() + 3 * log["click"] * (log.index % 2)})


def new_rows(frame):
    """Its categories have other codes."""
    rows = frame[frame["ad"] != frame["ad"].cat.categories[0]]
    return rows.assign(ad=rows["ad"].cat.remove_unused_categories())


@pytest.mark.parametrize("options", [{}, {"boosting": "dart"}, {"zero_as_missing": True}, {"max_cat_to_onehot": 99}])
def test_lightgbm_on_frames(options, frame, log, tmp_path):
    theirs = lightgbm.train(
        {"objective": "binary", "verbosity": -1} | options, lightgbm.Dataset(frame, log["click"]), 10
    )
    theirs.save_model(tmp_path / "model.txt")
    ours, rows = Forest.from_lightgbm(tmp_path / "model.txt"), new_rows(frame)
    texts = rows.astype({"ad": str, "site": int})
    for form in (rows, rows[rows.columns[::-1]].assign(other=1), texts, polars.from_pandas(texts)):
        np.testing.assert_allclose(ours.predict(form), theirs.predict(rows), atol=1e-12)
    with pytest.raises(InputError, match="needs the column 'price'"):
        ours.predict(rows.drop(columns="price"))
    model = clickleaf.train(
        frame.astype({"ad": str}).assign(click=log["click"]), "click", forest=tmp_path / "model.txt", recipe="paper"
    )
    batch = next(model.open(texts).map(model.schema, lambda batch, *_: batch, labelled=False))
    x = model.steady.forest_input(batch, None)
    np.testing.assert_allclose(model.steady.forest.predict(x.T), theirs.predict(rows)[: len(batch)], atol=1e-12)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize("options", [{}, {"booster": "dart", "rate_drop": 0.5}, {"num_parallel_tree": 3}])
def test_xgboost_on_frames_up_to_its_best_iteration(options, suffix, frame, log, tmp_path):
    theirs = xgboost.XGBClassifier(
        n_estimators=60, early_stopping_rounds=4, enable_categorical=True, n_jobs=1, **options
    )
    theirs.fit(frame[:2000], log["click"][:2000], eval_set=[(frame[2000:], log["click"][2000:])], verbose=False)
    theirs.save_model(tmp_path / f"model.{suffix}")
    rows = new_rows(frame)
    for source in (theirs, tmp_path / f"model.{suffix}"):
        found = Forest.from_xgboost(source).predict(rows[rows.columns[::-1]])
        np.testing.assert_allclose(found, theirs.predict_proba(rows)[:, 1], atol=1e-5)
    whole = theirs.get_booster().predict(xgboost.DMatrix(rows, enable_categorical=True))
    np.testing.assert_allclose(Forest.from_xgboost(theirs.get_booster()).predict(rows), whole, atol=1e-5)


@pytest.mark.parametrize(
    "form", [np.asarray, pd.DataFrame, lambda x: pd.DataFrame(x, dtype="Int64"), lambda x: sparse.csr_matrix(x * 1.0)]
)
@pytest.mark.parametrize("kind", [np.int64, np.float32, np.float64])
def test_each_trainers_own_casts(kind, form):
    x = np.random.default_rng(0).integers(0, 8, (2000, 2)) + np.array([2**24, 0])
    y, rows = (x[:, 0] % 2 == 1) ^ (x[:, 1] == 0), form(x.astype(kind))
    theirs = lightgbm.train({"objective": "binary", "verbosity": -1}, lightgbm.Dataset(x.astype(float), y), 5)
    np.testing.assert_allclose(Forest.from_lightgbm(theirs).predict(rows), theirs.predict(rows), atol=1e-12)
    theirs = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(x, y)
    np.testing.assert_allclose(Forest.from_xgboost(theirs).predict(rows), theirs.predict_proba(rows)[:, 1], atol=1e-5)

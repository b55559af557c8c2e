"""The estimators, under scikit-learn's own checks."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from clickleaf.sklearn import ClickClassifier, LeafEncoder, Treatment


@parametrize_with_checks(
    [ClickClassifier(), ClickClassifier(learner="softmax"), LeafEncoder(trees=5), Treatment(prune=False)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Folds go by rows, not weights."
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)


def split(frame):
    return frame.drop(columns=["click", "true_p"]), np.where(frame["click"], "yes", "no")


@pytest.mark.parametrize("step", [LeafEncoder(trees=20), Treatment()])
def test_in_a_pipeline(step, log, later):
    pipeline = make_pipeline(step, LogisticRegression(alpha=100, max_iter=1000)).fit(*split(log))
    assert np.corrcoef(pipeline.predict_proba(split(later)[0])[:, 1], later["true_p"])[0, 1] > 0.8


def test_in_a_grid_search(log):
    search = GridSearchCV(ClickClassifier(recipe="online"), {"rate": [1e-5, 0.1]}, scoring="neg_log_loss", cv=2)
    assert search.fit(*split(log)).best_params_ == {"rate": 0.1}


def test_treatments_fill_flag_code_and_prune(log):
    x, y = split(log)
    x = x.assign(noise=np.random.default_rng(0).normal(size=len(x)))
    treatment = Treatment(prune=False).set_output(transform="pandas").fit(x, y)
    row = treatment.transform(
        pd.DataFrame([{"ad": "unseen", "site": 102, "price": None, "visits": 1, "noise": 0.0}])
    ).iloc[0]
    assert (row["price_missing"], row["site_is_102"], row["site_is_100"], row["ad_rare"]) == (1, 1, 0, 1)
    assert row["price"] == pytest.approx(x["price"].mean(), rel=1e-4)
    assert (row["ad_impact"], row["ad_prevalence"]) == pytest.approx((0, 0), abs=1e-6)
    kept = set(Treatment().fit(x, y).get_feature_names_out())
    assert {"ad_impact", "price"} <= kept
    assert "noise" not in kept


def test_the_cross_frame_does_not_leak():
    random = np.random.default_rng(0)
    x, y = pd.DataFrame({"user": random.integers(0, 2000, 4000).astype(str)}).add("u"), random.random(4000) < 0.5
    treatment = Treatment(prune=False).set_output(transform="pandas")
    assert roc_auc_score(y, treatment.fit_transform(x, y)["user_impact"]) == pytest.approx(0.5, abs=0.04)
    assert roc_auc_score(y, treatment.transform(x)["user_impact"]) > 0.8


def test_sample_weights(log):
    X, weights = log[["ad", "price"]], np.where(log["click"], 1.0, 5.0)
    p = ClickClassifier().fit(X, log["click"], sample_weight=weights).predict_proba(X)[:, 1]
    assert np.average(p, weights=weights) == pytest.approx(np.average(log["click"], weights=weights), rel=0.1)
    assert len(Treatment().fit_transform(X, log["click"], sample_weight=weights)) == len(X)

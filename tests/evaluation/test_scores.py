"""Scores, beside scikit-learn's and another model's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import clickleaf
from clickleaf import metrics


def test_two_models_are_compared_on_the_same_rows(model, log, later):
    weak = clickleaf.train(log, "click", ignore="ad")
    result = clickleaf.evaluate(model, later, against=weak)
    assert result.baseline.scores.log_loss == clickleaf.evaluate(weak, later).log_loss
    assert result.baseline.log_loss_difference.verdict == "better"
    assert "baseline" in result._repr_html_()


def test_scores_are_scikit_learns(model, later):
    scores, p = clickleaf.evaluate(model, later, by="site", baseline="true_p"), model.predict(later)
    assert scores.log_loss == pytest.approx(log_loss(later["click"], p))
    assert scores.ne == pytest.approx(scores.log_loss / metrics.entropy(model.background))
    assert scores.calibration == pytest.approx(p.sum() / later["click"].sum())
    site = later["site"] == 102
    assert scores.groups["102"].auc == pytest.approx(roc_auc_score(later["click"][site], p[site]))
    change = scores.baseline.log_loss_difference
    assert change.low < change.estimate == pytest.approx(scores.log_loss - log_loss(later["click"], later["true_p"]))


@given(st.lists(st.tuples(st.sampled_from([0.1, 0.2, 0.7]), st.booleans(), st.integers(1, 5)), max_size=30))
def test_weighted_auc_with_ties(rows):
    p, y, w = map(np.array, zip(*rows, (0.2, True, 1), (0.2, False, 1), strict=True))
    assert metrics.auc(p, y * w, w) == pytest.approx(roc_auc_score(y, p, sample_weight=w))

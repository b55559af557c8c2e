"""Scores of more rows than memory holds."""

import pytest

import clickleaf
from clickleaf.evaluation import scorecard, tally


def test_scores_in_bounded_memory(model, long_log, tmp_path, monkeypatch):
    exact = clickleaf.evaluate(model, long_log, by="site", baseline="true_p")
    monkeypatch.setattr(tally, "MOST_CELLS", 4000)
    monkeypatch.setattr(scorecard, "MOST_CHARTED_ROWS", 3000)
    pooled = clickleaf.evaluate(model, long_log, by="site", baseline="true_p", html=tmp_path / "page.html")
    assert list(pooled.groups) == list(exact.groups)
    pairs = (
        (pooled, exact),
        (pooled.baseline.scores, exact.baseline.scores),
        (pooled.groups["102"], exact.groups["102"]),
    )
    for ours, wanted in pairs:
        assert (ours.rows, ours.log_loss) == (wanted.rows, pytest.approx(wanted.log_loss, rel=1e-12))
        assert ours.auc == pytest.approx(wanted.auc, abs=2e-4)
    assert "a random 3,000 rows" in (tmp_path / "page.html").read_text()

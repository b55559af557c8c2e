"""Weights, counts and sampled logs."""

import numpy as np
import pytest
from helpers import make_log, timed

import clickleaf
from clickleaf import InputError, metrics
from clickleaf.model.description import describe
from clickleaf.training import refit, sampling, search


def test_aggregated_rows_learn_what_single_rows_would(later):
    frame = make_log(40_000)
    report = frame.groupby(["ad", "site"], as_index=False).agg(clicks=("click", "sum"), shown=("click", "size"))
    truth = later.groupby(["ad", "site"])["true_p"].transform("mean")
    for recipe in ("auto", "online"):
        p = clickleaf.train(report, "clicks", out_of="shown", recipe=recipe).predict(later)
        assert np.corrcoef(p, truth)[0, 1] > 0.9
        assert p.mean() == pytest.approx(truth.mean(), rel=0.05)


def test_negatives_sampled_upstream():
    full = [make_log(80_000, seed, rate=0.01) for seed in range(3)]
    thin = [frame[(frame["click"] == 1) | (frame.index % 10 == 0)] for frame in full]
    model, truth = clickleaf.train(thin[0], "click", presampled_negatives=0.1), full[2]["true_p"].mean()
    assert model.predict(full[2]).mean() == pytest.approx(truth, rel=0.1)
    with pytest.raises(InputError, match="kept all"):
        model.update(full[1])
    model.update(thin[1]).update(full[1], presampled_negatives=1)
    assert model.predict(full[2]).mean() == pytest.approx(truth, rel=0.1)
    assert clickleaf.evaluate(model, thin[2], presampled_negatives=0.1).calibration == pytest.approx(1, abs=0.15)


def test_a_log_over_the_memory_budget(later):
    frame = timed(make_log(150_000), step="1s").sample(frac=1, random_state=0)
    frame["user_id"] = np.arange(150_000) // 2
    model = clickleaf.train(frame, "click", time="time", memory=0.01)
    assert describe(model)["tables"]["click_rates"]["evicted"] > 0
    p = model.predict(timed(later, "2026-03-04").assign(user_id=-1))
    assert np.corrcoef(p, later["true_p"])[0, 1] > 0.95
    assert p.mean() == pytest.approx(later["true_p"].mean(), rel=0.1)


def test_an_even_weight_on_negatives_is_taken_for_sampling(log, later):
    kept = log[(log["click"] == 1) | (log.index % 4 == 0)]
    weighted = clickleaf.train(kept.assign(weight=4 - 3 * kept["click"]), "click", weight="weight", recipe="online")
    sampled = clickleaf.train(kept, "click", presampled_negatives=0.25, recipe="online")
    np.testing.assert_allclose(weighted.predict(later), sampled.predict(later), rtol=1e-5)


def test_a_large_log_is_thinned_and_grown_once_at_little_cost(monkeypatch):
    log, later = make_log(40_000, rate=0.02), make_log(20_000, 1, rate=0.02)
    thorough = clickleaf.train(log, "click")
    monkeypatch.setattr(sampling, "SMALL_ROWS", 5000)
    monkeypatch.setattr(search, "SMALL_ROWS", 5000)
    monkeypatch.setattr(refit, "_grow", None)
    p, truth = clickleaf.train(log, "click").predict(later), later["true_p"].to_numpy()
    assert p.mean() == pytest.approx(thorough.predict(later).mean(), rel=0.03)
    ones = np.ones(len(p))
    assert metrics.log_loss(p, truth, ones) < 1.005 * metrics.log_loss(thorough.predict(later), truth, ones)

"""Each recipe, on logs of any size and order."""

import numpy as np
import pytest
from helpers import make_log

import clickleaf
from clickleaf import InputError
from clickleaf.training import single_pass


@pytest.mark.parametrize("recipe", ["auto", "paper", "trees", "online"])
def test_each_recipe_comes_near_the_truth(recipe, log, later):
    model = clickleaf.train(log, "click", recipe=recipe)
    scores = clickleaf.evaluate(model, later, baseline="true_p")
    assert scores.ne < scores.baseline.scores.ne + 0.025
    assert 450 < model.held_out.rows < 750


@pytest.mark.parametrize("recipe", ["auto", "online"])
def test_a_log_sorted_by_label(recipe, log, later, monkeypatch):
    monkeypatch.setattr(single_pass, "OPENING_ROWS", 1000)
    model = clickleaf.train(log.sort_values("click"), "click", recipe=recipe)
    assert clickleaf.evaluate(model, later).calibration == pytest.approx(1, abs=0.1)


def test_one_streaming_pass(later, monkeypatch):
    monkeypatch.setattr(single_pass, "OPENING_ROWS", 1000)
    model = clickleaf.train(make_log(200_000), "click", recipe="online")
    assert model.rows == 200_000
    assert np.corrcoef(model.predict(later), later["true_p"])[0, 1] > 0.97


@pytest.mark.parametrize("rows", [2, 7, 40, 300])
def test_tiny_logs(rows, later):
    frame = make_log(rows).assign(click=np.arange(rows) % 2)
    for recipe in ("auto", "paper", "trees", "online"):
        p = clickleaf.train(frame, "click", recipe=recipe).predict(later)
        assert ((p > 0) & (p < 1)).all()
        assert 0.25 < p.mean() < 0.75


def test_one_class_only(log):
    with pytest.raises(InputError, match="one class only"):
        clickleaf.train(log.assign(click=0), "click")


def test_a_log_too_small_to_validate_on_gains_nothing_from_the_codes_of_noise():
    def rows(count, seed):
        random = np.random.default_rng(seed)
        kind, ad = random.integers(0, 3, count), random.integers(0, 10, count)
        p = np.array([0.5, 0.05, 0.05])[kind]
        return {"kind": [f"k{n}" for n in kind], "ad": [f"a{n}" for n in ad], "click": random.random(count) < p}, p

    new, truth = rows(2000, 99)
    errors = [np.abs(clickleaf.train(rows(2000, seed)[0], "click").predict(new) - truth).mean() for seed in range(4)]
    assert np.mean(errors) < 0.028

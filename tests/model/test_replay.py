"""A fresh model: replayed, frozen and updated."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import state_of, timed

import clickleaf
from clickleaf import metrics


def stormy(rows, seed, start):
    """Each site's click rate jumps every few hours."""
    random = np.random.default_rng(seed)
    site = random.integers(0, 3, rows)
    p = metrics.sigmoid(random.normal(-1, 1, (3, rows // 600 + 1))[site, np.arange(rows) // 600])
    return timed(pd.DataFrame({"site_id": site, "click": random.random(rows) < p}), start, "20s")


@pytest.fixture(scope="module")
def weather():
    past = stormy(40_000, 0, "2026-01-05")
    future = stormy(15_000, 1, past["time"].iloc[-1] + pd.Timedelta("20s"))
    return past, future, clickleaf.train(past, "click", time="time", label_delay="10m")


def test_a_fresh_model_gains_from_replay_and_falls_back_when_frozen(weather, tmp_path):
    past, future, model = weather
    before = state_of(model, tmp_path)
    replayed, frozen = clickleaf.evaluate(model, future, replay=True), clickleaf.evaluate(model, future)
    steady = clickleaf.evaluate(clickleaf.train(past, "click", time="time"), future)
    assert replayed.log_loss < 0.93 * steady.log_loss
    assert replayed.calibration == pytest.approx(1, abs=0.04)
    assert frozen.log_loss < 1.02 * steady.log_loss
    assert state_of(model, tmp_path) == before


def test_replay_does_not_depend_on_the_files_order(weather):
    _, future, model = weather
    shuffled = future.sample(frac=1, random_state=0)
    assert clickleaf.evaluate(model, shuffled, replay=True) == clickleaf.evaluate(model, future, replay=True)


def test_update_advances_history_in_any_pieces(weather, tmp_path):
    _, future, model = weather
    surge, next_rows = future[:1000].assign(click=np.arange(1000) % 10 > 0), future[1000:1010]
    updated = copy.deepcopy(model).update(surge)
    assert updated.predict(next_rows).mean() > model.predict(next_rows).mean() + 0.15
    assert state_of(copy.deepcopy(model).update(surge[:333]).update(surge[333:]), tmp_path) == state_of(
        updated, tmp_path
    )

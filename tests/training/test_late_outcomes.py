"""Logs with `--label-time` and `--value`."""

import copy
import io
import json

import campaigns
import numpy as np
import pandas as pd
import pytest
from campaigns import DAY, OPTIONS, START
from helpers import state_of

import clickleaf

QUICK = OPTIONS | {"recipe": "online"}


@pytest.fixture(scope="module")
def final():
    return campaigns.clicks(150_000, 12)


@pytest.fixture(scope="module")
def model(final):
    return clickleaf.train(campaigns.cut(final, 12), **OPTIONS, trees=40, auto_crosses=0)


def test_young_rows_count_for_what_they_are_worth(model):
    errors = campaigns.errors(model, campaigns.clicks(50_000, 1, 1, first_day=12))
    assert errors.abs().max().max() < 0.15 and abs(errors.loc[["travel-1", "travel-2"], "p"].mean()) < 0.08
    assert not {"converted_at", "revenue"} & {column.name for column in model.schema.columns}


def test_evaluate_allows_for_the_cut(model, tmp_path, cli):
    later = campaigns.clicks(80_000, 4, 2, first_day=12)
    slow = later[later["advertiser"] == "travel"]
    whole = clickleaf.evaluate(model, slow.drop(columns="converted_at")).calibration
    cut = clickleaf.evaluate(model, campaigns.cut(slow, 16))
    assert cut.calibration == pytest.approx(whole, abs=0.2) and campaigns.cut(slow, 16)["converted"].mean() < 0.03
    model.save(tmp_path / "model"), slow.to_csv(tmp_path / "slow.csv", index=False)
    printed = cli("evaluate", tmp_path / "model", tmp_path / "slow.csv", "--as-of", START + 16 * DAY, "--json")[1]
    assert json.loads(printed)["calibration"] == pytest.approx(cut.calibration, rel=0.01)


def test_as_of_hides_all_that_came_later(final):
    rows, moment = final[::8], START + 9 * DAY
    logs = rows.drop(columns="true_value"), campaigns.cut(rows, 9)
    p = [clickleaf.train(log, **QUICK, as_of=moment).predict(rows) for log in logs]
    np.testing.assert_allclose(*p, rtol=1e-9)


def test_history_sees_an_outcome_only_once_it_has_come(final):
    rows = campaigns.cut(final[::8], 12)
    model, moment = clickleaf.train(rows[:3000], **OPTIONS, trees=2, label_delay="10m"), START + 6 * DAY

    def readings(frame):
        history = copy.deepcopy(model.history)
        return np.hstack([history.read_and_count(b) for b in model.open(frame).batches(model.schema)])

    whole, earlier = readings(rows[3000:]), readings(campaigns.cut(final[::8], 6)[3000:])
    assert (rows["converted_at"] > moment)[rows["time"] < moment].sum() > 50
    np.testing.assert_array_equal(whole[:, : earlier.shape[1]], earlier)


def test_odd_outcomes_each_have_a_rule_and_a_count(final):
    rows = campaigns.cut(final[::8], 12).reset_index(drop=True)
    positive, negative = (rows.index[rows["converted"] == label] for label in (1, 0))
    rows.loc[positive[:3], "converted_at"] = rows["time"] - DAY
    rows.loc[positive[3:7], "converted_at"] = pd.NaT
    rows.loc[negative[:5], "converted_at"] = rows["time"]
    rows.loc[positive[10:16], "revenue"] = [-1, -5, np.inf, np.nan, np.nan, -np.inf]
    rows.loc[positive[10:16], "converted_at"] = rows["time"]
    odd = clickleaf.train(rows, **QUICK, horizon="6d").odd_outcomes
    assert (odd.before_their_row, odd.undated, odd.on_negative_rows, odd.bad_values) == (3, 4, 5, 6)
    assert odd.past_the_horizon == ((rows["converted_at"] - rows["time"]) > 6 * DAY).sum() > 0


@pytest.mark.parametrize("day", [4, 12])
def test_a_log_that_is_too_short_says_so(final, day, caplog):
    clickleaf.train(campaigns.cut(final[::4], day), **QUICK, horizon="8d")
    assert ("too short" in caplog.text) == (day == 4)


def test_predict_adds_the_value(model, final, tmp_path, cli):
    model.save(tmp_path / "model"), final[:50].to_csv(tmp_path / "log.csv", index=False)
    printed = pd.read_csv(io.StringIO(cli("predict", tmp_path / "model", tmp_path / "log.csv")[1]))
    np.testing.assert_allclose(printed[["p", "value"]].T, [model.predict(final[:50]), model.predict_value(final[:50])])


def test_the_mean_value_is_right_where_tails_differ():
    random, rows = np.random.default_rng(0), 60_000
    rare = random.random(rows) < 0.5
    value = np.where(rare, np.where(random.random(rows) < 0.05, 191, 1), 4)  # means of 10.5 and 4; medians of 1 and 4
    frame = pd.DataFrame({"y": random.random(rows) < 0.4, "rare": rare, "id": random.integers(0, 9000, rows)})
    model = clickleaf.train(frame.assign(worth=value), "y", value="worth", recipe="online")
    found = model.predict_value(frame)
    assert (found[rare].mean(), found[~rare].mean()) == pytest.approx((10.5, 4), rel=0.08)
    snapshot = model.snapshot()
    model.update(frame.assign(worth=value * 3))
    assert model.predict_value(frame).mean() == pytest.approx(2 * found.mean(), rel=0.1)
    np.testing.assert_array_equal(snapshot.predict_value(frame), found)


def test_few_rows_and_a_saved_model(final, tmp_path):
    model = clickleaf.train(campaigns.cut(final[::200], 12), **OPTIONS)
    model.save(tmp_path / "model")
    assert state_of(clickleaf.load(tmp_path / "model"), tmp_path) == state_of(model, tmp_path)
    with pytest.raises(clickleaf.InputError, match="needs --time"):
        clickleaf.train(final, "converted", label_time="converted_at")

"""The gate, and segments with their intervals."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_log

import clickleaf
from clickleaf.metrics import logit, sigmoid


@pytest.fixture(scope="module")
def fresh():
    return make_log(60_000, seed=5)


def test_another_seed_passes_and_a_worse_model_does_not(model, log, fresh, tmp_path, cli):
    fresh.to_parquet(data := tmp_path / "fresh.parquet")
    model.save(tmp_path / "old")
    clickleaf.train(log, "click", seed=1).save(tmp_path / "twin")
    clickleaf.train(log, "click", ignore="price").save(tmp_path / "worse")
    for name, status, words in (("twin", 0, "passes"), ("worse", 3, "log loss is")):
        result = cli("evaluate", tmp_path / name, data, "--against", tmp_path / "old", "--gate")
        assert (result[0], words in result[1]) == (status, True)
    assert cli("evaluate", tmp_path / "twin", data, "--gate")[0] == 2


def test_a_model_that_is_off_in_one_large_segment_is_refused(log, fresh):
    random = np.random.default_rng(0)
    inflated = log.assign(click=log["click"] | ((log["site"] == 104) & (random.random(len(log)) < 0.1)))
    verdict = clickleaf.evaluate(clickleaf.train(inflated, "click"), fresh, baseline="true_p", gate=True).gate
    assert (verdict.passed, "site=104" in verdict.reason) == (False, True)


def test_intervals_widen_for_rows_that_arrive_together(model, later):
    copied = pd.concat([later.assign(request_id=later.index)] * 16)
    alone, together = (clickleaf.evaluate(model, rows, baseline="true_p", by="site") for rows in (later, copied))
    for pick in (lambda r: r.baseline.log_loss_difference, lambda r: r.groups["102"].calibration_interval):
        assert pick(together).high - pick(together).low == pytest.approx(pick(alone).high - pick(alone).low, rel=0.35)


def test_segments_are_crossed_banded_and_ordered(model, fresh):
    lifted = (fresh["site"] == 101) & (np.random.default_rng(0).random(len(fresh)) < sigmoid(logit(fresh["true_p"])))
    rows = fresh.assign(click=fresh["click"] | lifted, ad=fresh["ad"].mask(fresh.index < 500, "never seen"))
    groups = clickleaf.evaluate(model, rows, by=["site", "price", "ad"]).groups
    assert next(name for name in groups if name.startswith("site")) == "site=101"
    assert groups["ad=(new since training)"].rows == 500
    assert sum(name.startswith("price=") for name in groups) == 6
    crossed = clickleaf.evaluate(model, rows, by="site,price").groups
    assert (len(crossed), sum(scores.rows for scores in crossed.values())) == (36, len(rows))

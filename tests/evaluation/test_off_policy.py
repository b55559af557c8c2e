"""Estimating what a model's own choices would have earned."""

from helpers import make_log

import clickleaf
from clickleaf.evaluation.off_policy import policy_value


def test_inverse_propensity_finds_the_best_ads_rate():
    frame = make_log(60_000).drop(columns=["price", "visits"]).assign(propensity=1 / 30)
    value = policy_value(clickleaf.train(frame[:30_000], "click"), frame[30_000:], item="ad")
    assert value.click_rate.low < frame.groupby("ad")["true_p"].mean().max() < value.click_rate.high
    assert value.click_rate.low > value.logged_click_rate

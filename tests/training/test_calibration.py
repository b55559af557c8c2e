"""Probabilities hold in each segment and in the tails, on the true scale, and after more learning."""

import numpy as np
import pandas as pd
import pytest

import clickleaf
from clickleaf import metrics
from clickleaf.learners.curve import calibrated
from clickleaf.model.importance import importance
from clickleaf.training import single_pass
from clickleaf.training.calibration.curve import fit_curve
from clickleaf.training.calibration.level import Scored

ADS = pd.DataFrame({"ad": ["a0", "a1", "a2", "a3"], "time": 1.8e9 + 20_000})
LEARNERS = ["logistic", "ftrl", "bopr", "fm", "ffm", "wide-deep", "dcn"]


def steady(rows=60_000, seed=0):
    random = np.random.default_rng(seed)
    ad = random.integers(0, 4, rows)
    click = random.random(rows) < metrics.sigmoid(np.array([-2.5, -2, -1, 1]))[ad]
    return pd.DataFrame(
        {"ad": ADS["ad"].to_numpy()[ad], "click": click, "time": 1.8e9 + np.arange(rows) / rows * 20_000}
    )


def assert_right_for_each_ad(model, whole, within=0.07):
    assert model.predict(ADS) / whole.groupby("ad")["click"].mean().to_numpy() == pytest.approx(1, abs=within)


@pytest.mark.parametrize("recipe", ["auto", "paper", "trees", "online"])
@pytest.mark.parametrize("options", [{"time": "time"}, {"ignore": "time"}])
def test_steady_rates_are_neither_shrunk_nor_taken_from_one_fold(recipe, options):
    assert_right_for_each_ad(clickleaf.train(steady(), "click", recipe=recipe, **options), steady(), 0.05)


@pytest.mark.parametrize("missing", ["clicks", "negatives"])
@pytest.mark.parametrize(
    "options",
    [{"recipe": recipe} for recipe in ("auto", "paper", "trees")]
    + [{"recipe": "online", "learner": learner} for learner in LEARNERS]
    + [{"label_delay": "1m"}],
    ids=str,
)
def test_the_scale_is_true_whatever_is_missing(missing, options):
    whole = steady()
    lost = np.random.default_rng(1).random(len(whole)) < 0.5
    if missing == "clicks":
        rows = whole.assign(click=whole["click"] & ~lost, click_coverage=0.5)
    else:
        rows, options = whole[whole["click"] | ~lost], options | {"presampled_negatives": 0.5}
    model = clickleaf.train(rows, "click", time="time", **options)
    assert_right_for_each_ad(model, whole, 0.15 if model.fresh else 0.1)  # thinning alone moves the rarest ad by 3%


@pytest.mark.parametrize("bend", [0, 0.08])
def test_the_curve_mends_the_tails_and_leaves_right_ones_alone(bend, model):
    random = np.random.default_rng(0)

    def scored(count):
        logits, rows = random.normal(-2, 1, count), model.schema.blank_batch(np.zeros(count), np.zeros(count))
        true = metrics.sigmoid(logits + bend * ((logits + 2) ** 2 - 1.5))
        rows.clicks = (random.random(count) < true).astype(float)
        return Scored(logits, rows), true

    (learned, true), (held_out, _) = scored(400_000), scored(100_000)
    mended = calibrated(fit_curve(held_out, learned, timed=False), learned.logits, learned.rows.offset)
    order = np.argsort(learned.logits)
    assert (np.diff(mended[order]) >= 0).all()
    assert metrics.sigmoid(mended[order[-4000:]]).sum() / true[order[-4000:]].sum() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_one_pass_does_not_follow_its_last_rows_luck(seed, monkeypatch):
    monkeypatch.setattr(single_pass, "OPENING_ROWS", 10_000)
    rows = steady(300_000, seed)
    assert_right_for_each_ad(clickleaf.train(rows, "click", ignore="time", recipe="online", rate=1.0), rows, 0.03)


@pytest.mark.parametrize("learner", LEARNERS)
def test_updates_learn_through_the_curve(learner):
    """A learner that ignored it would grow right by itself, and then the curve would put it wrong."""
    model = clickleaf.train(steady(2000), "click", ignore="time", recipe="online", learner=learner)
    model.steady.calibrator.curve = np.array([-3, 4, -0.6, 0.6])
    model.update(later := steady(100_000, 1))
    assert_right_for_each_ad(model, later, 0.15)


def test_importance_counts_what_only_the_learner_uses(log):
    ranked = importance(clickleaf.train(log.assign(noise=log.index % 7), "click", recipe="online"))
    assert ranked[0].column == "ad" and ranked[-1].share < 0.05 and sum(e.share for e in ranked) == pytest.approx(1)


def test_top_features_keeps_a_column_that_no_tree_splits_on():
    rows = steady(20_000).assign(site=lambda rows: np.random.default_rng(2).choice(["x", "y"], len(rows)))
    rows["click"] &= (rows["site"] == "x") | (rows.index % 3 > 0)
    rows = rows.assign(a=rows.index % 5, time=rows.index % 11)[["a", "time", "ad", "site", "click"]]
    model = clickleaf.train(rows, "click", trees=1, leaves=2, top_features=2)
    assert [column.name for column in model.schema.columns] == ["ad", "site"]

import copy
import json

import numpy as np
import pandas as pd
import pytest
from conftest import make_log, state_of, timed
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

import clickleaf
from clickleaf import InputError, metrics
from clickleaf.model import drafting, sample, streaming
from clickleaf.model.description import describe


@pytest.mark.parametrize("recipe", ["auto", "paper", "trees", "online"])
def test_each_recipe_comes_near_the_truth(recipe, log, later):
    model = clickleaf.train(log, "click", recipe=recipe)
    scores = clickleaf.evaluate(model, later, baseline="true_p")
    assert scores.ne < scores.baseline.scores.ne + 0.025
    assert 450 < model.held_out.rows < 750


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


@pytest.mark.parametrize("recipe", ["auto", "online"])
def test_ids_with_random_labels_teach_nothing(recipe):
    random = np.random.default_rng(0)
    columns = {f"c{n}_id": random.integers(0, 3000, 20_000) for n in range(50)}
    frame = pd.DataFrame(columns | {"row": [f"r{n}" for n in range(20_000)], "click": random.random(20_000) < 0.3})
    model = clickleaf.train(frame[:10_000], "click", recipe=recipe)
    entropy = metrics.entropy(frame["click"][10_000:].mean())
    assert clickleaf.evaluate(model, frame[10_000:]).log_loss / entropy <= 1.005
    assert model.held_out.auc == pytest.approx(0.5, abs=0.06)


def test_a_column_of_unique_ids_does_no_harm():
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"row": [f"r{n}" for n in range(10_000)], "click": random.random(10_000) < 0.3})
    model = clickleaf.train(frame[:5000], "click")
    for rows in (frame[:5000], frame[5000:]):
        assert clickleaf.evaluate(model, rows).ne == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("recipe", ["auto", "online"])
def test_a_log_sorted_by_label(recipe, log, later, monkeypatch):
    monkeypatch.setattr(streaming, "OPENING_ROWS", 1000)
    model = clickleaf.train(log.sort_values("click"), "click", recipe=recipe)
    assert clickleaf.evaluate(model, later).calibration == pytest.approx(1, abs=0.1)


def test_one_streaming_pass(later, monkeypatch):
    monkeypatch.setattr(streaming, "OPENING_ROWS", 1000)
    model = clickleaf.train(make_log(200_000), "click", recipe="online")
    assert model.rows == 200_000
    assert np.corrcoef(model.predict(later), later["true_p"])[0, 1] > 0.97


def test_a_log_over_the_memory_budget(later):
    frame = timed(make_log(150_000), step="1s").sample(frac=1, random_state=0)
    frame["user_id"] = np.arange(150_000) // 2
    model = clickleaf.train(frame, "click", time="time", memory=0.01)
    assert describe(model)["tables"]["click_rates"]["evicted"] > 0
    p = model.predict(timed(later, "2026-03-04").assign(user_id=-1))
    assert np.corrcoef(p, later["true_p"])[0, 1] > 0.95
    assert p.mean() == pytest.approx(later["true_p"].mean(), rel=0.1)


@pytest.mark.parametrize("rows", [2, 7, 40, 300])
def test_tiny_logs(rows, later):
    frame = make_log(rows).assign(click=np.arange(rows) % 2)
    for recipe in ("auto", "paper", "trees", "online"):
        p = clickleaf.train(frame, "click", recipe=recipe).predict(later)
        assert ((p > 0) & (p < 1)).all()
        assert 0.25 < p.mean() < 0.75


def test_updates_follow_a_change(model, later):
    quieter = make_log(30_000, seed=5, rate=0.12)
    assert copy.deepcopy(model).update(quieter).predict(later).mean() == pytest.approx(quieter["click"].mean(), rel=0.1)


def test_a_bad_row_leaves_the_model_as_it_was(model, tmp_path):
    frame = make_log(100_000).astype({"click": object})
    frame.loc[99_999, "click"] = "oops"
    updated = copy.deepcopy(model)
    with pytest.raises(InputError, match="Row 99999"):
        updated.update(frame)
    assert state_of(updated, tmp_path) == state_of(model, tmp_path)


def test_files_are_remembered_by_content_and_period(log, tmp_path):
    timed(log).to_csv(tmp_path / "a.csv", index=False)
    model = clickleaf.train(tmp_path / "a.csv", "click", time="time", until="2026-03-04", recipe="online")
    renamed = (tmp_path / "a.csv").rename(tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"learned from b\.csv already"):
        model.update(renamed)
    assert clickleaf.evaluate(model, renamed).training_files == ["b.csv"]
    assert clickleaf.evaluate(model, renamed, since="2026-03-04").training_files == []
    assert model.update(renamed, since="2026-03-04").rows == len(log)


@pytest.mark.parametrize(
    "leak", [lambda y: np.where(y, np.arange(len(y)).astype(str), ""), lambda y: y * np.arange(1, len(y) + 1) / 7]
)
def test_a_column_that_gives_the_label_away(leak, log):
    leaky = log.assign(after=leak(log["click"].to_numpy()))
    with pytest.raises(InputError, match=r"'after' gives the label away.*--ignore after"):
        clickleaf.train(leaky, "click")
    assert clickleaf.train(leaky, "click", allow="after").held_out.ne < 0.2


def test_copies_of_rows_do_not_leak_their_labels(log, later):
    users = log.assign(user=np.arange(len(log)).astype(str).astype(object) + "u")
    model = clickleaf.train(pd.concat([users] * 3), "click")
    assert model.held_out.ne > 0.85
    assert clickleaf.evaluate(model, later.assign(user="new")).ne < 0.97


def test_twins_are_kept_together_only_where_they_tell_each_others_label(log):
    def has_twins(frame, **options):
        return clickleaf.train(frame, "click", trees=2, **options).treatments.folds_by_content

    halves = pd.concat([log.assign(click=1, weight=1 + log["click"]), log.assign(click=0, weight=5 + log["visits"])])
    assert has_twins(halves, weight="weight")
    assert not has_twins(log.assign(user=log.index // 2)[["user", "click"]])
    assert not has_twins(log.assign(click=log["ad"] < "ad2")[["ad", "click"]], allow="ad")


def test_an_even_weight_on_negatives_is_taken_for_sampling(log, later):
    kept = log[(log["click"] == 1) | (log.index % 4 == 0)]
    weighted = clickleaf.train(kept.assign(weight=4 - 3 * kept["click"]), "click", weight="weight", recipe="online")
    sampled = clickleaf.train(kept, "click", presampled_negatives=0.25, recipe="online")
    np.testing.assert_allclose(weighted.predict(later), sampled.predict(later), rtol=1e-5)


def test_one_class_only(log):
    with pytest.raises(InputError, match="one class only"):
        clickleaf.train(log.assign(click=0), "click")


def test_options_are_checked(log, tmp_path):
    (tmp_path / "c.toml").write_text('label = "click"\ntress = 5\n')
    for options, message in (
        ({"config": tmp_path / "c.toml"}, "Unknown option 'tress'. Did you mean 'trees'"),
        ({"learner": "fmm"}, "Did you mean 'f+m'"),
        ({"keep_rows": 2}, "keep_rows"),
        ({"ignore": "prise"}, "Did you mean 'price'"),
        ({"label_delay": "10m"}, "needs --time"),
        ({"time": "x", "label_delay": "10"}, "duration"),
        ({"crosses": [["ad", "price"]]}, "'price' is none"),
    ):
        with pytest.raises(InputError, match=message):
            clickleaf.train(log, "click", **options)


def test_a_printed_config_trains_the_same_model(log, later, tmp_path):
    options = {"aliases": {"ad": ["creative"]}, "optional": ["visits"], "crosses": [["ad", "site"]], "seed": 3}
    model = clickleaf.train(log, "click", **options)
    (tmp_path / "c.toml").write_text(model.config.to_toml())
    assert state_of(clickleaf.train(log, config=tmp_path / "c.toml"), tmp_path) == state_of(model, tmp_path)
    spelled_otherwise = later.rename(columns={"ad": "creative"}).drop(columns="visits")
    assert np.array_equal(model.predict(spelled_otherwise), model.predict(later.assign(visits=None)))


def test_importance_and_pruning(later, tmp_path):
    random = np.random.default_rng(0)
    frame = make_log(20_000).assign(**{f"noise{n}": random.integers(0, 500, 20_000) for n in range(4)})
    full, pruned = clickleaf.train(frame, "click"), clickleaf.train(frame, "click", top_features=3)
    assert {entry["column"] for entry in describe(full)["importance"][:3]} == {"ad", "price", "site"}
    assert clickleaf.evaluate(pruned, later[["click", "ad", "price", "site"]]).ne < 0.96
    full.save(tmp_path / "full")
    pruned.save(tmp_path / "pruned")
    assert (tmp_path / "pruned").stat().st_size < (tmp_path / "full").stat().st_size
    json.dumps(describe(full))


def test_position_bias_does_not_reorder_ads():
    """The worse an ad, the higher it is shown, so raw click rates put the ads in the wrong order."""
    random = np.random.default_rng(0)
    ad = random.integers(0, 4, 80_000)
    slot = np.where(random.random(80_000) < 0.8, ad + 1, random.integers(1, 5, 80_000))
    p = metrics.sigmoid(-1.5 + 0.3 * ad - 0.8 * (slot - 1))
    frame = pd.DataFrame({"ad_id": ad, "slot": slot, "click": random.random(80_000) < p})
    assert frame.groupby("ad_id")["click"].mean().is_monotonic_decreasing
    for recipe, memory in (("auto", 2), ("online", 2), ("online", 0.01)):
        model = clickleaf.train(frame, "click", position="slot", recipe=recipe, memory=memory)
        at_top = model.predict({"ad_id": np.arange(4)})
        np.testing.assert_allclose(at_top, metrics.sigmoid(-1.5 + 0.3 * np.arange(4)), rtol=0.1)
        assert (np.diff(at_top) > 0).all()
        assert model.predict(frame).mean() == pytest.approx(p.mean(), rel=0.03)


def test_the_simulator():
    simulator = clickleaf.Simulator(seed=1)
    frame = clickleaf.simulate(100_000, seed=1).to_pandas()
    assert frame["time"].is_monotonic_increasing
    assert frame["click"].mean() == pytest.approx(frame["true_p"].mean(), rel=0.06)
    assert frame["true_p"].mean() == pytest.approx(0.03, rel=0.1)
    row = frame.iloc[77]
    causes = int(row["user"][1:]), int(row["ad"][1:]), row["time"].timestamp(), int(row["site"][1:])
    device = ("phone", "desktop", "tablet").index(row["device"])
    assert simulator.true_p(*causes, device, row["position"])[0] == pytest.approx(row["true_p"])
    assert not set(frame["ad"][-5000:]) <= set(frame["ad"][:50_000])
    assert clickleaf.simulate(1000, seed=1).equals(clickleaf.simulate(1000, seed=1))


@pytest.mark.parametrize("crosses", [[], [("ad", "time.weekday")]])
@pytest.mark.parametrize(("step", "used"), [("10s", ()), ("1min", ("hour",)), ("3min", ("hour", "weekday"))])
def test_a_clock_counts_only_once_it_has_gone_round(step, used, crosses, log, later):
    model = clickleaf.train(timed(log, step=step), "click", time="time", crosses=crosses)
    now, then = (later.assign(time=pd.Timestamp(moment)) for moment in ("2026-03-02 09:00", "2026-03-08 09:00"))
    unused = [name for name, kind in describe(model)["columns"].items() if kind.startswith("unused")]
    assert unused == [f"time.{clock}" for clock in ("hour", "weekday") if clock not in used]
    assert np.array_equal(model.predict(now), model.predict(then)) == ("weekday" not in used)


def test_a_short_log_of_times_alone_is_refused(log):
    with pytest.raises(InputError, match="only feature"):
        clickleaf.train(timed(log[["click"]], step="1s"), "click", time="time")


def test_a_large_log_is_thinned_and_grown_once_at_little_cost(monkeypatch):
    log, later = make_log(40_000, rate=0.02), make_log(20_000, 1, rate=0.02)
    thorough = clickleaf.train(log, "click")
    monkeypatch.setattr(sample, "SMALL_ROWS", 5000)
    monkeypatch.setattr(drafting.Drafting, "_grow", None)
    p, truth = clickleaf.train(log, "click").predict(later), later["true_p"].to_numpy()
    assert p.mean() == pytest.approx(thorough.predict(later).mean(), rel=0.03)
    ones = np.ones(len(p))
    assert metrics.log_loss(p, truth, ones) < 1.005 * metrics.log_loss(thorough.predict(later), truth, ones)

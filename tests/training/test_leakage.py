"""Labels that could leak into features."""

import numpy as np
import pandas as pd
import pytest

import clickleaf
from clickleaf import InputError, metrics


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


def test_duplicates_are_kept_together_only_where_they_tell_each_others_label(log):
    def has_duplicates(frame, **options):
        return clickleaf.train(frame, "click", trees=2, **options).grouping.by == "content"

    halves = pd.concat([log.assign(click=1, weight=1 + log["click"]), log.assign(click=0, weight=5 + log["visits"])])
    assert has_duplicates(halves, weight="weight")
    assert not has_duplicates(log.assign(user=log.index // 2)[["user", "click"]])
    assert not has_duplicates(log.assign(click=log["ad"] < "ad2")[["ad", "click"]], allow="ad")


@pytest.mark.parametrize("recipe", ["auto", "online"])
def test_columns_that_nearly_decide_the_label_together(recipe, log):
    random = np.random.default_rng(7)
    length, watched = random.uniform(3, 30, len(log)), random.lognormal(1.7, 1.3, len(log))
    leaky = log.assign(length=length, watched=watched, click=watched > length / 2)
    with pytest.raises(InputError, match=r"'watched', 'length' give the label away"):
        clickleaf.train(leaky, "click", recipe=recipe)
    assert clickleaf.train(leaky, "click", recipe=recipe, allow="watched").held_out.auc > 0.95
    assert clickleaf.train(leaky, "click", recipe=recipe, ignore="watched").held_out.auc < 0.8


def report(least, seed=0):
    random = np.random.default_rng(seed)
    views, rate = random.integers(least, 8 * least, 600), random.beta(4, 100, 600)
    return pd.DataFrame({"clicks": random.binomial(views, rate), "views": views, "forecast": rate, "slot": views % 3})


@pytest.mark.parametrize("least", [5, 2000])
@pytest.mark.parametrize("leak", ["100 * clicks / views", "clicks * 0.37"])
def test_a_reports_click_rate_is_refused(least, leak):
    with pytest.raises(InputError, match="'derived' gives the label away"):
        clickleaf.train(report(least).assign(derived=lambda rows: rows.eval(leak).round(2)), "clicks", out_of="views")


@pytest.mark.parametrize("least", [2, 5, 2000])
def test_the_true_rate_is_no_leak(least):
    honest = report(least)
    for rows in (honest, pd.concat([honest] * 4), honest[honest["clicks"] > 0]):
        assert clickleaf.train(rows, "clicks", out_of="views", trees=2).rows == len(rows)


def test_transform_knows_its_training_rows_in_a_converted_copy(log, later, cli, tmp_path):
    users = np.random.default_rng(0).integers(0, 3000, len(log))
    log = log.assign(user=[f"u{n}" for n in users], click=log["click"] | (users % 5 == 0), price=log["price"] / 3)
    clickleaf.train(log, "click").save(model := tmp_path / "model")

    def transformed(rows):
        rows.to_csv(tmp_path / "copy.csv", index=False, float_format="%.7g")
        status, _, errors = cli("transform", model, tmp_path / "copy.csv", "--out", tmp_path / "out.csv")
        return errors if status else pd.read_csv(tmp_path / "out.csv")["user_impact"]

    by_chance = (users % 5 > 0)[::-1]
    assert metrics.auc(transformed(log[::-1])[by_chance], log["click"][::-1][by_chance], 1) < 0.56
    assert "with column 'click'" in transformed(log.drop(columns="click"))
    assert transformed(later.drop(columns="click").assign(user="u0")).nunique() == 1

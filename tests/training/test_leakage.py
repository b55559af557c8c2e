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
        return clickleaf.train(frame, "click", trees=2, **options).treatments.folds_by_content

    halves = pd.concat([log.assign(click=1, weight=1 + log["click"]), log.assign(click=0, weight=5 + log["visits"])])
    assert has_duplicates(halves, weight="weight")
    assert not has_duplicates(log.assign(user=log.index // 2)[["user", "click"]])
    assert not has_duplicates(log.assign(click=log["ad"] < "ad2")[["ad", "click"]], allow="ad")

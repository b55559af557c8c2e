"""Rows that arrive together stay together, so that held-out scores are those of new traffic."""

import numpy as np
import pandas as pd
import pytest

import clickleaf
from clickleaf import InputError, metrics

APPEAL = np.random.default_rng(1).normal(0, 0.6, 100)


def traffic(shape, groups, seed, size=6):
    """Every shape has a column that is new in each group, through which a group's labels could leak."""
    random = np.random.default_rng(seed)
    item = random.integers(0, len(APPEAL), (groups, 1 if shape in ("copies", "counts") else size))
    logits = APPEAL[item] - 1.2 + (random.normal(0, 1.5, (groups, 1)) if shape == "visits" else 0)
    click = random.random(item.shape) < metrics.sigmoid(logits)
    if shape == "lists":
        click = np.arange(size) == (logits + random.gumbel(size=item.shape)).argmax(axis=1)[:, None]
    name = "session" if shape == "visits" else "key"
    ids = np.repeat([f"g{seed}-{n}" for n in range(groups)], item.shape[1])
    rows = pd.DataFrame({name: ids, "item": [f"i{n}" for n in item.ravel()], "click": click.ravel(), "n": 1})
    if shape == "copies":
        return rows.loc[rows.index.repeat(size)]
    if shape == "counts":
        clicks = random.binomial(size * 2, metrics.sigmoid(logits.ravel()))
        halves = [rows.assign(click=True, n=clicks), rows.assign(click=False, n=size * 2 - clicks)]
        return pd.concat(halves).sort_index(kind="stable").query("n > 0")
    return rows


ORDERS = {
    "in order": lambda rows: rows,
    "by item": lambda rows: rows.sort_values("item", kind="stable"),
    "shuffled": lambda rows: rows.sample(frac=1, random_state=0),
}


@pytest.mark.parametrize("recipe", ["auto", "paper", "trees", "online"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shape", ["lists", "visits", "copies", "counts"])
def test_the_held_out_loss_is_that_of_new_traffic(shape, order, recipe):
    groups = 2000
    model = clickleaf.train(ORDERS[order](traffic(shape, groups, 0)), "click", weight="n", recipe=recipe)
    new = traffic(shape, 3 * groups, 1)
    p, clicks, trials = model.predict(new), (new["click"] * new["n"]).to_numpy(), new["n"].to_numpy()
    by_group = (
        np.bincount(pd.factorize(new.iloc[:, 0])[0], metrics.losses(p, clicks, trials)) / trials.sum() * 3 * groups
    )
    assert model.held_out.log_loss == pytest.approx(by_group.mean(), abs=3 * by_group.std() / np.sqrt(groups / 10))
    assert by_group.mean() < 1.02 * metrics.entropy(clicks.sum() / trials.sum())
    assert p @ trials / clicks.sum() == pytest.approx(1, abs=0.16)  # three standard errors, for copies


def kept_together(rows, **options):
    return clickleaf.train(rows.drop(columns="n"), "click", trees=2, **options).grouping


def test_lists_in_a_timed_log():
    rows = traffic("lists", 2000, 0)
    assert kept_together(rows.assign(time=1.8e9 + rows.index), time="time").names == ("key",)


def test_a_named_group_stands_and_none_ends_the_search(log):
    assert kept_together(traffic("lists", 2000, 0), group="none").description is None
    assert kept_together(log.assign(n=1, page=log.index // 4), group="page", ignore="page").names == ("page",)
    with pytest.raises(InputError, match="'pgae'"):
        kept_together(log.assign(n=1, page=1), group="pgae")


def test_a_request_stays_together_and_a_wider_group_is_still_found(log):
    assert kept_together(log.assign(n=1, request_id=log.index // 3)).names == ("request_id",)
    visits = traffic("visits", 2000, 0).rename(columns={"session": "key"})
    assert kept_together(visits.assign(request_id=visits.index // 2)).names == ("key",)


def test_train_says_what_it_kept_together_and_what_it_could_not_tell(caplog):
    kept_together(traffic("lists", 2000, 0))
    assert "rows with the same 'key'" in caplog.text
    assert kept_together(ORDERS["shuffled"](traffic("visits", 2000, 0).rename(columns={"session": "who"}))).by == "row"
    assert "pass --group who" in caplog.text

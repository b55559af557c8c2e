"""Importance, position and the clock."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, timed

import clickleaf
from clickleaf import InputError, metrics
from clickleaf.model.description import describe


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

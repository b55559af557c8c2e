"""A stream whose outcomes come long after their window."""

import shutil

import campaigns
import numpy as np
import pandas as pd
import pytest
from campaigns import DAY, OPTIONS, START

import clickleaf
from clickleaf.stream.export import export

SETTINGS = {"regrow": "never", "window": "2h", "interval": "1h"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A model of ten days, and the eight that follow."""
    path, final = tmp_path_factory.mktemp("shop") / "model", campaigns.clicks(72_000, 18)
    clickleaf.train(campaigns.cut(final, 10), **OPTIONS, recipe="online").save(path)
    return path, final[final["time"] >= START + 10 * DAY]


def run(shop, folder, day, frame=None, **settings):
    sources = campaigns.write_events(folder, shop[1] if frame is None else frame, day)
    return clickleaf.Stream(shop[0], *sources, folder / "state", **SETTINGS | settings).run(True, complete=day > 25)


def learned(folder):
    return clickleaf.load(folder / "state/model.clickleaf")


def test_every_outcome_counts_once_and_is_exported(shop, tmp_path):
    status, final = run(shop, tmp_path, 40, horizon="30d"), shop[1]
    assert status["positives"] + status["late_clicks"] == final["converted"].sum()
    assert status["late_clicks"] > status["positives"] / 2 and not status["orphan_clicks"] + status["guard_trips"]
    assert campaigns.errors(learned(tmp_path), final)["p"].abs().max() < 0.2
    assert export(tmp_path / "state", tmp_path / "out.parquet").rows == len(final)
    out = pd.read_parquet(tmp_path / "out.parquet").set_index("request_id").loc[final["request_id"]]
    np.testing.assert_array_equal(out[["converted", "revenue"]], final[["converted", "revenue"]])
    assert np.nanmax(np.abs(out["converted_at"].array - final["converted_at"].array) / pd.Timedelta("1s")) < 0.01


def test_late_outcomes_alone_move_the_model(shop, tmp_path):
    final = shop[1].copy()
    richer = (final["campaign"] == "travel-1") & (np.random.default_rng(0).random(len(final)) < 0.25)
    final.loc[richer, ["converted", "revenue"]] = 1, 1000.0
    final.loc[richer, "converted_at"] = final["time"] + 3 * DAY
    run(shop, tmp_path, 40, final, guard=False)
    errors = campaigns.errors(learned(tmp_path), final)
    assert (errors.loc["travel-1"] > 0.5).all() and errors.loc["games-1"].abs().max() < 0.3


def test_open_rows_that_are_ahead_of_the_checkpoint_are_undone(shop, tmp_path):
    """As after a kill between the two writes."""
    run(shop, tmp_path, 13)
    shutil.copytree(tmp_path / "state", tmp_path / "before")
    status = run(shop, tmp_path, 16)
    shutil.copy(tmp_path / "state/open-rows.sqlite", tmp_path / "before")
    shutil.rmtree(tmp_path / "state"), (tmp_path / "before").rename(tmp_path / "state")
    assert run(shop, tmp_path, 16) == status  # which has the model's version


def test_bad_events_each_have_a_count(shop, tmp_path):
    final = shop[1][::4].assign(converted=0, converted_at=lambda rows: rows["time"].where(rows["converted"] == 2))
    clicks, conversions = campaigns.write_events(tmp_path, final, 18)
    ids, times = final["request_id"].iloc[500:].tolist(), final["time"].iloc[500:].tolist()
    events = [(ids[0], times[0] + 2 * DAY, 5.0), (ids[0], times[0] + 3 * DAY, 5.0), (ids[1], times[1] - DAY / 4, 5.0)]
    events += [("nobody", times[2], 5.0), (ids[3], times[3] + 5 * DAY, 5.0), (ids[4], times[4] + DAY / 2, -1.0)]
    events += [(ids[5], times[5], np.inf), (ids[5], times[5] + 2 * DAY, 1.0)]
    pd.DataFrame(events, columns=["request_id", "time", "value"]).sort_values("time").to_parquet(conversions)
    stream = clickleaf.Stream(shop[0], clicks, conversions, tmp_path / "state", **SETTINGS, horizon="4d", guard=False)
    counts = {"positives": 1, "late_clicks": 2, "duplicate_clicks": 2, "bad_values": 2}
    counts |= {"orphan_clicks": 3, "early_clicks": 1, "expired_clicks": 1}
    status = stream.run(until_end=True)
    assert {name: status[name] for name in counts} == counts


def test_a_damaged_or_crowded_store_costs_only_open_rows(shop, tmp_path):
    before = run(shop, tmp_path, 12)
    (tmp_path / "state/open-rows.sqlite").write_bytes(b"rubbish" * 1000)
    after = run(shop, tmp_path, 18, disk=0.002)
    assert "open-rows.sqlite is damaged" in after["incidents"][0]["what"]
    assert after["late_clicks"] > before["late_clicks"] and after["orphan_clicks"]
    assert (tmp_path / "state/open-rows.sqlite").stat().st_size < 0.0015 * 2**30
    assert campaigns.errors(learned(tmp_path), shop[1])["p"].abs().max() < 0.25


def test_open_rows_outlive_an_adoption(shop, tmp_path, cli):
    run(shop, tmp_path, 14)
    other = clickleaf.train(campaigns.cut(campaigns.clicks(20_000, 10), 10), **OPTIONS, trees=5, ignore="site")
    other.save(tmp_path / "other")
    assert cli("state", "adopt", tmp_path / "state", tmp_path / "other", "--force")[0] == 0
    status = run(shop, tmp_path, 40)
    assert status["positives"] + status["late_clicks"] == shop[1]["converted"].sum()
    assert export(tmp_path / "state", tmp_path / "out.parquet").clicks == shop[1]["converted"].sum()

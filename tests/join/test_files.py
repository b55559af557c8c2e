"""Joining finished logs."""

import json

import numpy as np
import pandas as pd
import pytest
import traffic
from hypothesis import given
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError
from clickleaf.join import buckets


def join(folder, impressions, clicks, window="10s", **options):
    frames = (pd.DataFrame(events, columns=["request_id", "time"]) for events in (impressions, clicks))
    report = clickleaf.join(*frames, window, folder / "out.parquet", **{"complete": True} | options)
    return pd.read_parquet(folder / "out.parquet"), report


def test_one_positive_and_no_negative_before_it(tmp_path):
    rows, _ = join(tmp_path, [("a", 0)], [("a", 5)])
    assert rows[["click", "click_delay"]].to_numpy().tolist() == [[1, 5]]


def test_duplicates_count_once(tmp_path):
    rows, report = join(tmp_path, [("a", 0), ("a", 1)], [("a", 5), ("a", 6)])
    assert (len(rows), report.positives, report.duplicate_impressions, report.duplicate_clicks) == (1, 1, 1, 1)


def test_orphan_early_and_late_clicks(tmp_path):
    rows, report = join(tmp_path, [("a", 10), ("b", 10), ("c", 10)], [("x", 11), ("a", 9), ("b", 21), ("c", 20)])
    assert rows["click"].tolist() == [1, 0, 1]
    assert (report.orphan_clicks, report.late_clicks) == (1, 1)


def test_open_windows_are_withheld_even_past_a_wrong_clock(tmp_path):
    impressions = [(f"r{n}", 1e9 + n) for n in range(30)]
    rows, report = join(tmp_path, [*impressions, ("wrong", 2e9)], [], complete=False)
    assert (len(rows), report.withheld) == (20, 11)


def test_impressions_that_the_clicks_do_not_cover_are_withheld(tmp_path):
    impressions = [(n, 1e9 + n) for n in range(2000)]
    rows, report = join(tmp_path, impressions, impressions[:1000:5], complete=False)
    assert (rows["click"].mean(), report.withheld) == (pytest.approx(0.2, abs=0.002), 1014)


def test_clicks_in_another_time_zone_are_refused(tmp_path):
    with pytest.raises(InputError, match="the quickest takes 1h"):
        join(tmp_path, [(n, 1e9 + n) for n in range(200)], [(n, 1e9 + n + 3600) for n in range(200)])


def test_letter_case_tells_short_ids_apart_but_not_uuids(tmp_path):
    ids = ["ab", "123e4567-e89b-12d3-a456-426614174abc"]
    rows, _ = join(tmp_path, [(key, 0) for key in ids], [(key.upper(), 1) for key in ids])
    assert rows["click"].tolist() == [0, 1]


EVENTS = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 120)), max_size=60)


@given(EVENTS.filter(bool), EVENTS, st.sampled_from([2, 7, 1000]))
def test_it_equals_a_plain_batch_join(tmp_path_factory, impressions, clicks, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "_STEP_ROWS", step)
        rows, report = join(tmp_path_factory.mktemp("join"), impressions, clicks)
    shown = {key: min(time for other, time in impressions if other == key) for key, _ in impressions}
    delays = {key: [t - time for other, t in clicks if other == key and t - time >= -10] for key, time in shown.items()}
    first = {key: max(min(found), 0) for key, found in delays.items() if found}
    assert dict(zip(rows["request_id"], rows["time"], strict=True)) == shown
    positive = rows[rows["click"] == 1]
    assert dict(zip(positive["request_id"], positive["click_delay"], strict=True)) == {
        k: d for k, d in first.items() if d <= 10
    }
    assert report.late_clicks == sum(delay > 10 for delay in first.values())
    assert report.orphan_clicks == len(clicks) - sum(map(len, delays.values()))
    assert report.duplicate_impressions == len(impressions) - len(shown)


def test_a_key_that_does_not_tell_impressions_apart(tmp_path):
    impressions = pd.DataFrame(
        {"request_id": np.arange(200) // 2, "slot": np.arange(200) % 2, "time": np.arange(200) // 2}
    )
    clicks = impressions[::7]
    with pytest.raises(InputError, match="--key"):
        clickleaf.join(impressions, clicks, "10s", tmp_path / "out.csv")
    report = clickleaf.join(impressions, clicks, "10s", tmp_path / "out.csv", key=["request_id", "slot"], complete=True)
    assert report.positives == len(clicks)


def test_late_clicks_are_corrected_once_when_training_on_the_output(cli, tmp_path):
    frame = traffic.simulate(200_000, days=3, click_rate=0.1, median_delay=177, drift=0)
    arguments = *traffic.write_events(tmp_path, frame), "--window", "10m", "--out", tmp_path / "joined.parquet"
    report = json.loads(cli("join", *arguments, "--json")[1])
    assert report["click_coverage"] == pytest.approx((frame["click_delay"].dropna() <= 600).mean(), abs=0.005)
    assert report["click_coverage"] == pytest.approx(0.8, abs=0.01)
    assert "click coverage" in cli("join", *arguments)[1]
    for recipe in ("auto", "online"):
        model = clickleaf.train(tmp_path / "joined.parquet", "click", time="time", recipe=recipe)
        fresh = traffic.simulate(50_000, days=3, click_rate=0.1, drift=0, seed=1)
        assert model.predict(fresh).mean() == pytest.approx(fresh["true_p"].mean(), rel=0.03)

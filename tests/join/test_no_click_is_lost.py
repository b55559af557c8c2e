"""`join` against a slow, obvious join, and on logs that could mislead it."""

import importlib
import json

import numpy as np
import pandas as pd
import pytest

import clickleaf

START = 1.8e9
files = importlib.import_module("clickleaf.join.files")


def joined(tmp_path, shown, clicks, window="10m", **options):
    clickleaf.join(shown, clicks, window, tmp_path / "out.parquet", complete=True, **options)
    return pd.read_parquet(tmp_path / "out.parquet")


@pytest.mark.parametrize("seed", range(8))
def test_recurring_keys_in_files_of_any_order(seed, tmp_path):
    random = np.random.default_rng(seed)
    shown = pd.DataFrame({"request_id": np.tile(np.arange(40), 5), "time": START + np.repeat(np.arange(5), 40) * 2e5})
    shown = shown.assign(time=shown["time"] + random.integers(0, 50_000, 200), row=range(200)).sample(
        150, random_state=seed
    )
    clicks = shown.sample(120, replace=True, random_state=seed)[["request_id", "time"]]
    clicks["time"] += random.integers(-900, 1500, 120)
    for name, events in (("shown", shown), ("clicks", clicks)):
        (tmp_path / name).mkdir()
        for part in range(3):
            events[part::3].to_csv(tmp_path / name / f"{part}.csv", index=False)
    found = joined(tmp_path, tmp_path / "shown", tmp_path / "clicks")
    expected = {
        str(row): int(((clicks["request_id"] == key) & ((clicks["time"] - time).abs() <= 600)).any())
        for key, time, row in shown.itertuples(index=False)
    }
    assert dict(zip(found["row"], found["click"], strict=True)) == expected


@pytest.mark.parametrize("start", ["2026-03-08 05:00Z", "2026-11-01 04:00Z"])
def test_local_times_over_a_change_of_the_clocks(start, tmp_path):
    at = pd.date_range(start, periods=1500, freq="10s").tz_convert("America/New_York")
    shown = pd.DataFrame({"request_id": range(1500), "time": at.strftime("%F %T")})
    clicks = shown.assign(time=(at + pd.Timedelta("4min")).strftime("%F %T"))[::4]
    found = joined(tmp_path, shown, clicks, timezone="America/New_York")
    assert found["click_delay"].fillna(0).tolist() == [240, 0, 0, 0] * 375


def test_impressions_from_before_the_clicks_log_are_no_negatives(tmp_path):
    shown = pd.DataFrame({"request_id": range(4000), "time": START + 10 * np.arange(4000)})
    found = joined(tmp_path, shown, shown.assign(time=shown["time"] + 5)[2000::4])
    assert found["click"].mean() == pytest.approx(0.25, abs=0.001)


def test_a_file_that_grows_between_the_two_readings(tmp_path, monkeypatch):
    def lines(*keys):
        return "".join(json.dumps({"request_id": key, "time": START}) + "\n" for key in keys)

    def and_grow(*arguments, join_logs=files.join_logs):
        result = join_logs(*arguments)
        (tmp_path / "a.jsonl").write_text(lines("a", "appended"))
        return result

    (tmp_path / "a.jsonl").write_text(lines("a"))
    (tmp_path / "b.jsonl").write_text(lines("b", "c"))
    monkeypatch.setattr(files, "join_logs", and_grow)
    found = joined(tmp_path, tmp_path / "*.jsonl", [{"request_id": "b", "time": START}])
    assert found[["request_id", "click"]].to_numpy().tolist() == [["a", 0], ["b", 1], ["c", 0]]

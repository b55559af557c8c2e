"""Clicks whose delays differ by segment."""

import campaigns
import numpy as np
import pandas as pd
import pytest
import traffic

import clickleaf


def test_join_gives_each_row_its_own_coverage(tmp_path):
    final = campaigns.clicks(150_000, 21)
    report = clickleaf.join(*campaigns.write_events(tmp_path, final, 21), "1d", tmp_path / "joined.parquet")
    positives = final[final["converted"] == 1]
    caught = positives["converted_at"] - positives["time"] <= campaigns.DAY
    found = pd.read_parquet(tmp_path / "joined.parquet").groupby("advertiser")["click_coverage"].mean()
    assert found.to_dict() == pytest.approx(caught.groupby(positives["advertiser"]).mean().to_dict(), abs=0.03)
    assert report.click_coverage == pytest.approx(caught.mean(), abs=0.02) and not report.too_short
    short = clickleaf.join(*campaigns.write_events(tmp_path, final, 4), "1h", tmp_path / "joined.parquet")
    brief = clickleaf.join(*campaigns.write_events(tmp_path, final, 4), "1h", tmp_path / "out.parquet", horizon="1d")
    assert short.too_short and brief.expired_clicks == brief.orphan_clicks > 100 and not short.orphan_clicks


def test_a_stream_prices_slow_devices_right(tmp_path):
    frame = traffic.simulate(300_000, days=3, click_rate=0.15, drift=0, ad_days=1e9).drop(columns="position")
    slow = frame["device"] == "tablet"
    frame["click_delay"] = np.where(slow, 900, 30) * np.random.default_rng(0).lognormal(0, 1, len(frame))
    model = clickleaf.train(frame[:30_000], "click", time="time", recipe="online")
    model.save(tmp_path / "model")
    traffic.run_stream([tmp_path / "model"], tmp_path, frame[30_000:])
    p = clickleaf.load(tmp_path / "state/model.clickleaf").predict(frame)
    assert p[slow].sum() / frame["click"][slow].sum() == pytest.approx(1, abs=0.08)

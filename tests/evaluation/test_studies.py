"""The paper's studies, and their report."""

import json
import re
import shutil

import pytest
from helpers import make_log

import clickleaf

NASTY = "<img src=x onerror=alert(1)>"


def verdict(finding, **wanted):
    return next(row["verdict"] for row in finding.rows if wanted.items() <= row.items())


@pytest.mark.parametrize(("drift", "stale"), [(3, True), (0, False)])
def test_drift_shows_in_freshness_and_vanishes_without_it(drift, stale):
    log = clickleaf.simulate(140_000, days=7, click_rate=0.15, users=2000, ads=100, ad_days=10_000, drift=drift)
    finding = clickleaf.study("freshness", log, label="click", time="time")
    weekly = next(row for row in finding.rows if row["model"] == "retrained weekly")
    assert (weekly["verdict"] == "worse" and weekly["change_%"] > 1) == stale


def test_noise_comes_last_in_importance():
    log = clickleaf.simulate(150_000, click_rate=0.15, users=2000, ads=100)
    finding = clickleaf.study("importance", log, label="click")
    assert {row["column"] for row in finding.rows[-3:]} >= {"noise", "noise_code"}
    assert verdict(finding, top=1) == "worse"


def test_the_report_in_a_browser(cli, tmp_path):
    from playwright.sync_api import sync_playwright

    make_log(8000).assign(ad=lambda frame: NASTY + frame["ad"]).rename(columns={"price": NASTY}).to_csv(
        tmp_path / "log.csv", index=False
    )
    cli("simulate", "--rows", 20_000, "--events", tmp_path)
    events = "--impressions", tmp_path / "impressions.parquet", "--clicks", tmp_path / "clicks.parquet"
    status, config, _ = cli(
        "report", tmp_path / "log.csv", "--label", "click", "--out", tmp_path / "report.html", *events
    )
    assert status == 0
    (tmp_path / "config.toml").write_text(config)
    assert cli("train", tmp_path / "log.csv", "--config", tmp_path / "config.toml", "--out", tmp_path / "model")[0] == 0
    assert cli("evaluate", tmp_path / "model", tmp_path / "log.csv", "--html", tmp_path / "scores.html")[0] == 0
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        page, requested = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        for name, charts, text in (("report", 11, "It needs a time column"), ("scores", 5, "calibration worst")):
            page.goto((tmp_path / f"{name}.html").as_uri())
            assert (page.locator("svg").count(), page.locator("img").count()) == (charts, 0)
            assert NASTY in page.inner_text("body")
            assert text in page.inner_text("body")
        assert len(requested) == 2


def test_sampling_shows_the_correction(cli, tmp_path):
    make_log(30_000).to_parquet(tmp_path / "log.parquet")
    rows = json.loads(cli("study", "sampling", tmp_path / "log.parquet", "--label", "click", "--json")[1])["rows"]
    tenth = next(row for row in rows if (row["kept"], row["rate"]) == ("negatives", 0.1))
    assert tenth["calibration"] == pytest.approx(1, abs=0.08)
    assert tenth["uncorrected_calibration"] > 2
    assert re.search(r"\(-?\+?[\d.]+ to ", cli("study", "trees", tmp_path / "log.parquet", "--label", "click")[1])
    assert cli("study", "freshness", tmp_path / "log.parquet", "--label", "click")[0] == 2

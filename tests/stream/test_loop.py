"""A healthy stream."""

import numpy as np
import pytest
import traffic
from traffic import DAY, HOUR, START, run_stream

import clickleaf
from clickleaf import Stream
from clickleaf.stream import trainer
from clickleaf.stream.scored_rows import training_examples


def test_a_healthy_stream_is_joined_and_learned(world, tmp_path):
    before = world[0].read_bytes()
    status = run_stream(world, tmp_path, world[1], publish=str(tmp_path / "published"))
    report = clickleaf.join(
        tmp_path / "impressions.parquet", tmp_path / "clicks.parquet", "10m", tmp_path / "joined.csv"
    )
    for name in ("impressions", "positives", "late_clicks", "orphan_clicks"):
        assert status[name] == getattr(report, name)
    assert (status["guard_trips"], status["guard"]) == (0, "watching")
    assert status["calibration"] == pytest.approx(1, abs=0.04)
    assert status["ne"] < 0.97
    assert world[0].read_bytes() == before
    published = clickleaf.load(tmp_path / "published" / (tmp_path / "published/latest").read_text())
    rows = world[1][-100:].assign(time=START + 5 * DAY + HOUR)
    assert np.array_equal(published.predict(rows), clickleaf.load(tmp_path / "state/model.clickleaf").predict(rows))
    assert (
        Stream(world[0], tmp_path / "impressions.parquet", tmp_path / "clicks.parquet", tmp_path / "state").run(True)
        == status
    )


def test_late_clicks_are_corrected(tmp_path):
    frame = traffic.simulate(400_000, days=4, click_rate=0.1, median_delay=177, drift=0, users=2000)
    clickleaf.train(frame[:20_000], "click", time="time", recipe="online", label_delay="10m").save(tmp_path / "model")
    status = run_stream([tmp_path / "model"], tmp_path, frame[20_000:])
    assert status["click_coverage"] == pytest.approx(0.8, abs=0.01)
    assert status["calibration"] == pytest.approx(1, abs=0.02)


def test_leaves_that_waited_give_what_fresh_ones_would(world, tmp_path, monkeypatch):
    expected = run_stream(world, tmp_path / "kept", world[1][:6000])
    monkeypatch.setattr(
        trainer, "training_examples", lambda model, rows: training_examples(model, rows.without_leaves())
    )
    assert run_stream(world, tmp_path / "again", world[1][:6000])["log_loss"] == pytest.approx(
        expected["log_loss"], rel=1e-9
    )

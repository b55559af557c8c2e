"""Exports, probation and going back."""

import json

import pandas as pd
import pytest
from traffic import HOUR, run_stream

import clickleaf


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl"])
def test_an_export_adds_up_to_the_status_and_trains_as_it_is(name, world, tmp_path, cli):
    frame, state = world[1][:12_000].assign(extra=lambda rows: rows.index % 7), tmp_path / "state"
    status, first = run_stream(world, tmp_path, frame), frame["time"].iloc[0]
    cli("state", "exclude", state, "--since", first + HOUR, "--until", first + 2 * HOUR)
    counts = json.loads(cli("state", "export", state, "--out", tmp_path / name, "--json")[1])
    assert counts["set_aside"] == frame["time"].between(first + HOUR, first + 2 * HOUR, "left").sum()
    assert (counts["rows"] + counts["set_aside"], counts["expired"]) == (status["impressions"], 0)
    scores = clickleaf.evaluate(clickleaf.load(world[0]), tmp_path / name, baseline="logged_p")
    assert (scores.rows, scores.log_loss) == (counts["rows"], pytest.approx(scores.baseline.scores.log_loss, rel=0.02))
    features = clickleaf.train(tmp_path / name, "click", recipe="online").schema.required_features
    assert set(features) == set(frame) - {"click", "click_delay", "true_p", "request_id", "time", "position"}


@pytest.mark.parametrize("sound", [True, False])
def test_probation_ends_by_itself(sound, world, tmp_path, cli):
    frame, state = world[1][:40_000], tmp_path / "state"
    run_stream(world, tmp_path, frame, frame["time"].iloc[20_000], guard=False)
    candidate = (
        clickleaf.load(world[0])
        if sound
        else clickleaf.train(frame[:3000].assign(click=frame["click"] ^ 1), "click", time="time")
    )
    candidate.trained_until = frame["time"].iloc[20_000].timestamp()
    candidate.save(tmp_path / "candidate")
    assert "on probation" in cli("state", "adopt", state, tmp_path / "candidate")[1]
    status = run_stream(world, tmp_path, frame)
    assert (status["probation"], "failed its probation" in str(status["incidents"])) == (False, not sound)
    assert clickleaf.load(state / "model.clickleaf").history
    cli("state", "export", state, "--out", tmp_path / "all.parquet")
    assert len(pd.read_parquet(tmp_path / "all.parquet")) == status["impressions"]

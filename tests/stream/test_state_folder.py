"""Damage, strays and who may read."""

import os
import stat

import traffic
from traffic import run_stream

import clickleaf
from clickleaf.stream.state.registry import ModelRegistry


def test_damaged_and_stray_files_stop_nothing_and_stay_private(world, tmp_path, cli):
    frame, state = world[1][:50_000], tmp_path / "state"
    run_stream(world, tmp_path, frame, frame["time"].iloc[40_000], guard=False)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (state, *state.rglob("*"))} == {0o600, 0o700}
    strays = [state / "kept/notes.txt", state / "kept/.keep", state / ".tmp-of-mine", state / "commands/x.command"]
    for stray in strays:
        stray.write_text("mine")
    (state / "commands/1-0123abcd.command").write_text("{torn")
    os.truncate(max((state / "kept").glob("joined-*")), 1000)
    os.truncate(max((state / "kept").glob("model-*")), 1000)
    assert cli("state", "rollback", state, "--to", frame["time"].iloc[39_000].isoformat())[0] == 0
    status = run_stream(world, tmp_path, frame, frame["time"].iloc[45_000])
    assert all(stray.exists() for stray in strays)
    learned = clickleaf.load(state / "model.clickleaf").rows
    os.truncate(state / "checkpoint", 1000)
    after = run_stream(world, tmp_path, frame, guard=False)
    assert "checkpoint was damaged" in after["incidents"][0]["what"]
    assert after["impressions"] + after["waiting"] + status["impressions"] == 50_000
    assert clickleaf.load(state / "model.clickleaf").rows == learned + after["impressions"]


def test_a_regrowth_that_fails_costs_only_itself(world, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    frame = world[1][world[1]["time"].between(traffic.START + 3.8 * traffic.DAY, traffic.START + 4.2 * traffic.DAY)]
    status = run_stream(world, tmp_path, frame, regrow="1d")
    assert "Regrowing the trees failed" in status["incidents"][0]["what"]
    assert status["impressions"] + status["waiting"] == len(frame)


def test_versions_are_kept_by_age_and_when_pinned(model, tmp_path):
    registry = ModelRegistry(str(tmp_path))
    (tmp_path / "model-of-mine.clickleaf").touch()
    for second in range(30):
        registry.publish(model, second)
    assert len(list(tmp_path.glob("model-0*"))) == 30
    registry.publish(model, 86_400)
    assert len(list(tmp_path.glob("model-0*"))) == 2
    registry.pin(registry.get("latest").decode()[-26:-10])
    registry.publish(model, 30 * 86_400)
    assert len(list(tmp_path.glob("model-*"))) == 4

"""Faults, and changes that are real."""

import numpy as np
import pandas as pd
import pytest
import traffic
from traffic import DAY, HOUR, START, run_stream

import clickleaf
from clickleaf.stream.guard.signals import Signals

FAULT_START = START + 4 * DAY


def level(folder, frame, at):
    """The published model's mean prediction over the true one, on nearby impressions as if shown at a given time."""
    soon = frame[frame["time"].between(at - HOUR, at + HOUR)]
    model = clickleaf.load(folder / "state/model.clickleaf")
    return model.predict(soon.assign(time=at)).mean() / soon["true_p"].mean()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cut", "No clicks|Too few"),
        ("halved", "Too few"),
        ("doubled", "Too many"),
        ("tablet", "device = tablet"),
        ("feature", "ad "),
    ],
)
def test_the_guard_trips_says_why_and_reconnects(fault, reason, world, tmp_path):
    frame = world[1][world[1]["time"].between(FAULT_START - 12 * HOUR, FAULT_START + 16 * HOUR)]
    damaged, during = traffic.broken(frame, fault, FAULT_START), FAULT_START + 5.9 * HOUR
    watched = frame[frame["device"] == "tablet"] if fault == "tablet" else frame
    status = run_stream(world, tmp_path / "during", damaged, during)
    assert (status["guard"], status["guard_trips"]) == ("tripped", 1)
    assert pd.Series([status["faults"][0]["reason"]]).str.contains(reason).all()
    assert level(tmp_path / "during", watched, during) == pytest.approx(1, abs=0.1)
    status = run_stream(world, tmp_path / "after", damaged)
    assert (status["guard"], status["guard_trips"]) == ("watching", 1)
    if fault != "feature":
        run_stream(world, tmp_path / "unguarded", damaged, during, guard=False)
        harm = level(tmp_path / "unguarded", watched, during) / level(tmp_path / "during", watched, during)
        assert harm > 1.05 if fault == "doubled" else harm < (0.95 if fault == "cut" else 0.99)


def test_segments_come_only_from_columns_with_few_values(log):
    """Within an advertiser, a new campaign would look like a broken feature."""
    tailed = log.assign(advertiser=np.where(log.index % 3, [f"a{n % 500}" for n in log.index], "largest"))
    schema = clickleaf.train(tailed, "click", recipe="online").schema
    segments = Signals(schema, np.zeros(len(schema.number_columns))).segments
    assert schema.columns[-1].levels == ("largest",)
    assert "traffic with site = 100" in segments
    assert not any("advertiser" in name for name in segments)


def test_accepting_a_real_change(world, tmp_path, cli):
    frame = traffic.broken(world[1][:60_000], "halved", START + 3.2 * DAY, 2 * DAY)
    assert run_stream(world, tmp_path, frame)["guard"] == "tripped"
    before = clickleaf.load(tmp_path / "state/model.clickleaf").rows
    assert cli("state", "accept", tmp_path / "state")[0] == 0
    assert clickleaf.load(tmp_path / "state/model.clickleaf").rows > before + 20_000
    assert "watching" in cli("state", "status", tmp_path / "state")[1]

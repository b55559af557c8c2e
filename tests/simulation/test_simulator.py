"""Simulated traffic."""

import pytest

import clickleaf


def test_the_simulator():
    simulator = clickleaf.Simulator(seed=1)
    frame = clickleaf.simulate(100_000, seed=1).to_pandas()
    assert frame["time"].is_monotonic_increasing
    assert frame["click"].mean() == pytest.approx(frame["true_p"].mean(), rel=0.06)
    assert frame["true_p"].mean() == pytest.approx(0.03, rel=0.1)
    row = frame.iloc[77]
    causes = int(row["user"][1:]), int(row["ad"][1:]), row["time"].timestamp(), int(row["site"][1:])
    device = ("phone", "desktop", "tablet").index(row["device"])
    assert simulator.true_p(*causes, device, row["position"])[0] == pytest.approx(row["true_p"])
    assert not set(frame["ad"][-5000:]) <= set(frame["ad"][:50_000])
    assert clickleaf.simulate(1000, seed=1).equals(clickleaf.simulate(1000, seed=1))

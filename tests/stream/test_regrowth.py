"""New trees from the joined log."""

import traffic
from traffic import run_stream

import clickleaf


def test_regrown_trees_take_over_when_they_are_better(world, tmp_path):
    frame = traffic.simulate(130_000, days=2.5, click_rate=0.06, users=5000)
    clickleaf.train(frame[:3000], "click", time="time", label_delay="10m", trees=30).save(tmp_path / "model")
    regrown, kept = (
        run_stream([tmp_path / "model"], tmp_path / name, frame[3000:], regrow=name) for name in ("1d", "never")
    )
    assert regrown["tree_swaps"] >= 1
    assert regrown["recent_ne"] < kept["recent_ne"]

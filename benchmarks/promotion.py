"""How often the gate and `drift` are right."""

import sys

import numpy as np
from harness import HERE, main, report

import clickleaf
from clickleaf.model.calibrator import Level, Segments

sys.path.insert(0, str(HERE.parent / "tests" / "support"))
import traffic
from plants import PLANTS, planted
from traffic import DAY, START

TRIALS = 20


def gate() -> None:
    """A worse model has noise on each site, scaled until its log loss is 1% higher."""
    frame = traffic.simulate(250_000, days=10, click_rate=0.05).drop(columns="click_delay")
    past, later = frame[:50_000], frame[50_000:]
    old, *twins = (clickleaf.train(past, "click", position="position", seed=seed) for seed in range(TRIALS + 1))
    verdicts = [clickleaf.evaluate(twin, later, against=old, gate=True).gate for twin in twins]
    report(f"Retrainings refused, of {TRIALS} that differ only in seed", sum(not v.passed for v in verdicts), "<= 1")
    truth = clickleaf.evaluate(old, later).log_loss
    caught, place = 0, old.schema.key_index("site", "")
    keys = np.unique(np.concatenate([batch.keys[place] for batch in old.open(later).batches(old.schema)]))
    for seed in range(TRIALS):
        noise, worse, size = np.random.default_rng(seed).normal(size=len(keys)), old.snapshot(), 0.3
        for _ in range(4):
            worse.level = Level(-(size**2) / 2, Segments(np.array([place]), keys, size * noise))
            result = clickleaf.evaluate(worse, later, against=old, gate=True)
            size *= (0.01 / max(result.log_loss / truth - 1, 0.002)) ** 0.5
        caught += not result.gate.passed
    report(f"Models 1% worse that are refused on 200,000 rows, of {TRIALS}", caught, f">= {TRIALS}")


def drift() -> None:
    right = dict.fromkeys(PLANTS, 0)
    for seed in range(TRIALS):
        frame = traffic.simulate(60_000, days=6, click_rate=0.05, seed=seed, world=seed).drop(columns="click_delay")
        past, at = frame["time"] < START + 2 * DAY, START + 4 * DAY
        model = clickleaf.train(frame[past], "click", time="time", position="position")
        for kind, column in PLANTS.items():
            found = clickleaf.drift(model, planted(frame[~past], kind, at, seed), at).columns
            right[kind] += (found[0].name if found else None) == column
    for kind, count in right.items():
        report(f"Right answers of {TRIALS}, with {kind} planted", count, f">= {TRIALS - 1}")


if __name__ == "__main__":
    main(gate, drift)

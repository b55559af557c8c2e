"""A small log, a child process, and a model's state."""

import subprocess
import sys

import numpy as np
import pandas as pd


def make_log(rows, seed=0, rate=0.25):
    """A small log with one column of each kind, and the true probability beside it."""
    random = np.random.default_rng(seed)
    ad, site = random.integers(0, 30, rows), random.integers(0, 6, rows)
    price, visits = np.round(random.lognormal(1, 0.7, rows), 2), random.poisson(3, rows)
    effects = np.random.default_rng(99).normal(0, 0.7, 30)
    logit = (
        np.log(rate / (1 - rate)) - 0.25 + effects[ad] - effects.mean() + 0.6 * (site == 2) - 0.6 * (np.log(price) - 1)
    )
    p = 1 / (1 + np.exp(-logit))
    return pd.DataFrame(
        {
            "click": (random.random(rows) < p).astype(int),
            "ad": [f"ad{n}" for n in ad],
            "site": site + 100,
            "price": np.where(random.random(rows) < 0.05, np.nan, price),
            "visits": visits,
            "true_p": p,
        }
    )


def timed(frame, start="2026-03-02", step="1min"):
    return frame.assign(time=pd.date_range(start, periods=len(frame), freq=step))


def process(*arguments, python=(), **options):
    command = [sys.executable, *python, "-m", "clickleaf", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def state_of(model, folder):
    """Equal for models whose every array and setting is equal."""
    from clickleaf.model.loading import load_versioned

    model.save(folder / "state")
    return load_versioned(folder / "state")[1]

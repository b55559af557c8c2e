"""Faults and real changes, laid over simulated traffic."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from traffic import events_of

FAULTS = (
    "outage",
    "halved",
    "tablet",
    "flood",
    "doubled",
    "clock ahead",
    "clock behind",
    "wrong ids",
    "bot",
    "crawler",
)
CHANGES = ("sale", "lasting", "new device")


class Mishap(NamedTuple):
    kind: str
    start: pd.Timestamp
    end: pd.Timestamp
    size: float = 2.0
    """The factor on the rate, for a real change."""


def with_mishaps(frame, mishaps, seed=0):
    """Impressions, with the `true_p` of people's clicks, and the clicks that arrive. A bot's `true_p` is NaN."""
    random, frame = np.random.default_rng(seed), frame.copy()
    for number, (kind, start, end, size) in enumerate(mishaps):
        during = frame["time"].between(start, end, "left")
        if kind == "new device":
            during &= random.random(len(frame)) < 0.3
            frame.loc[during, "device"] = f"watch {number}"
        if kind in CHANGES:
            frame.loc[during, "true_p"] = (frame["true_p"] * size).clip(upper=0.95)
    parts = [frame.assign(p=frame["true_p"])]
    for number, (kind, start, end, _) in enumerate(mishaps):
        if kind in ("bot", "crawler"):
            rows = frame[frame["time"].between(start, end, "left")].iloc[:: 25 if kind == "bot" else 1]
            ids = rows["request_id"] + f"-{number}"
            parts.append(rows.assign(user=f"{kind}{number}", request_id=ids, true_p=np.nan, p=0.9 * (kind == "bot")))
    frame = pd.concat(parts).sort_values("time", kind="stable", ignore_index=True)
    p = frame.pop("p")
    for kind, start, end, _ in mishaps:
        damaged = {
            "outage": 0,
            "halved": p / 2,
            "doubled": 2 * p,
            "flood": p + 0.15,
            "tablet": p * (frame["device"] != "tablet"),
        }
        p = p.mask(frame["time"].between(start, end, "left"), damaged.get(kind, p))
    delays = 30 * random.lognormal(0, 1.45, len(frame))
    impressions, clicks = events_of(frame.assign(click=(random.random(len(frame)) < p) * 1, click_delay=delays))
    for kind, start, end, _ in mishaps:
        during = clicks["time"].between(start, end, "left")
        if kind.startswith("clock"):
            clicks.loc[during, "time"] += pd.Timedelta(hours=1 if kind == "clock ahead" else -1)
        if kind == "wrong ids":
            clicks.loc[during & (random.random(len(clicks)) < 0.5), "request_id"] += "?"
    return impressions, clicks

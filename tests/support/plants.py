"""Changes planted in the later part of a simulated log."""

import numpy as np

PLANTS = {"units": "price", "missing": "site", "new values": "topic", "mix": "device", "nothing": None}


def planted(frame, kind, at, seed=0):
    later, chance = frame["time"] >= at, np.random.default_rng(seed).random(len(frame))
    if kind == "units":
        return frame.assign(price=frame["price"].mask(later, frame["price"] * 100))
    if kind == "missing":
        return frame.assign(site=frame["site"].mask(later & (chance < 0.5)))
    if kind == "new values":
        return frame.assign(topic=frame["topic"].mask(later & (chance < 0.3), "v2-" + frame["topic"]))
    return frame[~(later & (frame["device"] == "phone") & (chance < 0.6))] if kind == "mix" else frame

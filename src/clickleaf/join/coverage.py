"""Click coverage: the share of clicks, among those within the horizon, that a window catches."""

import numpy as np

from clickleaf.runtime.arrays import F64

_STEPS = 24
_PRIOR_CLICKS = 3


def coverage(ages: F64, delays: F64, window: float, horizon: float) -> float:
    """From clicks' delays and their impressions' ages.

    A young impression has had no time for a slow click, so a plain share would be too high. This multiplies, over
    steps from the window to the horizon, shares taken among impressions old enough for each (Lynden-Bell, 1971).
    """
    if window >= horizon or not (delays > window).any():
        return 1.0
    edges = np.geomspace(max(window, 1e-3), horizon, _STEPS + 1)
    step, oldest_seen = np.searchsorted(edges, delays), np.searchsorted(edges, ages, "right") - 1
    counted = oldest_seen >= step
    step, oldest_seen, bins = step[counted], oldest_seen[counted], _STEPS + 2
    in_step = np.bincount(step, minlength=bins)
    at_risk = np.cumsum(in_step - np.bincount(oldest_seen + 1, minlength=bins))
    return float(np.prod(1 - in_step[1:-1] / (at_risk[1:-1] + _PRIOR_CLICKS)))

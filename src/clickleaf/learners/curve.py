"""A calibration curve on the logit. Learners learn through it, or their updates would undo it.

It is one array: the first knot, the distance between knots, and then what is added to the logit at each. Past the ends,
what is added stays as it is there. An empty one adds nothing.
"""

import numpy as np

from clickleaf.runtime.arrays import F64, require
from clickleaf.runtime.jit import kernel

NO_CURVE = np.empty(0)


def curve_through(low: float, high: float, additions: F64) -> F64:
    """With evenly spaced knots."""
    return np.concatenate([[low, (high - low) / (len(additions) - 1)], additions])


def raised(curve: F64, shift: float) -> F64:
    return np.append(curve[:2], curve[2:] + shift) if len(curve) else curve_through(0, 1, np.full(2, shift))


def check_curve(curve: F64) -> None:
    require(curve.shape == (0,) or (curve.ndim == 1 and len(curve) > 3 and curve[1] > 0), "curve")
    require(np.isfinite(curve).all(), "curve")


@kernel()
def along(curve: F64, logit: float, offset: float) -> float:
    """The part of the logit that is `offset` stays a separate term."""
    if not len(curve):
        return logit
    place = (logit - offset - curve[0]) / curve[1]
    place = min(place, len(curve) - 3.0) if place > 0 else 0.0
    knot = min(int(place), len(curve) - 4)
    return float(logit + curve[knot + 2] + (place - knot) * (curve[knot + 3] - curve[knot + 2]))


@kernel()
def _all_along(curve: F64, logits: F64, offsets: F64, out: F64) -> None:
    for row in range(len(out)):
        out[row] = along(curve, logits[row], offsets[row])


def calibrated(curve: F64, logits: F64, offsets: F64) -> F64:
    if not len(curve):
        return logits
    _all_along(curve, logits, offsets, out := np.empty(len(logits)))
    return out

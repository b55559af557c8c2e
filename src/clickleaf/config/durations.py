"""Lengths of time, as people write them."""

import re

from clickleaf.runtime.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def seconds(duration: str) -> float:
    """
    >>> seconds("90s"), seconds("1.5h")
    (90.0, 5400.0)
    """
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*", duration.lower())
    if not match:
        raise InputError(f"Cannot read {duration!r} as a duration. Write it like 90s, 10m, 2h or 1d")
    return float(match[1]) * _SECONDS[match[2]]


def spell_duration(length: float) -> str:
    unit = next((unit for unit in "dhm" if length and length % _SECONDS[unit] == 0), "s")
    return f"{length / _SECONDS[unit]:g}{unit}"

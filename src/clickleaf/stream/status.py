"""What a stream reports of itself."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
lazy from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from clickleaf.data.parsing.times import spell
from clickleaf.stream.guard.timeline import Period
from clickleaf.stream.loop import Loop
from clickleaf.stream.state.folder import StateFolder

_COUNTERS = ("impressions", "positives", "late_clicks", "orphan_clicks", "duplicate_impressions", "duplicate_clicks")
_COUNTERS += ("early_clicks", "expired_clicks", "unshown_clicks", "bad_values")  # type: ignore[assignment]
_COUNTERS += ("late_impressions", "misdated_events", "dead_letters", "guard_trips", "tree_swaps")  # type: ignore[assignment]
_HUNG_SECONDS = 8.0
_GAUGES = ("waiting", "click_coverage", "recent_ne", "recent_calibration", "event_time", "lag_seconds", "level")


def status_of(loop: Loop, newest: float | None) -> dict[str, Any]:
    """`newest` is the time of the last impression in the source."""
    joiner, periods = loop.joiner, [period for period in loop.timeline.periods if period.cause != "transition"]
    faults = [period for period in periods if period.treatment in ("set aside", "held")]
    causes = {fault.cause for fault in faults if fault.end is None}
    guard = "paused" if "operator" in causes else "tripped" if causes else "watching" if loop.settings.guard else "off"
    return msgspec.structs.asdict(joiner.counts) | {
        "waiting": joiner.hash_queue.waiting,
        "click_coverage": loop.caught if loop.settings.late_outcomes else joiner.coverage,
        "delays_unfinished": bool((delays := loop.delays or joiner.delays) and delays.open_ended),
        "late_impressions": joiner.late_impressions,
        "misdated_events": joiner.misdated_events,
        "dead_letters": joiner.dead_letters,
        "guard": guard,
        "guard_trips": loop.guard.trips,
        "faults": list(map(_shown, faults[-20:])),
        "alerts": [_shown(period) for period in periods if period.treatment == "learned" and period.end is None],
        "level": math.exp(loop.timeline.served_term(0)),
        "incidents": [{"time": spell(at, "UTC"), "what": what} for at, what in loop.troubles.incidents],
        "problem": loop.troubles.problem(joiner),
        "probation": bool(loop.adoption and loop.adoption.judge_at),
        "tree_swaps": loop.tree_swaps,
        "event_time": joiner.now,
        "learned_at": loop.model.learned_at,
        "lag_seconds": max(newest - joiner.now, 0) if newest and joiner.now else 0.0,
        **loop.trainer.scores.summary(loop.model.background),
    }


def _shown(period: Period) -> dict[str, Any]:
    times = {"since": spell(period.start, "UTC"), "until": period.end and spell(period.end, "UTC")}
    return {"reason": period.reason, **times, "treatment": period.treatment}


def read_status(folder: StateFolder) -> dict[str, Any]:
    """The last one written, and whether its stream has died or hung since. Empty if there is none."""
    try:
        status: dict[str, Any] = msgspec.json.decode(folder.status.read_bytes(), type=dict)
    except OSError, msgspec.DecodeError:
        return {}
    if status.get("running") and not folder.in_use():
        return status | {
            "running": False,
            "problem": "The stream died without stopping. Start it again: it will resume.",
        }
    return status | ({"problem": hung} if status.get("running") and (hung := hang_of(folder)) else {})


def hang_of(folder: StateFolder) -> str | None:
    still = folder.seconds_since_pulse()
    return f"The stream is hung: it has done nothing for {still:.0f} s." if still > _HUNG_SECONDS else None


class StatusCollector:
    """A stream's status as Prometheus metrics."""

    def __init__(self, latest: Callable[[], dict[str, Any]]) -> None:
        self.latest = latest

    def collect(self) -> Iterator[Any]:
        status = self.latest()
        if learned_at := status.get("learned_at"):
            yield GaugeMetricFamily(
                "clickleaf_stream_idle_seconds", "Since it last learned a row", time.time() - learned_at
            )
        for names, family in ((_COUNTERS, CounterMetricFamily), (_GAUGES, GaugeMetricFamily)):
            for name in names:
                if status.get(name) is not None:
                    yield family(f"clickleaf_stream_{name}", name.replace("_", " "), status[name])
        if status:
            yield GaugeMetricFamily(
                "clickleaf_stream_guard_tripped",
                "1 while rows are set aside or the level is held",
                status.get("guard") in ("tripped", "paused"),
            )
            yield GaugeMetricFamily(
                "clickleaf_stream_alerts", "Recent shifts in features", len(status.get("alerts", ()))
            )
            yield GaugeMetricFamily("clickleaf_stream_problem", "1 if the status names one", bool(status["problem"]))

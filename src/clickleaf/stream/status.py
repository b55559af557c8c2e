"""What a stream reports of itself."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from clickleaf.data.parsing.times import spell
from clickleaf.stream.loop import Loop

_COUNTERS = ("impressions", "positives", "late_clicks", "orphan_clicks", "duplicate_impressions", "duplicate_clicks")
_COUNTERS += ("late_impressions", "dead_letters", "guard_trips", "tree_swaps")  # type: ignore[assignment]
_MANY_EVENTS, _MANY_SHARE = 100, 0.05
_GAUGES = ("waiting", "click_coverage", "recent_ne", "recent_calibration", "event_time", "lag_seconds")


def status_of(loop: Loop) -> dict[str, Any]:
    guard, read_until = loop.guard, loop.joiner.end()
    faults = guard.faults if guard else []
    open_faults = [fault for fault in faults if fault.end is None]
    paused = any(fault.by_operator for fault in open_faults)
    return msgspec.structs.asdict(loop.joiner.counts) | {
        "waiting": loop.joiner.hash_queue.waiting,
        "click_coverage": loop.joiner.coverage,
        "late_impressions": loop.joiner.late_impressions,
        "dead_letters": loop.joiner.dead_letters,
        "guard": "paused" if paused else "tripped" if open_faults else "watching" if loop.settings.guard else "off",
        "guard_trips": guard.trips if guard else 0,
        "faults": [
            {"reason": fault.reason, "since": spell(fault.start, "UTC"), "until": fault.end and spell(fault.end, "UTC")}
            for fault in faults[-20:]
        ],
        "problem": _problem(loop),
        "tree_swaps": loop.tree_swaps,
        "event_time": loop.joiner.now,
        "lag_seconds": max(read_until - loop.joiner.now, 0) if read_until and loop.joiner.now else 0.0,
        **loop.trainer.scores.summary(loop.model.background),
    }


def _problem(loop: Loop) -> str | None:
    counts = loop.joiner.counts
    many = _MANY_EVENTS + _MANY_SHARE * (counts.impressions + loop.joiner.hash_queue.waiting)
    if counts.unshown_clicks and not counts.impressions:
        return (
            "Clicks arrive, but no ranking was confirmed as shown, so nothing is learned. "
            'Post each shown list to /v1/impression, or rank with "shown": true.'
        )
    if loop.joiner.clicks.buffered and not loop.joiner.impressions.has_delivered:
        return "Clicks arrive, but no impression does, so nothing can be learned."
    if loop.joiner.late_impressions > many:
        return (
            f"{loop.joiner.late_impressions:,} impressions came after their window had closed, and were dropped. Raise "
            "--disorder. If a wrong clock has moved the event time on, start a new --state folder from this model."
        )
    if loop.joiner.dead_letters > many:
        return f"{loop.joiner.dead_letters:,} events could not be read. dead-letters.jsonl has the reasons."
    return None


class StatusCollector:
    """A stream's status as Prometheus metrics."""

    def __init__(self, latest: Callable[[], dict[str, Any]]) -> None:
        self.latest = latest

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        status = self.latest()
        for names, family in ((_COUNTERS, CounterMetricFamily), (_GAUGES, GaugeMetricFamily)):
            for name in names:
                if status.get(name) is not None:
                    yield family(f"clickleaf_stream_{name}", name.replace("_", " "), status[name])
        if status:
            yield GaugeMetricFamily(
                "clickleaf_stream_guard_tripped",
                "1 while rows are set aside",
                status.get("guard") in ("tripped", "paused"),
            )
            yield GaugeMetricFamily("clickleaf_stream_problem", "1 if the status names one", bool(status["problem"]))

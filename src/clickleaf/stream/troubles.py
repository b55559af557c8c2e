"""What has gone wrong of late that the stream got past, in words for whoever looks."""

from typing import Any, NamedTuple

import msgspec

from clickleaf.join.windowed import WindowedJoin
from clickleaf.runtime import progress

_RECENT = 3600.0
_MANY_EVENTS, _MANY_SHARE, _KEPT_INCIDENTS = 100, 0.05, 20
_ADVICE = {
    "late_impressions": "impressions came too late to be told from repeats, and were dropped. Check their clock.",
    "misdated_events": "events were dated over a day ahead, and were dropped. Check their clock.",
    "dead_letters": "events could not be read. dead-letters.jsonl has the reasons.",
    "conflicting_impressions": "impressions repeat an earlier one's key, and differ from it. Only the first counts.",
}


class Incident(NamedTuple):
    time: float
    what: str


class Troubles(msgspec.Struct):
    incidents: list[Incident] = []
    settled: dict[str, float] = {}
    """Each follows a count with an hour's lag, so that the difference is what is recent."""

    def note(self, what: str, now: float | None) -> None:
        if what not in (incident.what for incident in self.incidents if incident.time > (now or 0) - _RECENT):
            progress.note(what)
            self.incidents = [*self.incidents[1 - _KEPT_INCIDENTS :], Incident(now or 0.0, what)]

    def pass_time(self, joiner: WindowedJoin[Any, Any], seconds: float) -> None:
        kept = 0.5 ** (seconds / _RECENT)
        self.settled = {
            name: count - kept * (count - self.settled.get(name, 0)) for name, count in _counts(joiner).items()
        }

    def problem(self, joiner: WindowedJoin[Any, Any]) -> str | None:
        counts = _counts(joiner)
        recent = {name: count - self.settled.get(name, 0) for name, count in counts.items()}
        if recent["unshown_clicks"] >= 0.5 > recent["impressions"]:
            return (
                "Clicks arrive, but no ranking was confirmed as shown, so nothing is learned. "
                'Post each shown list to /v1/impression, or rank with "shown": true.'
            )
        if joiner.clicks.buffered and not joiner.impressions.has_delivered:
            return "Clicks arrive, but no impression does, so nothing can be learned."
        many = _MANY_EVENTS + _MANY_SHARE * (recent["impressions"] + joiner.hash_queue.waiting)
        problems = [f"{counts[name]:,} {advice}" for name, advice in _ADVICE.items() if recent[name] > many]
        problems += [what for time, what in reversed(self.incidents) if time > (joiner.now or 0) - _RECENT]
        return next(iter(problems), None)


def _counts(joiner: WindowedJoin[Any, Any]) -> dict[str, int]:
    dropped = {name: getattr(joiner, name) for name in ("late_impressions", "misdated_events", "dead_letters")}
    return msgspec.structs.asdict(joiner.counts) | dropped

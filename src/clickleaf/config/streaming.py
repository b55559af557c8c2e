"""The options of a join and of a stream."""

from typing import Annotated, Any

import msgspec

from clickleaf.config.durations import seconds
from clickleaf.config.options import DURATION, NAMES, Names, given, option, parse
from clickleaf.config.training import Config, Lookups, TimeFormat, with_lookups
from clickleaf.runtime.errors import InputError

_USUAL_WINDOW, SLOW_HORIZON, _DAY, _WEEK = "10m", "30d", 86_400.0, 7 * 86_400.0
_LONGEST_INTERVAL, _MOST_DISORDER = 300.0, 60.0


class StreamSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Durations are in seconds of event time."""

    window: Annotated[float, option(DURATION, "How long to wait for a click. Default: the label delay, or 10m.")]
    interval: Annotated[float, option(DURATION, "How often to learn and publish. Default: 5m, or half the window.")]
    disorder: Annotated[float, option(DURATION, "How far events may be out of order. Default: 1m, or the window.")]
    horizon: Annotated[float, option(DURATION, "How long a late click still counts. Default: 1d, or 30d if slow.")]
    regrow: Annotated[float, option(DURATION, "How often to regrow the trees, or never.")] | None = _DAY
    retention: Annotated[float, option(DURATION, "How long joined rows stay on disk.")] = _WEEK
    key: Annotated[Names, option(NAMES, "What ties a click to its impression. Default: request_id, item_id.")] = ()
    time: Annotated[str, option("COL", "The events' time. Default: the model's time column, or time.")] | None = None
    guard: Annotated[bool, option("", "Keep the rows of a broken stream out, and hold a sudden change of rate.")] = True
    memory: Annotated[float, option("GB", "For waiting impressions and known ids. Past it, they wait on disk.", gt=0)]
    disk: Annotated[float, option("GB", "For joined rows. Past it, the oldest go before their time.", gt=0)] = 20.0
    joined: bool = False
    """The rows come with their labels, from joiners elsewhere."""
    late_outcomes: bool = False
    """Rows stay open on disk until the horizon, and an outcome after the window is learned when it comes."""
    time_format: TimeFormat | None = None
    lookup: Lookups = ()

    @property
    def memory_bytes(self) -> float:
        return self.memory * 2**30

    @property
    def disk_bytes(self) -> float:
        return self.disk * 2**30

    @property
    def remembered_for(self) -> float:
        """How long ids stay in memory."""
        return max(min(self.horizon, _DAY) if self.late_outcomes else self.horizon, self.window)

    @classmethod
    def of(cls, config: Config, before: StreamSettings | None = None, **options: Any) -> StreamSettings:
        """An option that is not given stays as it was `before`."""
        options = {name: value for name, value in given(options).items() if value not in ("", (), [])}
        options |= {"regrow": None} if options.get("regrow") == "never" else {}
        if before is None:
            window = seconds(options.get("window") or config.label_delay or _USUAL_WINDOW)
            disorder = 0.0 if options.get("joined") else min(window, _MOST_DISORDER)
            interval = min(max(window / 2, 0.1), _LONGEST_INTERVAL)
            slow = bool(config.label_time or options.get("late_outcomes") or window >= _DAY)
            horizon = seconds(config.horizon or (SLOW_HORIZON if slow else "1d"))
            defaults = cls(window=window, interval=interval, disorder=disorder, horizon=horizon, memory=config.memory)
        settings = parse(cls, msgspec.structs.asdict(before or defaults) | options)
        if before is None and (slow or settings.horizon > _DAY) and not settings.joined:
            retention = settings.retention if "retention" in options else max(settings.retention, settings.horizon)
            settings = msgspec.structs.replace(settings, late_outcomes=True, retention=retention)
        if before and (settings.window, settings.key) != (before.window, before.key):
            raise InputError("--window and --key are fixed for the life of a --state folder. Use a new one.")
        if before and settings.joined != before.joined:
            raise InputError("A --state folder is for joined rows or for events, as it began. Use a new one.")
        if not settings.interval or settings.regrow == 0:
            raise InputError("--interval and --regrow must be longer than 0s.")
        return msgspec.structs.replace(settings, lookup=with_lookups((), settings.lookup))

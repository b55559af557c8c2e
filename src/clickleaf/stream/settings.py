"""A stream's options."""

import msgspec

from clickleaf.config import Config, seconds
from clickleaf.errors import InputError

_USUAL_WINDOW = "10m"
_LONGEST_INTERVAL, _MOST_DISORDER = 300.0, 60.0


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """docs/streaming.md describes each. Durations are in seconds of event time."""

    window: float
    interval: float
    disorder: float
    horizon: float
    regrow: float | None
    retention: float
    key: tuple[str, ...]
    time: str | None
    guard: bool
    memory: float
    joined: bool = False
    """The rows come with their labels, from joiners elsewhere."""
    time_format: str | None = None

    @classmethod
    def of(
        cls,
        config: Config,
        before: "Settings | None" = None,
        *,
        window: str | None = None,
        interval: str | None = None,
        disorder: str | None = None,
        horizon: str | None = None,
        regrow: str | None = None,
        retention: str | None = None,
        key: tuple[str, ...] = (),
        time: str | None = None,
        time_format: str | None = None,
        guard: bool | None = None,
        memory: float | None = None,
        joined: bool = False,
    ) -> "Settings":
        """An option that is not given stays as it was `before`."""
        if before is None:
            length = seconds(window or config.label_delay or _USUAL_WINDOW)
            before = cls(
                window=length,
                interval=min(max(length / 2, 0.1), _LONGEST_INTERVAL),
                disorder=0.0 if joined else min(length, _MOST_DISORDER),
                horizon=seconds("1d"),
                regrow=seconds("1d"),
                retention=seconds("7d"),
                key=key,
                time=time,
                guard=True,
                memory=config.memory,
                joined=joined,
            )
        durations = {
            "window": window,
            "interval": interval,
            "disorder": disorder,
            "horizon": horizon,
            "retention": retention,
        }
        given: dict[str, object] = {name: seconds(value) for name, value in durations.items() if value}
        others = {"guard": guard, "memory": memory, "time": time, "time_format": time_format}
        given |= {name: value for name, value in others.items() if value is not None}
        given |= {"regrow": None if regrow == "never" else seconds(regrow)} if regrow else {}
        settings = msgspec.structs.replace(before, **given)
        if settings.window != before.window or (key and key != before.key):
            raise InputError("--window and --key are fixed for the life of a --state folder. Use a new one.")
        if joined != before.joined:
            raise InputError("A --state folder is for joined rows or for events, as it began. Use a new one.")
        if not settings.interval or settings.regrow == 0:
            raise InputError("--interval and --regrow must be longer than 0s.")
        return settings

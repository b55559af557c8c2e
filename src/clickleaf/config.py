"""Every training option, defined once for flags, keyword arguments and TOML files."""

import os
import re
import tomllib
import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from clickleaf.errors import InputError, suggest
from clickleaf.files import PathLike

Format = Literal["csv", "parquet", "jsonl", "criteo", "vw", "libsvm", "libffm"]
Recipe = Literal["auto", "paper", "trees", "online"]
Schedule = Literal["per-coordinate", "per-weight-sqrt", "per-weight", "global", "constant"]
Share = Annotated[float, Meta(gt=0, le=1)]
Count = Annotated[int, Meta(ge=1)]
Names = tuple[str, ...]

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NAME_LISTS = ("ignore", "categorical", "numeric", "text", "optional", "allow", "historical", "contextual")
_CHOICES = {"format": Format, "recipe": Recipe, "schedule": Schedule}


class Graph(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An edge list whose PageRank becomes a feature of `column`."""

    edges: str
    column: str
    damping: Annotated[float, Meta(gt=0, lt=1)] = 0.85
    restart: Names = ()


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """docs/options.md describes each field. `None` leaves the choice to the recipe or the data."""

    label: str | None = None
    positive: str | None = None
    out_of: str | None = None
    weight: str | None = None
    time: str | None = None
    time_format: str | None = None
    timezone: str = "UTC"
    label_delay: str | None = None
    position: str | None = None
    baseline: str | None = None
    format: Format | None = None
    decimal: Literal[".", ","] | None = None
    ignore: Names = ()
    categorical: Names = ()
    numeric: Names = ()
    text: Names = ()
    optional: Names = ()
    allow: Names = ()
    aliases: dict[str, Names] = {}

    crosses: tuple[Annotated[Names, Meta(min_length=2, max_length=3)], ...] = ()
    auto_crosses: Annotated[int, Meta(ge=0, le=200)] | None = None
    half_lives: Annotated[Names, Meta(min_length=1, max_length=8)] = ("30m", "2h", "8h", "2d")
    historical: Names = ()
    contextual: Names = ()
    pagerank: tuple[Graph, ...] = ()
    top_features: Count | None = None

    recipe: Recipe = "auto"
    trees: Annotated[int, Meta(ge=1, le=20_000)] | None = None
    leaves: Annotated[int, Meta(ge=2, le=131_072)] | None = None
    tree_rows: Annotated[int, Meta(ge=1000)] | None = None
    forest: str | None = None
    learner: str = "logistic"
    schedule: Schedule | None = None
    rate: Annotated[float, Meta(gt=0, le=100)] | None = None
    passes: Annotated[int, Meta(ge=1, le=1000)] | None = None
    bits: Annotated[int, Meta(ge=8, le=32)] | None = None
    factors: Annotated[int, Meta(ge=1, le=1024)] | None = None
    hidden: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)] = (64, 32)
    l1: Annotated[float, Meta(ge=0)] = 1.0
    l2: Annotated[float, Meta(ge=0)] = 1.0

    keep_rows: Share = 1.0
    keep_negatives: Share = 1.0
    presampled_negatives: Share = 1.0
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    memory: Annotated[float, Meta(ge=0.01)] = 2.0

    def __post_init__(self) -> None:
        for duration in filter(None, (self.label_delay, *self.half_lives)):
            seconds(duration)
        if not all(map(seconds, self.half_lives)):
            raise InputError("A half-life must be longer than 0s")
        if self.label_delay and not self.time:
            raise InputError("--label-delay needs --time, the column with each impression's time")
        if self.forest and self.recipe == "online":
            raise InputError("--recipe online has no trees, so it cannot use --forest")
        if self.recipe == "trees" and self.learner != "logistic":
            raise InputError("--recipe trees has no last layer, so it cannot use --learner")
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            nearest = suggest(self.timezone, sorted(zoneinfo.available_timezones()))
            raise InputError(f"Unknown time zone {self.timezone!r}. {nearest}") from None

    @property
    def delay(self) -> float:
        return seconds(self.label_delay) if self.label_delay else 0.0

    @property
    def many_classes(self) -> bool:
        return self.learner.endswith("softmax")

    @property
    def memory_bytes(self) -> int:
        return int(self.memory * 2**30)

    def to_toml(self) -> str:
        return msgspec.toml.encode(self).decode()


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


def configure(config: Config | PathLike | None = None, /, **options: Any) -> Config:
    """A Config from a TOML file or another Config, with options laid over it. `None` means not given."""
    if isinstance(config, Config):
        settings = msgspec.to_builtins(config)
    else:
        settings = _read_toml(Path(config)) if config else {}
    settings |= {name: value for name, value in options.items() if value is not None}
    for name in settings.keys() - set(Config.__struct_fields__):
        raise InputError(f"Unknown option {name!r}. {suggest(name, Config.__struct_fields__)}")
    for name, choices in _CHOICES.items():
        if name in settings and settings[name] not in get_args(choices):
            nearest = suggest(str(settings[name]), get_args(choices))
            raise InputError(f"Unknown {name} {settings[name]!r}. {nearest}")
    try:
        return msgspec.convert({name: _plain(name, value) for name, value in settings.items()}, Config)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad option: {str(error).replace('$.', '')}") from None


def _plain(name: str, value: Any) -> Any:
    """The spellings that are natural in Python or on a command line, as the types that Config has."""
    if name in _NAME_LISTS and isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if name == "positive" or isinstance(value, os.PathLike):
        return str(value)
    if hasattr(value, "total_seconds"):
        return f"{value.total_seconds():f}s"
    return value.tolist() if hasattr(value, "tolist") else value


def _read_toml(path: Path) -> Mapping[str, Any]:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from None
    return {name.replace("-", "_"): value for name, value in settings.items()}

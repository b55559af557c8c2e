"""The options of training, and of reading a log."""

import re
import tomllib
import zoneinfo
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from clickleaf.config.durations import seconds
from clickleaf.config.options import DURATION, NAMES, TABLES, TIME, Names, given, option, parse
from clickleaf.config.tools import PageRanking
from clickleaf.runtime.errors import InputError, suggest
from clickleaf.runtime.files import PathLike, absolute

Format = Literal["csv", "parquet", "jsonl", "criteo", "vw", "libsvm", "libffm"]
RecipeName = Literal["auto", "paper", "trees", "online"]
Schedule = Literal["per-coordinate", "per-weight-sqrt", "per-weight", "global", "constant"]
_LEARNERS = "logistic, ftrl, bopr, fm, ffm, wide-deep, dcn, softmax or hierarchical-softmax."

NO_GROUP = "none"
READING_SECTION = "Reading"
_column, _model, _sampling, _reading = (
    partial(option, section=s) for s in ("Columns", "Model", "Sampling", READING_SECTION)
)
_share = partial(_sampling, gt=0, le=1)
TimeFormat = Annotated[str, _reading("FORMAT", "How times are spelled, as for strptime, if that is ambiguous.")]
Lookups = Annotated[Names, _reading(TABLES, "A table whose columns each row gets by its KEY. It may be repeated.")]


def table_and_key(named: str) -> tuple[str, str]:
    path, _, key = named.rpartition(":")
    if re.search("://[^/]*@", named):
        raise InputError("A model keeps the address of a --lookup, so give its credentials in the environment.")
    if not path or not key.strip() or key.startswith(("/", "\\")):
        raise InputError(f"--lookup takes FILE:KEY, such as items.csv:item_id, and not {named!r}")
    return path, key.strip()


def with_lookups(kept: Names, given: Names) -> Names:
    """Given tables take the place of those with the same key. Paths become absolute, for other processes."""
    tables = [(absolute(path), key) for path, key in map(table_and_key, given)]
    keys = [key.casefold() for _, key in tables]
    others = [pair for pair in map(table_and_key, kept) if pair[1].casefold() not in keys]
    order = [table_and_key(named)[1].casefold() for named in kept] + keys
    return tuple(f"{path}:{key}" for path, key in sorted(others + tables, key=lambda t: order.index(t[1].casefold())))


class Graph(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """An edge list whose PageRank becomes a feature of `column`."""

    edges: str
    column: str
    damping: Annotated[float, Meta(gt=0, lt=1)] = PageRanking.damping
    restart: Names = ()


class LogOptions(msgspec.Struct):
    """Given with a log, and no part of a model."""

    config: Annotated[str, _model("FILE.toml", "Options from a file. Flags override it.")] | None = None
    since: Annotated[str, _reading(TIME, "Only rows from this time on.")] | None = None
    until: Annotated[str, _reading(TIME, "Only rows before this time.")] | None = None


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`None` leaves the choice to the recipe or the data. docs/options.md describes those that have no flag."""

    label: Annotated[str, _column("COL", "The column to predict.")] | None = None
    positive: Annotated[str, _column("VALUE", "The label's value for a click, if not 1, true or yes.")] | None = None
    out_of: Annotated[str, _column("COL", "Impressions, in a report whose label counts clicks.")] | None = None
    weight: Annotated[str, _column("COL", "How many impressions each row stands for.")] | None = None
    time: Annotated[str, _column("COL", "Orders the rows, and adds hour and weekday.")] | None = None
    time_format: TimeFormat | None = None
    timezone: Annotated[str, _column("ZONE", "Of hour and weekday, and of times that name no offset.")] = "UTC"
    label_delay: Annotated[str, _column(DURATION, "It will be kept fresh, with labels this late.")] | None = None
    label_time: Annotated[str, _column("COL", "When the outcome came, if that can be long after the row.")] | None = (
        None
    )
    as_of: Annotated[str, _column(TIME, "When the log was cut. Default: its latest time or label time.")] | None = None
    horizon: Annotated[str, _column(DURATION, "With --label-time, a later outcome does not count.")] | None = None
    value: Annotated[str, _column("COL", "What a positive was worth. Its expected value is learned too.")] | None = None
    position: Annotated[str, _column("COL", "The slot, learned as a separate term.")] | None = None
    baseline: Annotated[str, _column("COL", "Another model's predictions, to compare with.")] | None = None
    group: Annotated[str, _column("COL", "Rows that arrive together share it. Default: looked for.")] | None = None
    format: Annotated[Format, _reading("NAME", "Where the extension does not say.")] | None = None
    decimal: Annotated[Literal[".", ","], _reading("MARK", "The decimal mark, if that is ambiguous.")] | None = None
    ignore: Annotated[Names, _column(NAMES, "Columns to leave out.")] = ()
    categorical: Annotated[Names, _column(NAMES, "Columns to read as categories only.")] = ()
    numeric: Annotated[Names, _column(NAMES, "Columns to read as numbers only.")] = ()
    text: Annotated[Names, _column(NAMES, "Columns to read as sets of words.")] = ()
    sets: Annotated[Names, _column(NAMES, "Columns of text to read as lists, such as a|b|c.")] = ()
    lookup: Lookups = ()
    optional: Annotated[Names, _reading(NAMES, "Columns that a log may lack.")] = ()
    allow: Annotated[Names, _column(NAMES, "Columns to keep although they seem to give the label away.")] = ()
    aliases: dict[str, Names] = {}

    crosses: tuple[Annotated[Names, Meta(min_length=2, max_length=3)], ...] = ()
    matches: tuple[Annotated[Names, Meta(min_length=2, max_length=2)], ...] | None = None
    auto_crosses: Annotated[int, Meta(ge=0, le=200)] | None = None
    half_lives: Annotated[Names, Meta(min_length=1, max_length=8)] = ("30m", "2h", "8h", "2d")
    historical: Names = ()
    contextual: Names = ()
    pagerank: tuple[Graph, ...] = ()
    top_features: Annotated[int, _model("K", "Keep only the K most important columns.", ge=1)] | None = None

    recipe: Annotated[RecipeName, _model("NAME", "What the model is made of.")] = "auto"
    trees: Annotated[int, _model("N", "How many trees. Default: as many as help.", ge=1, le=20_000)] | None = None
    leaves: Annotated[int, _model("N", "The most leaves in a tree.", ge=2, le=131_072)] | None = None
    tree_rows: Annotated[int, _model("N", "The most rows for trees. Default: up to 500,000.", ge=1000)] | None = None
    forest: Annotated[str, _model("FILE", "Use this LightGBM or XGBoost model instead of growing trees.")] | None = None
    learner: Annotated[str, _model("NAME", _LEARNERS)] = "logistic"
    schedule: Annotated[Schedule, _model("NAME", "Of logistic's learning rate.")] | None = None
    rate: Annotated[float, _model("R", "The learning rate. Default: the best one found.", gt=0, le=100)] | None = None
    passes: Annotated[int, _model("N", "The most passes of the learner. It stops early.", ge=1, le=1000)] | None = None
    bits: Annotated[int, _model("N", "The learner has 2^N weights.", ge=8, le=32)] | None = None
    factors: (
        Annotated[int, _model("N", "The length of a vector in fm, ffm and the networks.", ge=1, le=1024)] | None
    ) = None
    hidden: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1, max_length=8)] = (64, 32)
    l1: Annotated[float, _model("X", "The L1 penalty of ftrl and wide-deep.", ge=0)] = 1.0
    l2: Annotated[float, Meta(ge=0)] = 1.0

    keep_rows: Annotated[float, _share("R", "Learn from this share of rows.")] = 1.0
    keep_negatives: Annotated[float, _share("W", "Learn from this share of rows without a click.")] = 1.0
    presampled_negatives: Annotated[float, _share("W", "The log kept only this share of its negatives.")] = 1.0
    seed: Annotated[int, _model("N", "The seed of folds, samples and start values.", ge=0, lt=2**31)] = 0
    threads: Annotated[int, _reading("N", "Default: all cores. No result depends on it.", ge=1, le=1024)] | None = None
    memory: Annotated[float, _sampling("GB", "The memory to aim for. Past it, rows wait on disk.", ge=0.01)] = 2.0

    def __post_init__(self) -> None:
        for duration in filter(None, (self.label_delay, self.horizon, *self.half_lives)):
            seconds(duration)
        if not all(map(seconds, self.half_lives)):
            raise InputError("A half-life must be longer than 0s")
        if self.label_delay and not self.time:
            raise InputError("--label-delay needs --time, the column with each impression's time")
        if self.label_time and not self.time:
            raise InputError("--label-time needs --time, the column with each row's own time")
        if (self.as_of or self.horizon) and not self.label_time:
            raise InputError("--as-of and --horizon need a model or log with --label-time")
        if (self.label_time or self.value) and (self.out_of or self.many_classes):
            raise InputError("--label-time and --value need a row for each outcome: no --out-of, and two classes")
        if self.forest and self.recipe == "online":
            raise InputError("--recipe online has no trees, so it cannot use --forest")
        if self.recipe == "trees" and self.learner != "logistic":
            raise InputError("--recipe trees has no last layer, so it cannot use --learner")
        try:
            zoneinfo.ZoneInfo(self.timezone)
        except KeyError, ValueError, OSError:
            nearest = suggest(self.timezone, sorted(zoneinfo.available_timezones()))
            raise InputError(f"Unknown time zone {self.timezone!r}. {nearest}") from None

    @property
    def delay(self) -> float:
        return seconds(self.label_delay) if self.label_delay else 0.0

    @property
    def outcome_horizon(self) -> float:
        return seconds(self.horizon) if self.horizon else float("inf")

    @property
    def many_classes(self) -> bool:
        return self.learner.endswith("softmax")

    @property
    def memory_bytes(self) -> int:
        return int(self.memory * 2**30)

    def to_toml(self) -> str:
        return msgspec.toml.encode(self).decode()


def configure(config: Config | PathLike | None = None, /, **options: Any) -> Config:
    """A Config from a TOML file or another Config, with options laid over it."""
    if isinstance(config, Config):
        stated = msgspec.to_builtins(config)
    else:
        stated = dict(_read_toml(Path(config))) if config else {}
    both = parse(Config, stated | given(options))
    kept = parse(Config, {"lookup": stated.get("lookup", ())}).lookup
    return msgspec.structs.replace(both, lookup=with_lookups(with_lookups((), kept), both.lookup))


def _read_toml(path: Path) -> Mapping[str, Any]:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from None
    return {name.replace("-", "_"): value for name, value in settings.items()}

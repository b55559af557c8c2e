"""What each column was taken for, and the conversion of a chunk to a batch that follows from it."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import compress
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from clickleaf.config.training import Config
from clickleaf.data.batch import Bags, Batch
from clickleaf.data.hashing import ascii_case, hash_integers, seed_of, with_rules
from clickleaf.data.parsing import labels
from clickleaf.data.parsing.categories import key_fractions, read_bag, read_keys, require_exact_ids
from clickleaf.data.parsing.chunk import Cells, Chunk, fold, no_column
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.parsing.times import numbers_format, read_times, to_local
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.runtime.arrays import F64, U64, Array, require, within
from clickleaf.runtime.errors import InputError, suggest

# An integer may be a count or an id, and nothing in a log says which: it is a number and a category at once.
Kind = Literal["number", "integer", "category", "set", "text", "sparse"]

MAX_COLUMNS = 10_000
OTHER_NAMESPACES = "(other)"
HASHED_LEVEL = re.compile(r"#[0-9a-f]{16}")
_ROUNDS = {"hour": 23 * 3600, "weekday": 6 * 86_400}
_NOT_A_NUMBER = "Correct it, or train with the column under --categorical."


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    kind: Kind
    clock: Literal["hour", "weekday"] | None = None
    """Set on the columns that are derived from the time."""
    levels: tuple[str, ...] = ()
    """A category's frequent values. Those that may be ids stand as `#` and their key."""
    few_values: bool = False
    """Its `levels` hold nearly every row, as with device types and not with advertisers."""
    case: Literal["exact", "ascii", "any"] = "exact"
    """`any` if letter case tells none of its values apart, so that `Phone` is `phone`. Format 1 folded A to Z alone."""
    na_is_value: bool = False
    """`NA` and `None` are values here, such as North America."""
    by_number: bool = False
    """A category of decimals or floats, in which 1.10 is 1.1."""
    idle: bool = False
    """A clock that did not go round in training. It is read, but not learned from."""

    @property
    def seed(self) -> np.uint64:
        exact = seed_of(fold(self.name))
        return ascii_case(exact) if self.case == "ascii" else with_rules(exact, self.case == "any", self.na_is_value)

    @property
    def level_keys(self) -> U64:
        keys = labels.label_keys(list(self.levels), self.seed)
        for place, level in enumerate(self.levels):
            if HASHED_LEVEL.fullmatch(level):
                keys[place] = int(level[1:], 16)
        return keys


class Schema(msgspec.Struct, dict=True):
    config: Config
    columns: list[Column]
    unused: dict[str, str] = {}
    """The log's other columns, each with the reason that it is no feature."""
    negative: str | None = None
    """The label's other value, where `config.positive` names one."""
    classes: list[str] = []
    weight_unit: float = 1.0
    negative_weight: float = 1.0
    """The part of every negative's weight that only makes up for sampling."""
    rules: int = 1
    """The format version whose reading rules gave its keys and times. A model must keep those."""

    def __post_init__(self) -> None:
        require(len(self.columns) <= MAX_COLUMNS and not any(column.clock for column in self.columns[:-2]), "columns")

    @cached_property
    def number_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind in ("number", "integer")]

    @cached_property
    def key_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind in ("category", "integer")]

    @property
    def active_numbers(self) -> list[Column]:
        """Idle columns come last, so these are the first rows of `Batch.numbers`."""
        return [column for column in self.number_columns if not column.idle]

    @property
    def active_keys(self) -> list[Column]:
        return [column for column in self.key_columns if not column.idle]

    @cached_property
    def bag_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind in ("set", "text", "sparse")]

    @cached_property
    def any_by_number(self) -> bool:
        return any(column.by_number for column in self.columns)

    @cached_property
    def seeds(self) -> dict[str, np.uint64]:
        return {column.name: column.seed for column in self.columns}

    @cached_property
    def key_seeds(self) -> U64:
        return np.array([self.seeds[column.name] for column in self.key_columns], np.uint64)

    @cached_property
    def record_places(self) -> dict[str, tuple[int, int]]:
        """Each plain column's row of `Batch.numbers` and of `Batch.keys`, or -1."""
        numbers, keys = (
            {c.name: row for row, c in enumerate(kind)} for kind in (self.number_columns, self.key_columns)
        )
        plain = (c.name for c in self.columns if not c.clock and c not in self.bag_columns)
        return {name: (numbers.get(name, -1), keys.get(name, -1)) for name in plain}

    @cached_property
    def _own_names(self) -> dict[str, str]:
        names = [*(column.name for column in self.columns), *filter(None, (self.config.time, self.config.position))]
        spelled = {fold(spelling): name for name in names for spelling in self.spellings(name)}
        return spelled | {name: name for name in names}

    def own_name(self, spelling: str) -> str:
        """The name by which the model knows a field. One that it does not know stays as it is."""
        return self._own_names.get(spelling) or self._own_names.get(fold(spelling), spelling)

    @cached_property
    def _class_lookup(self) -> tuple[Array, Array]:
        keys = labels.label_keys(self.classes)
        return np.sort(keys), np.argsort(keys)

    def seen_over(self, times: F64) -> "Schema":
        """For learning from rows of these times. A model of three days would guess wildly on the fourth weekday."""
        span = np.ptp(times) if len(times) else 0.0
        columns = [replace(c, idle=bool(span < _ROUNDS[c.clock])) if c.clock else c for c in self.columns]
        return replace(self, columns=columns)

    def check(self, batch: Batch) -> None:
        rows, bags = len(batch), batch.bags
        require(
            (batch.numbers.shape, batch.keys.shape)
            == ((len(self.number_columns), rows), (len(self.key_columns), rows)),
            "rows",
        )
        require(
            all(a.shape == (rows,) for a in (batch.time, batch.clicks, batch.trials, batch.slot, batch.offset)), "rows"
        )
        require(
            bags.offsets.shape == (rows + 1,) and bags.offsets[0] == 0 and (np.diff(bags.offsets) >= 0).all(), "sets"
        )
        require(
            all(a.shape == (bags.offsets[-1],) for a in bags[1:]) and within(bags.columns, len(self.bag_columns)),
            "sets",
        )

    def needed(self, labelled: bool) -> list[str]:
        """The columns that a log must have."""
        config = self.config
        names = [column.name for column in self.columns if not column.clock and column.kind != "sparse"]
        roles = (config.label, config.out_of, config.time) if labelled else (config.time,)
        return [name for name in (*names, *filter(None, roles)) if name not in config.optional]

    @property
    def required_features(self) -> list[str]:
        """What an event or a request must have. Its time comes by other means."""
        return [name for name in self.needed(labelled=False) if name != self.config.time]

    def key_index(self, name: str, purpose: str) -> int:
        """A category's row of `Batch.keys`."""
        names = [column.name for column in self.key_columns]
        if fold(name) not in map(fold, names):
            raise InputError(f"{purpose} needs a category column, and {name!r} is none. {suggest(name, names)}")
        return names.index(name) if name in names else list(map(fold, names)).index(fold(name))

    def spellings(self, name: str) -> tuple[str, ...]:
        return (name, *self.config.aliases.get(name, ()))

    def read_as(self, config: Config) -> "Schema":
        """For a later log, which may spell its times otherwise or lack some columns."""
        changes = {name: getattr(config, name) for name in ("time_format", "optional")}
        return self if (own := replace(self.config, **changes)) == self.config else replace(self, config=own)

    def cells(self, chunk: Chunk, name: str, as_stored: bool = False) -> Cells:
        if (found := chunk.find(self.spellings(name), as_stored or self.rules < 2)) is not None:
            return found
        if chunk.may_lack_columns or name in self.config.optional:
            return Cells(name, pa.nulls(chunk.rows, pa.string()), chunk.locate)
        raise no_column(chunk.source, name, chunk.columns)

    def baseline_reader(self, name: str | None = None) -> dict[str, Callable[[Chunk], Array]]:
        """Passthrough for `Log.batches` of another model's predictions: the config's, unless one is named."""
        column = name or self.config.baseline

        def read(chunk: Chunk) -> F64:
            cells = self.cells(chunk, column or "")
            p = read_numbers(cells)
            cells.require((p >= 0) & (p <= 1), "is not a probability, which a baseline must give for every row.")
            return p

        return {column: read} if column else {}

    def times(self, chunk: Chunk) -> F64:
        config = self.config
        if not config.time:
            return np.full(chunk.rows, np.nan)
        if chunk.rows and chunk.name_among(self.spellings(config.time)) is None:
            raise no_column(chunk.source, config.time, chunk.columns)
        cells = self.cells(chunk, config.time)
        form = config.time_format or (numbers_format(cells) if self.rules > 1 else None)
        return read_times(cells, form, config.timezone)

    def blank_batch(self, time: F64, slot: F64) -> Batch:
        """Unlabelled rows, with only the columns that follow from the time filled in. Those come last."""
        rows = len(time)
        numbers, keys = np.empty((len(self.number_columns), rows)), np.empty((len(self.key_columns), rows), np.uint64)
        clock = [column for column in self.columns[-2:] if column.clock]
        local = to_local(time, self.config.timezone) if clock else time
        for place, column in enumerate(clock, -len(clock)):
            numbers[place] = local % 86_400 / 3600 if column.clock == "hour" else (local // 86_400 + 3) % 7
            hash_integers(self.seeds[column.name], np.nan_to_num(numbers[place]).astype(np.int64), keys[place])
        unlabelled = np.zeros(rows), np.ones(rows), np.arange(rows)
        unread = np.zeros(rows), np.empty((0, rows), np.float32)
        return Batch(numbers, keys, Bags.empty(rows), time, *unlabelled, slot, *unread)

    def batch(self, chunk: Chunk, labelled: bool, time: F64 | None = None) -> Batch:
        position = self._slot_or_weight(chunk, self.config.position, labelled)
        slot = np.full(chunk.rows, np.nan) if position is None else read_numbers(position)
        batch = self.blank_batch(self.times(chunk) if time is None else time, slot)
        for name in self._fill_from_text(batch, chunk):
            cells, (number, key) = self.cells(chunk, name), self.record_places[name]
            if number >= 0:
                read_numbers(cells, batch.numbers[number], _NOT_A_NUMBER)
            else:
                require_exact_ids(cells, single=self.rules > 1)
            if key >= 0:
                read_keys(cells, self.seeds[name], batch.keys[key])
        for column, keys in zip(self.key_columns, batch.keys, strict=True) if self.any_by_number else ():
            if column.by_number:
                key_fractions(self.cells(chunk, column.name), column.seed, keys)
        if self.bag_columns:
            batch.bags = self._bags(chunk)
        if chunk.base is not None:
            batch.offset = chunk.base
        if labelled:
            batch.clicks, batch.trials = self.outcomes(chunk)
        return batch

    def _slot_or_weight(self, chunk: Chunk, name: str | None, needed: bool) -> Cells | None:
        """Without them, labels would be judged as if every row were at the top slot with weight 1."""
        found = chunk.find(self.spellings(name)) if name else None
        if found is None and name and needed and chunk.rows and name not in self.config.optional:
            advice = f"Pass --optional {name} if its rows are at the top slot, or of weight 1."
            raise InputError(f"{no_column(chunk.source, name, chunk.columns)} {advice}")
        return found

    def _fill_from_text(self, batch: Batch, chunk: Chunk) -> Iterable[str]:
        """Returns the plain columns that are still to be read."""
        if not isinstance(chunk.columns, PlainCells):
            return self.record_places
        targets = [(chunk.name_among(self.spellings(name)), *place) for name, place in self.record_places.items()]
        return compress(self.record_places, chunk.columns.fill(batch, targets, self.key_seeds, chunk.decimal or "."))

    def _bags(self, chunk: Chunk) -> Bags:
        if self.bag_columns[0].kind != "sparse":
            return Bags.side_by_side(
                [
                    read_bag(self.cells(chunk, column.name), self.seeds[column.name], index, column.kind == "text")
                    for index, column in enumerate(self.bag_columns)
                ]
            )
        if chunk.sparse is None:
            raise InputError(f"{chunk.source} is a table, but the model learned from {self.config.format} text.")
        places = {column.name: index for index, column in enumerate(self.bag_columns)}
        other = places.get(OTHER_NAMESPACES, -1)
        unused = self.unused if self.rules < 2 else self.config.ignore
        known = [places.get(name, -1 if name in unused else other) for name in chunk.namespaces]
        columns = np.array(known, np.int16)[chunk.sparse.columns]
        bags = chunk.sparse._replace(columns=columns.view(np.uint16))
        return bags.only(columns >= 0) if -1 in known else bags

    def outcomes(self, chunk: Chunk) -> tuple[F64, F64]:
        """Clicks and trials."""
        config = self.config
        label = self.cells(chunk, config.label or "")
        weight = self._slot_or_weight(chunk, config.weight, True)
        weights = np.ones(chunk.rows) if weight is None else labels.read_amounts(weight, "a weight") / self.weight_unit
        if config.many_classes:
            return self._class_numbers(label), weights
        if config.out_of:
            clicks, trials, chunk.capped = labels.read_counts(label, self.cells(chunk, config.out_of))
            return clicks * weights, trials * weights
        return labels.read_outcomes(label, config.positive, self.negative) * weights, weights

    def _class_numbers(self, label: Cells) -> F64:
        """-1 for a class that training never saw."""
        texts, codes = labels.distinct_labels(label)
        label.require((np.array(texts) != "")[codes], "is not a label. Correct or remove the row.")
        known, numbers = self._class_lookup
        keys = labels.label_keys(texts)
        places = np.searchsorted(known, keys).clip(max=len(known) - 1)
        return np.where(known[places] == keys, numbers[places], -1.0)[codes]

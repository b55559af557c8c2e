"""What each column was taken for, and the conversion of a chunk to a batch that follows from it."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from clickleaf.config.options import Names
from clickleaf.config.training import Config, table_and_key, with_lookups
from clickleaf.data.batch import Bags, Batch
from clickleaf.data.derived import OF_MATCHES, OF_VECTORS, Derivation
from clickleaf.data.filling import fill_features, fill_from_text
from clickleaf.data.hashing import ascii_case, hash_integers, seed_of, with_rules
from clickleaf.data.keyed_table import KeyedTable
from clickleaf.data.lookup import TableColumn, side_tables, table_columns
from clickleaf.data.parsing import labels
from clickleaf.data.parsing.chunk import Cells, Chunk, fold, no_column
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.parsing.times import numbers_format, read_optional_times, read_times, to_local
from clickleaf.runtime.arrays import F64, I64, U64, Array, require, within
from clickleaf.runtime.errors import InputError, suggest

# An integer may be a count or an id, and nothing in a log says which: it is a number and a category at once.
Kind = Literal["number", "integer", "category", "set", "text", "sparse", "vector"]

MAX_COLUMNS, MAX_LENGTH = 10_000, 8192
HASHED_LEVEL = re.compile(r"#[0-9a-f]{16}")
_ROUNDS = {"hour": 23 * 3600, "weekday": 6 * 86_400}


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
    spaced: bool = False
    """Where its lists come as text, spaces part their entries too."""
    length: int = 0
    """Of a vector."""
    part: int = 0
    """Among `Schema.number_columns`, a vector stands once for each of its parts."""
    derivation: Derivation | None = None
    sources: tuple[str, ...] = ()
    """The two columns that the `derivation` is of."""

    @property
    def is_derived(self) -> bool:
        """No log or request has it."""
        return bool(self.clock or self.derivation)

    @property
    def number_name(self) -> str:
        return f"{self.name}_{self.part}" if self.length else self.name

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
    also_in_tables: list[str] = []
    """The log's own columns whose names a side table has too."""

    def __post_init__(self) -> None:
        require(len(self.columns) <= MAX_COLUMNS and not any(column.clock for column in self.columns[:-2]), "columns")
        require(all(0 <= column.length <= MAX_LENGTH for column in self.columns), "vectors")
        named = {column.name: column for column in self.columns}
        for column in (column for column in self.columns if column.derivation):
            left, right = (named[name] for name in column.sources)
            alike = left.length == right.length > 0
            require(alike if column.derivation in OF_VECTORS else right.kind in ("category", "integer"), "pairs")

    @cached_property
    def number_columns(self) -> list[Column]:
        """One for each row of `Batch.numbers`."""
        numeric = (column for column in self.columns if column.kind in ("number", "integer", "vector"))
        return [replace(column, part=part) for column in numeric for part in range(column.length or 1)]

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
    def vector_rows(self) -> dict[str, slice]:
        """Of `Batch.numbers`."""
        firsts = ((row, column) for row, column in enumerate(self.number_columns) if column.length and not column.part)
        return {column.name: slice(row, row + column.length) for row, column in firsts}

    @cached_property
    def derived_columns(self) -> list[Column]:
        return [column for column in self.columns if column.derivation]

    @cached_property
    def matches(self) -> list[tuple[str, ...]]:
        """Each list and category that columns are derived from. `Batch.sequences` has a column for each."""
        return list(dict.fromkeys(c.sources for c in self.derived_columns if c.derivation in OF_MATCHES))

    @cached_property
    def tables(self) -> list[KeyedTable]:
        return side_tables(self.config)

    @cached_property
    def looked_up(self) -> dict[str, TableColumn]:
        """The columns that side tables give, by their folded names."""
        config = self.config
        roles = filter(None, (config.label, config.out_of, config.weight, config.time, config.position))
        own = set(map(fold, (*self.also_in_tables, *roles)))
        return {fold(name): found for name, found in table_columns(self.tables, own).items()}

    def refresh_tables(self) -> bool:
        """Whether a side table has changed. If it can no longer be used, this raises and the old one stays."""
        if not self.config.lookup or (tables := side_tables(self.config)) == self.__dict__.get("tables"):
            return False
        for cached in ("looked_up", "plain_places", "own_fields"):
            self.__dict__.pop(cached, None)
        self.__dict__["tables"] = tables
        return True

    @cached_property
    def seeds(self) -> dict[str, np.uint64]:
        return {column.name: column.seed for column in self.columns}

    @cached_property
    def key_seeds(self) -> U64:
        return np.array([self.seeds[column.name] for column in self.key_columns], np.uint64)

    @cached_property
    def record_places(self) -> dict[str, tuple[int, int]]:
        """For each column of single values but the clocks, its row of `Batch.numbers` and of `Batch.keys`, or -1."""
        numbers, keys = (
            {c.name: row for row, c in enumerate(kind)} for kind in (self.number_columns, self.key_columns)
        )
        plain = (c.name for c in self.columns if not c.clock and c.kind in ("number", "integer", "category"))
        return {name: (numbers.get(name, -1), keys.get(name, -1)) for name in plain}

    @cached_property
    def plain_places(self) -> dict[str, tuple[int, int]]:
        """The `record_places` of the columns that a row holds itself, and that kernels can read as they stand."""
        plain = (c for c in self.columns if not c.is_derived and not c.by_number and fold(c.name) not in self.looked_up)
        return {c.name: self.record_places[c.name] for c in plain if c.name in self.record_places}

    def places_of(self, names: Iterable[str]) -> I64:
        """Their `record_places`, as an array."""
        return np.fromiter(chain.from_iterable(map(self.record_places.__getitem__, names)), np.int64).reshape(-1, 2)

    @cached_property
    def own_fields(self) -> list[str]:
        """What a row gives of its features: the columns that are neither derived nor looked up, and tables' keys."""
        names = [c.name for c in self.columns if not c.is_derived and c.kind != "sparse"]
        known = {fold(name): name for name in names}
        names += [known.setdefault(fold(table.key), table.key) for table in self.tables]
        return [name for name in dict.fromkeys(names) if fold(name) not in self.looked_up]

    @cached_property
    def _own_names(self) -> dict[str, str]:
        keys = (table_and_key(named)[1] for named in self.config.lookup)
        names = [*keys, *(c.name for c in self.columns), *filter(None, (self.config.time, self.config.position))]
        spelled = {fold(spelling): name for name in names for spelling in self.spellings(name)}
        return spelled | {name: name for name in names[len(self.config.lookup) :]}

    def own_name(self, spelling: str) -> str:
        """The name by which the model knows a field. One that it does not know stays as it is."""
        return self._own_names.get(spelling) or self._own_names.get(fold(spelling), spelling)

    @cached_property
    def _class_lookup(self) -> tuple[Array, Array]:
        keys = labels.label_keys(self.classes)
        return np.sort(keys), np.argsort(keys)

    def seen_over(self, times: F64) -> Schema:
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
        roles = (config.label, config.out_of, config.time) if labelled else (config.time,)
        return [name for name in (*self.own_fields, *filter(None, roles)) if name not in config.optional]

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

    def read_as(self, config: Config) -> Schema:
        """For a later log, which may spell its times otherwise, lack some columns or have other side tables."""
        changes = {name: getattr(config, name) for name in ("time_format", "optional", "lookup")}
        return self if (own := replace(self.config, **changes)) == self.config else replace(self, config=own)

    def with_tables(self, lookup: Names) -> Schema:
        """With these side tables in place of those that have the same keys."""
        return self.read_as(replace(self.config, lookup=with_lookups(self.config.lookup, lookup))) if lookup else self

    def find(self, chunk: Chunk, name: str, as_stored: bool = False) -> Cells | None:
        """A side table's column stands before the chunk's own."""
        if not self.config.lookup or (column := self.looked_up.get(fold(name))) is None:
            return chunk.find(self.spellings(name), as_stored)
        table = column.table
        if table not in chunk.table_rows:
            chunk.table_rows[table] = table.places(self.cells(chunk, self.own_name(table.key)))
        return table.cells(column.name, chunk.table_rows[table], as_stored)

    def cells(self, chunk: Chunk, name: str, as_stored: bool = False) -> Cells:
        if (found := self.find(chunk, name, as_stored or self.rules < 2)) is not None:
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
        fill_features(self, batch, chunk, fill_from_text(self, batch, chunk))
        if chunk.base is not None:
            batch.offset = chunk.base
        if labelled:
            batch.clicks, batch.trials = self.outcomes(chunk)
            batch.delays, batch.values = self._delays(chunk, batch.time), self._values(chunk)
        return batch

    def _delays(self, chunk: Chunk, time: F64) -> F64 | None:
        config = self.config
        if not config.label_time:
            return None
        if (cells := chunk.find(self.spellings(config.label_time))) is None:
            return np.full(chunk.rows, np.nan)
        return read_optional_times(cells, config.time_format, config.timezone) - time

    def _values(self, chunk: Chunk) -> F64 | None:
        cells = chunk.find(self.spellings(self.config.value)) if self.config.value else None
        return None if cells is None else read_numbers(cells)

    def _slot_or_weight(self, chunk: Chunk, name: str | None, needed: bool) -> Cells | None:
        """Without them, labels would be judged as if every row were at the top slot with weight 1."""
        found = chunk.find(self.spellings(name)) if name else None
        if found is None and name and needed and chunk.rows and name not in self.config.optional:
            advice = f"Pass --optional {name} if its rows are at the top slot, or of weight 1."
            raise InputError(f"{no_column(chunk.source, name, chunk.columns)} {advice}")
        return found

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

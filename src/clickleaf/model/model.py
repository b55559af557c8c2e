"""What every model does, whether it predicts clicks or one of many classes."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import msgspec

from clickleaf.cluster.executor import Cluster
from clickleaf.config.options import given
from clickleaf.config.training import Config, configure
from clickleaf.data.batch import Batch
from clickleaf.data.log import LearnedFile, Log
from clickleaf.data.parsing.times import Moment
from clickleaf.data.schema import Schema
from clickleaf.data.source import Data
from clickleaf.data.storage.ordering import in_learning_order
from clickleaf.data.storage.partitioned_log import PartitionedLog
from clickleaf.features.grouping import Grouping
from clickleaf.metrics import Comparison, Scores
from clickleaf.model import file
from clickleaf.runtime import progress
from clickleaf.runtime.arrays import Array
from clickleaf.runtime.display import html_table
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import PathLike


class Model(msgspec.Struct, tag_field="kind", dict=True, kw_only=True, eq=False):
    schema: Schema
    rows: int = 0
    """How many rows it has learned from."""
    files: list[LearnedFile] = []
    held_out: Scores | None = None
    """Its scores on the rows that training held out, before it learned them too."""
    held_out_baseline: Comparison | None = None
    grouping: Grouping = msgspec.field(default_factory=Grouping)
    """The rows that training kept together."""
    learns: bool = True
    """False for a snapshot."""

    @property
    def config(self) -> Config:
        return self.schema.config

    def __repr__(self) -> str:
        return f"<clickleaf model of {self.config.label!r}: {len(self.schema.columns)} columns, {self.rows:,} rows>"

    def _repr_html_(self) -> str:
        facts = [("label", self.config.label), ("recipe", self.config.recipe), ("rows", f"{self.rows:,}")]
        facts += [("held-out NE", f"{self.held_out.ne:.4f}")] if self.held_out else []
        return html_table(
            ("clickleaf model", ""), [*facts, *((column.name, column.kind) for column in self.schema.columns)]
        )

    def open(self, data: Data, since: Moment | None = None, until: Moment | None = None, **options: Any) -> Log:
        """Data, to be read as the training data was unless `options` say otherwise."""
        config = configure(self.config, **options) if given(options) else self.config
        optional = tuple(dict.fromkeys(self.config.optional + config.optional))
        if config.lookup == self.config.lookup:
            self.schema.refresh_tables()
        return Log(data, msgspec.structs.replace(config, optional=optional), since, until)

    def predict(
        self,
        data: Data,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        cluster: Cluster = None,
        **reading: Any,
    ) -> Array:
        """The click probability of each row, in input order. With many classes, shape (rows, classes)."""
        plain = isinstance(data, list) and not given(reading) and since is None and until is None and cluster is None
        if plain and (p := self.predict_records(data)) is not None:
            return p
        with self.open(data, since, until, **reading).on(cluster) as log:
            log.check_columns(self.schema, labelled=False)
            return self.predict_log(log)

    def predict_records(self, records: list[Any]) -> Array | None:
        """A quicker way for plain dicts, or None where there is none."""
        return None

    def predict_log(self, log: Log) -> Array:
        raise NotImplementedError

    def update(
        self,
        data: Data,
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        presampled_negatives: float | None = None,
        **reading: Any,
    ) -> Self:
        """Learn from more rows, in place. If any row is bad, nothing is learned."""
        if not self.learns:
            raise InputError("This is a snapshot, which can only score. Update the model that it was taken from.")
        log = self.open(data, since, until, presampled_negatives=presampled_negatives, **reading)
        files = log.identities()
        if repeats := self.learned_among(files):
            raise InputError(f"The model has learned from {repeats[0]} already, and would count its rows twice.")
        self.find_cut(log)
        read = partial(Log.batches, schema=self.schema)
        with in_learning_order(log, read, log.config.memory_bytes // 2, first_serial=self.rows) as partitions:
            self._check_update(partitions, stated_sampling=presampled_negatives is not None)
            self.learn_all(progress.counting(partitions, "Learning", partitions.rows))
            self.rows += partitions.rows
        self.files = self.files + [msgspec.structs.replace(file, by_update=True) for file in files]
        return self

    def find_cut(self, log: Log) -> None:
        """Before a labelled log is read. What the model knows of delays then counts beside what the log shows."""

    def learned_among(self, files: Iterable[LearnedFile]) -> list[str]:
        return [file.name for file in files if any(map(file.overlaps, self.files))]

    def _check_update(self, partitions: PartitionedLog, stated_sampling: bool) -> None:
        raise NotImplementedError

    def learn_all(self, batches: Iterable[Batch]) -> None:
        raise NotImplementedError

    def snapshot(self) -> Self:
        """A smaller model that gives the same predictions, and cannot learn."""
        raise NotImplementedError

    def save(self, path: PathLike) -> str:
        """Returns the model's version, which changes whenever the model does."""
        return file.write(path, self)

"""A row's features as bytes of its own, and rows of one model's columns under another's."""

from dataclasses import replace

import msgspec
import numpy as np

from clickleaf.data.batch import Bags, Batch, offsets_of
from clickleaf.data.schema import Column, Schema
from clickleaf.runtime.arrays import F64

_ENTRY = np.dtype([("column", np.uint16), ("key", np.uint64), ("value", np.float32)])


class Layout(msgspec.Struct):
    schema: Schema
    readings: int

    @property
    def _fixed(self) -> np.dtype[np.void]:
        numbers, keys = len(self.schema.number_columns), len(self.schema.key_columns)
        features = [
            ("numbers", np.float64, (numbers,)),
            ("keys", np.uint64, (keys,)),
            ("history", np.float32, (self.readings,)),
        ]
        return np.dtype([*features, *((name, np.float64) for name in ("slot", "offset", "coverages", "served"))])

    def pack(self, rows: Batch, served: F64) -> list[bytes]:
        fixed, entries = np.empty(len(rows), self._fixed), np.empty(len(rows.bags.keys), _ENTRY)
        for name in ("numbers", "keys", "history", "slot", "offset"):
            fixed[name] = getattr(rows, name).T
        fixed["coverages"], fixed["served"] = rows.coverage, served
        entries["column"], entries["key"], entries["value"] = rows.bags[1:]
        heads, tails, size = fixed.tobytes(), entries.tobytes(), fixed.itemsize
        ends = (rows.bags.offsets * _ENTRY.itemsize).tolist()
        return [heads[row * size : (row + 1) * size] + tails[ends[row] : ends[row + 1]] for row in range(len(rows))]

    def unpack(self, packed: list[bytes], time: F64) -> tuple[Batch, F64]:
        """With the logits that were served."""
        size = self._fixed.itemsize
        fixed = np.frombuffer(b"".join(row[:size] for row in packed), self._fixed)
        entries = np.frombuffer(b"".join(row[size:] for row in packed), _ENTRY)
        offsets = offsets_of(np.array([(len(row) - size) // _ENTRY.itemsize for row in packed]))
        own = {name: fixed[name].T.copy() for name in self._fixed.names or ()}
        bags, served = Bags(offsets, *(entries[name].copy() for name in ("column", "key", "value"))), own.pop("served")
        return replace(self.schema.blank_batch(time, own["slot"]), bags=bags, **own), served  # type: ignore[arg-type]


def recast(batch: Batch, old: Schema, new: Schema) -> Batch:
    """For rows whose raw fields are gone. If the model needs another column, they are joined but not learned."""

    def places(was: list[Column], now: list[Column]) -> list[int]:
        known = {(column.number_name, column.seed): place for place, column in enumerate(was)}
        return [known.get((column.number_name, column.seed), -1) for column in now]

    numbers, keys = places(old.number_columns, new.number_columns), places(old.key_columns, new.key_columns)
    same_bags = old.bag_columns == new.bag_columns
    whole = -1 not in numbers + keys and (same_bags or not new.bag_columns)
    return replace(
        batch,
        numbers=np.vstack([batch.numbers, np.full(len(batch), np.nan)])[numbers],
        keys=np.vstack([batch.keys, np.ones(len(batch), np.uint64)])[keys],
        bags=batch.bags if same_bags else Bags.empty(len(batch)),
        trials=batch.trials * whole,
        offset=np.zeros(len(batch)),
        history=np.empty((0, len(batch)), np.float32),
    )

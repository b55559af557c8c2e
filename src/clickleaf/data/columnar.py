"""Typed records of many rows, which can be cut and joined as a batch can."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from clickleaf.data.batch import Batch, Selection, as_places, take_rows


class Columnar(msgspec.Struct):
    """Each field is a batch, an array with the rows along its last axis, or None. The first is never None."""

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in msgspec.structs.astuple(self) if field is not None)

    def _map(self, change: Callable[[Any], Any]) -> Self:
        return type(self)(*(None if field is None else change(field) for field in msgspec.structs.astuple(self)))

    def take(self, rows: Selection) -> Self:
        rows = as_places(rows)
        return self._map(lambda field: field.take(rows) if isinstance(field, Batch) else take_rows(field, rows))

    def view(self, start: int, stop: int) -> Self:
        """As `Batch.view`."""
        return self._map(lambda field: field.view(start, stop) if isinstance(field, Batch) else field[..., start:stop])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """A field that any part lacks is None."""

        def joined(fields: Sequence[Any]) -> Any:
            if any(field is None for field in fields):
                return None
            return Batch.concatenate(fields) if isinstance(fields[0], Batch) else np.concatenate(fields, -1)

        return (
            parts[0] if len(parts) == 1 else cls(*map(joined, zip(*map(msgspec.structs.astuple, parts), strict=True)))
        )

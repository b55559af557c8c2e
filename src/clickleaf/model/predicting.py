"""Predictions as tables, with columns of the input beside them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from clickleaf.data.batch import Batch
from clickleaf.data.log import Log
from clickleaf.data.parsing.arrow import from_numpy
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.writers import passed_through
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.errors import InputError


def prediction_tables(
    model: ClickModel | ClassModel, log: Log, columns: list[str], top: int | None, uncertainty: bool
) -> Iterator[pa.Table]:
    """`p`, and perhaps `p_std` and `value`. With many classes, `class` and `p`, then `class_2`, `p_2` and so on."""
    if uncertainty if isinstance(model, ClassModel) else top:
        raise InputError("--top is for a label with many classes, and --uncertainty for --learner bopr.")
    log.check_columns(model.schema, labelled=False, also=columns)
    tables = log.stream(_tables, model, columns, top, uncertainty)
    first = next(tables, None)
    empty = {name: pa.nulls(0, pa.float64()) for name in (*columns, "p")}
    return chain([pa.table(empty) if first is None else first], tables)


def _tables(
    log: Log, model: ClickModel | ClassModel, columns: list[str], top: int | None, uncertainty: bool
) -> Iterator[pa.Table]:
    schema = model.schema.read_as(log.config)
    classes = pa.array(model.classes) if isinstance(model, ClassModel) else None

    def predictions(batch: Batch) -> dict[str, pa.Array]:
        if isinstance(model, ClassModel):
            assert classes is not None
            named: dict[str, pa.Array] = {}
            for rank, (numbers, p) in enumerate(
                zip(*(a.T for a in model.top_numbers(batch, top or 1)), strict=True), 1
            ):
                suffix = f"_{rank}" if rank > 1 else ""
                named |= {f"class{suffix}": classes.take(numbers), f"p{suffix}": from_numpy(p)}
            return named
        found = zip(("p", "p_std"), model.with_uncertainty(batch), strict=True) if uncertainty else ()
        figures = dict(found) or {"p": model.probabilities(batch)}
        figures |= {"value": model.values(batch)} if model.values else {}
        return {name: from_numpy(column) for name, column in figures.items()}

    def table(batch: Batch, chunk: Chunk, rows: Any) -> pa.Table:
        passed, predicted = passed_through(schema, chunk, rows, columns), predictions(batch)
        if clash := passed.keys() & predicted.keys():
            raise InputError(f"--columns cannot copy {clash.pop()!r}, which is the name of a prediction.")
        return pa.Table.from_arrays([*passed.values(), *predicted.values()], [*passed, *predicted])

    return log.map(schema, table, labelled=False, also=columns)

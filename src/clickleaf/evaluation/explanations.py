"""Why a row got its prediction: what each column added to the logit, and which tree rules fired."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from clickleaf.config.tools import Explaining
from clickleaf.data.batch import Bags, Batch, offsets_of
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.schema import Schema
from clickleaf.data.source import Data
from clickleaf.features.variables import Variable
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.display import cell, html_table
from clickleaf.runtime.errors import InputError
from clickleaf.trees.tree import CATEGORICAL

_ORDERS, _RULES = 64, 3


class Contribution(msgspec.Struct, frozen=True):
    column: str
    value: Any
    logit: float


class Rule(msgspec.Struct, frozen=True):
    tree: int
    logit: float
    conditions: list[str]


class Explanation(msgspec.Struct, frozen=True):
    """`typical_logit` plus the contributions is `logit`."""

    p: float
    logit: float
    typical_logit: float
    contributions: list[Contribution]
    rules: list[Rule]
    """Those of the trees that moved this row the most."""

    def _repr_html_(self) -> str:
        rows = [
            ("(typical row)", "", self.typical_logit),
            *((c.column, str(c.value), c.logit) for c in self.contributions),
        ]
        return html_table(("column", "value", "logit"), [*rows, ("(sum)", f"p = {self.p:.4f}", self.logit)])


def explain(model: Any, data: Data, rows: int = Explaining.rows, **reading: Any) -> list[Explanation]:
    """Explain the first `rows` rows."""
    if not isinstance(model, ClickModel) or model.probe is None:
        raise InputError("Only a click model's predictions can be explained.")
    found: list[Explanation] = []
    log = model.open(data, **reading)
    schema = model.schema.read_as(log.config)
    for batch, chunk, places in log.map(schema, lambda *parts: parts, labelled=False):
        for row, place in zip(range(rows - len(found)), np.arange(chunk.rows)[places], strict=False):
            found.append(_explain(model, schema, batch.take(slice(row, row + 1)), chunk, int(place)))
        if len(found) == rows:
            break
    return found


def _explain(model: ClickModel, schema: Schema, row: Batch, chunk: Chunk, place: int) -> Explanation:
    values = {c.name: cells.array[place].as_py() for c in schema.columns if (cells := schema.find(chunk, c.name))}
    derived = ((c, float(v[0])) for c, v in zip(schema.number_columns, row.numbers, strict=True) if c.is_derived)
    values |= {c.name: None if np.isnan(v) else int(v) if c.kind == "integer" else v for c, v in derived}
    typical, shares = _shapley_values(model, row)
    parts = [
        Contribution(c.name, values.get(c.name), float(share)) for c, share in zip(schema.columns, shares, strict=True)
    ]
    read = model.read(row)
    if model.position_bias and model.config.position:
        parts.append(
            Contribution(
                model.config.position,
                None if np.isnan(row.slot[0]) else float(row.slot[0]),
                float(model.position_bias(row.slot)[0]),
            )
        )
    logit = float(model.score(read)[0])
    parts.sort(key=lambda part: -abs(part.logit))
    return Explanation(float(sigmoid(np.array(logit))), logit, typical, parts, list(_rules(model, read, values)))


def _shapley_values(model: ClickModel, row: Batch) -> tuple[float, F64]:
    """Turn typical rows into this one a column at a time, in random orders, and average what each step adds."""
    assert model.probe is not None
    schema, count, random = model.schema, len(model.schema.columns), np.random.default_rng(0)
    orders = max(4, min(_ORDERS, 20_000 // count))
    turn = random.permuted(np.tile(np.arange(count), (orders, 1)), axis=1)
    own = (turn[:, None, :] < np.arange(count + 1)[:, None]).reshape(-1, count).T
    others = model.probe.take(np.repeat(np.linspace(0, len(model.probe) - 1, orders).astype(np.intp), count + 1))
    copies = row.take(np.zeros(len(others), np.intp))

    places = {column.name: place for place, column in enumerate(schema.columns)}

    def of(columns: list[Any]) -> Array:
        return own[[places[column.name] for column in columns]]

    sets = [
        b.bags.only(of(schema.bag_columns)[b.bags.columns, b.bags.owners()] == (b is copies)) for b in (copies, others)
    ]
    mixed = replace(
        copies,
        numbers=np.where(of(schema.number_columns), copies.numbers, others.numbers),
        keys=np.where(of(schema.key_columns), copies.keys, others.keys),
        bags=Bags.side_by_side(sets),
        slot=np.full(len(copies), np.nan),
    )
    logits = model.score(model.read(mixed)).reshape(orders, count + 1)
    return float(logits[:, 0].mean()), np.take_along_axis(np.diff(logits), turn, axis=1).mean(axis=0)


def _rules(model: ClickModel, row: Batch, values: dict[str, Any]) -> Iterator[Rule]:
    index = int(model.freshness(row)[0] > 0.5)
    head, matrix = model.heads[index], model.matrices(row)[index]
    if not head.forest:
        return
    x = head.forest_input(row, matrix)
    trees, variables, first = head.forest.trees, model.variables(head), offsets_of(head.forest.trees.split_counts)
    origins = model.treatments.origins if model.treatments else np.empty(0)
    reached = head.forest.route(x, len(trees))[1][:, 0]
    spans = [slice(first[tree] + tree, first[tree + 1] + tree + 1) for tree in range(len(trees))]
    leaves = [int(np.argmax(trees.leaf_id[span] == leaf)) for span, leaf in zip(spans, reached, strict=True)]
    effects = np.array([trees.value[span][leaf] for span, leaf in zip(spans, leaves, strict=True)])
    for tree in np.argsort(-np.abs(effects))[:_RULES].tolist():
        left, right = (children[first[tree] : first[tree + 1]].tolist() for children in (trees.left, trees.right))
        node, conditions = ~leaves[tree], dict[tuple[int, bool], str]()
        while node in left or node in right:
            went_right, node = node in right, (right if node in right else left).index(node)
            split = first[tree] + node
            feature = trees.feature[split]
            threshold = round(trees.threshold[split], 30) + 0.0 + (origins[feature] if feature < len(origins) else 0)
            test = f"is {'above' if went_right else 'at most'} {threshold:.4g}"
            test = (
                "is missing" if np.isnan(x[feature, 0]) else "is in a set" if trees.flags[split] & CATEGORICAL else test
            )
            # From the leaf upward, so the first test of a kind is the tightest.
            conditions.setdefault((feature, went_right), f"{_subject(variables[feature], values)} {test}")
        yield Rule(tree, float(effects[tree] * head.forest_weight), [*conditions.values()][::-1])


def _subject(variable: Variable, values: dict[str, Any]) -> str:
    if variable.treatment == "number":
        return variable.name
    what = {"impact": "click-rate code", "prevalence": "log count"}.get(variable.treatment, variable.name)
    named = " with ".join(f"{name} = {cell(str(values.get(name)))}" for name in variable.sources if name in values)
    return f"the {what} of {named}" if named else what

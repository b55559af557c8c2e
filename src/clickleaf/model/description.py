"""What a model is made of, as plain data."""

from typing import Any

import msgspec

from clickleaf.data.derived import OF_MATCHES, OF_VECTORS
from clickleaf.data.schema import Column, Schema
from clickleaf.features.table import RateTable
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.model.head import Head, Layer
from clickleaf.model.importance import importance, is_historical

_KINDS = {
    "integer": "number and category",
    "set": "set of categories",
    "text": "set of words",
    "sparse": "sparse features",
}


def describe_columns(schema: Schema) -> dict[str, str]:
    """What each column was taken for."""
    zone = schema.config.timezone
    features = {c.name: f"{c.clock} in {zone}" if c.clock else _taken_for(c) for c in schema.columns}
    idle = {c.name: "unused: the log is too short for it to go round" for c in schema.columns if c.idle}
    return schema.unused | features | idle


def _taken_for(column: Column) -> str:
    if column.derivation:
        return (OF_MATCHES | OF_VECTORS)[column.derivation].format(*column.sources)
    return f"vector of {column.length} numbers" if column.length else _KINDS.get(column.kind, column.kind)


def describe(model: ClickModel | ClassModel) -> dict[str, Any]:
    description: dict[str, Any] = {
        "label": model.config.label,
        "recipe": model.config.recipe,
        "learner": model.config.learner,
        "rows": model.rows,
        "files": [file.name for file in model.files],
        "snapshot": not model.learns,
        "columns": describe_columns(model.schema),
        "held_out": model.held_out,
        "kept_together": model.grouping.description,
        "config": model.config,
    }
    if isinstance(model, ClassModel):
        description |= {"recipe": "online", "classes": len(model.classes)}
    else:
        description |= _click_model(model)
    return dict(msgspec.to_builtins(description))


def _click_model(model: ClickModel) -> dict[str, Any]:
    names = [column.name for column in model.schema.key_columns]
    treatments, design, history = model.treatments, model.design, model.history
    tables = {"click_rates": treatments and treatments.rates.table, "history": history and history.table}
    static = design.variables(model.schema, model.variables(model.steady)) if design else []
    scored = zip(static, design.p_values.tolist() if design else (), strict=True)
    moving = ((variable, None) for variable in history.variables(model.schema)) if history and treatments else ()
    kept = set(design.kept(prune=True).tolist()) if design else set()
    return {
        "click_rate": model.background,
        "heads": {name: _head(head) for name, head in zip(("steady", "fresh"), model.heads, strict=False)},
        "crosses": [
            [names[n] for n in cross] for cross in (treatments.crosses if treatments else ()) if len(cross) > 1
        ],
        "positions": model.position_bias
        and dict(
            zip(map("{:g}".format, model.position_bias.positions), model.position_bias.terms.tolist(), strict=True)
        ),
        "importance": importance(model),
        "variables": [
            {
                "name": variable.name,
                "group": "historical" if is_historical(model, variable) else "contextual",
                "p_value": p_value,
                "kept": p_value is None or index in kept,
            }
            for index, (variable, p_value) in enumerate((*scored, *moving))
        ],
        "tables": {name: _table(table) for name, table in tables.items() if table},
    }


def _head(head: Head) -> dict[str, Any]:
    return {
        "trees": len(head.forest or ()),
        "leaves": len(head.forest.trees.value) if head.forest else 0,
        "members": {_name(member.layer): member.weight for member in head.members},
        "learner": head.last and _name(head.last),
        "rate": head.last and float(head.last.learner.rates[0]),
    }


def _name(layer: Layer[Any]) -> str:
    return str(layer.learner.__struct_config__.tag)


def _table(table: RateTable) -> dict[str, Any]:
    return {
        "keys": table.used,
        "slots": len(table.slots),
        "megabytes": table.slots.nbytes / 2**20,
        "evicted": table.evicted,
    }

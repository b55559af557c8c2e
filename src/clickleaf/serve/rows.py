"""A request's rows as a batch. A null is a missing value, but an absent feature is an error."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from clickleaf.data.batch import Batch
from clickleaf.data.parsing.arrow import plain_columns
from clickleaf.data.parsing.chunk import Chunk, fold
from clickleaf.data.readers.frames import sharing_long_texts
from clickleaf.data.records import plain_batch
from clickleaf.data.schema import Schema
from clickleaf.runtime.errors import InputError, shown

DEEPEST, MOST_ENTRIES = 4, 5_000_000
_ABSENT = object()


def batch_of(schema: Schema, rows: Sequence[Mapping[str, Any]], shared: Mapping[str, Any], what: str) -> Batch:
    """A row's own value stands before the one in `shared`."""
    if schema.bag_columns or schema.vector_rows:
        _require_bounded(schema, len(rows), _respelled(schema, shared), what)
    if batch := plain_batch(schema, rows, shared):
        return batch
    context = _respelled(schema, shared)
    whole_rows = (_merged(context, _respelled(schema, row)) for row in rows)
    features = [features_of(schema, row, f"{what}[{n}]") for n, row in enumerate(whole_rows)]
    try:
        columns = plain_columns({name: sharing_long_texts([row[name] for row in features]) for name in features[0]})
        return schema.batch(Chunk(what, len(rows), columns, lambda row: f"{what}[{row}]"), labelled=False)
    except (UnicodeError, NotImplementedError) as error:
        raise InputError(f"{what}: {error}") from None


def _require_bounded(schema: Schema, rows: int, context: Mapping[str, Any], what: str) -> None:
    lists = (*(column.name for column in schema.bag_columns), *schema.vector_rows)
    if (entries := rows * sum(_entries(context.get(name)) for name in lists)) > MOST_ENTRIES:
        raise InputError(
            f"The context's lists and words, times the {what}, are {entries:,}. The limit is {MOST_ENTRIES:,}."
        )


def _entries(value: Any) -> int:
    """Text counts as a word for every few letters."""
    return len(value) if isinstance(value, list) else len(value) // 6 if isinstance(value, str) else 0


def in_context(schema: Schema, shared: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's value stands first, however the two spell its name."""
    return _merged(_respelled(schema, shared), _respelled(schema, row))


def _respelled(schema: Schema, row: Mapping[str, Any]) -> dict[str, Any]:
    return {schema.own_name(name): value for name, value in row.items()}


def _merged(shared: Mapping[str, Any], row: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Nested objects are merged too, so that a candidate's does not hide all of the context's."""
    both = [
        name for name in row if isinstance(row[name], dict) and isinstance(shared.get(name), dict) and depth < DEEPEST
    ]
    return {**shared, **row} | {name: _merged(shared[name], row[name], depth + 1) for name in both}


def features_of(schema: Schema, row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The model's columns, under their own names."""
    config = schema.config
    names = [*schema.own_fields, *filter(None, (config.time, config.position))]
    found = {name: row.get(name, _ABSENT) for name in names}
    spelled = _flat(row, where) if _ABSENT in found.values() else {}
    for name, value in found.items():
        if value is _ABSENT:
            value = next((spelled[key] for key in map(fold, schema.spellings(name)) if key in spelled), _ABSENT)
        if value is _ABSENT and any(v is None and fold(name).startswith(f"{key}.") for key, v in spelled.items()):
            value = None
        if value is _ABSENT and name not in config.optional and name != config.position:
            near = get_close_matches(name, [key for key in row if key not in found], n=1)
            hint = f"Is it misspelt as {shown(near[0])}?" if near else ""
            raise InputError(f"{where} lacks {name!r}. Send null for a missing value. {hint}".rstrip())
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(v, list | dict) for v in value)):
            raise InputError(f"{where}: {name!r} is nested. Send a plain value, or a list of them.")
        found[name] = None if value is _ABSENT else value
    return found


def _flat(row: Mapping[str, Any], where: str, depth: int = 0) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if not isinstance(value, dict):
            flat[fold(name)] = value
        elif depth == DEEPEST:
            raise InputError(f"{where}: {name!r} is nested over {DEEPEST} deep, which is the limit.")
        else:
            flat |= {f"{fold(name)}.{inner}": v for inner, v in _flat(value, where, depth + 1).items()}
    return flat

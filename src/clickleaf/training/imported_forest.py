"""Matching a forest from elsewhere to a log's columns."""

from clickleaf.data.parsing.chunk import fold
from clickleaf.data.schema import Schema
from clickleaf.model.head import Head
from clickleaf.runtime.errors import InputError, suggest
from clickleaf.trees.forest import Forest
from clickleaf.trees.importers import import_file


def imported_head(schema: Schema, path: str) -> Head:
    """A forest from elsewhere takes the log's numbers by name, or in order if it has no names."""
    trees = import_file(path)
    if trees.recodes_categories:
        raise InputError(f"{path} was trained on a frame's own category codes, which a log lacks. Train it on numbers.")
    numbers = [column.name for column in schema.number_columns if not column.clock]
    places = {fold(name).replace(" ", "_"): place for place, name in enumerate(numbers)}
    if not trees.names and len(numbers) != trees.features:
        raise InputError(
            f"{path} takes {trees.features} unnamed features, and the log has {len(numbers)} numeric columns. "
            "Use --ignore and --numeric to make them agree."
        )
    for name in trees.names:
        if fold(name).replace(" ", "_") not in places:
            raise InputError(f"{path} needs the numeric column {name!r}. {suggest(name, numbers)} (See --numeric.)")
    taken = [places[fold(name).replace(" ", "_")] for name in trees.names] or list(range(len(numbers)))
    return Head(0.0, Forest(trees), trees.sigmoid or 1.0, taken)

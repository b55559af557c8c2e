"""Matching a forest from elsewhere to a log's columns."""

from clickleaf.data.parsing.chunk import fold
from clickleaf.data.parsing.labels import label_keys
from clickleaf.data.schema import Schema
from clickleaf.model.head import CategoryCodes, Head
from clickleaf.runtime.errors import InputError, suggest
from clickleaf.trees.forest import Forest
from clickleaf.trees.importers import import_file


def imported_head(schema: Schema, path: str) -> Head:
    """A forest from elsewhere takes the log's columns by name, or its numbers in order if it has no names."""
    trees = import_file(path)
    if trees.recodes_categories and not (trees.category_features and trees.names):
        raise InputError(
            f"{path} does not say which of its columns its categories belong to. Train it on a frame with named "
            "columns, of which just those of the type `category` are categorical, and none of them ordered."
        )
    numbers = [column.number_name for column in schema.number_columns if not column.is_derived]
    if not trees.names and len(numbers) != trees.features:
        raise InputError(
            f"{path} takes {trees.features} unnamed features, and the log has {len(numbers)} numeric columns. "
            "Use --ignore and --numeric to make them agree."
        )

    def place(name: str, present: list[str], kind: str) -> int:
        places = {fold(own).replace(" ", "_"): place for place, own in enumerate(present)}
        if (found := places.get(fold(name).replace(" ", "_"))) is None:
            raise InputError(f"{path} needs the {kind} column {name!r}. {suggest(name, present)} (See --{kind}.)")
        return found

    codes = []
    for feature, categories in zip(trees.category_features, trees.categories, strict=False):
        column = place(trees.names[feature], [column.name for column in schema.key_columns], "categorical")
        keys = label_keys(list(map(str, categories)), schema.key_seeds[column])
        if len(set(keys.tolist())) < len(keys):
            raise InputError(f"{path} tells apart values of {trees.names[feature]!r} that are one value in the log.")
        codes.append(CategoryCodes(feature, column, keys))
    named = [name for feature, name in enumerate(trees.names) if feature not in trees.category_features]
    taken = [place(name, numbers, "numeric") for name in named] if trees.names else list(range(len(numbers)))
    return Head(0.0, Forest(trees), trees.sigmoid or 1.0, taken, forest_codes=codes)

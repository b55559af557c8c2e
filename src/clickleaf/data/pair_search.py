"""Finding the columns to derive numbers from: a list with a category that shares its values, and two like vectors."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from clickleaf.config.training import Config
from clickleaf.data.derived import OF_MATCHES, OF_VECTORS, Derivation
from clickleaf.data.hashing import key_of, seed_of, with_rules
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells, fold
from clickleaf.data.parsing.lists import as_sequences, split_lists
from clickleaf.data.schema import Column, Kind
from clickleaf.runtime.arrays import F64, U64
from clickleaf.runtime.errors import InputError, suggest

Sample = Callable[[str], list[Cells]]
Pair = tuple[Column, Column]

_SEED = with_rules(seed_of(""), True, False)
_LEAST_SHARED_ROWS = 5
_MOST_FOR_A_LIST, _MOST_PAIRS = 3, 12


def derived_columns(config: Config, columns: list[Column], sample: Sample) -> list[Column]:
    matches = _found_matches(columns, sample) if config.matches is None else _named_matches(config, columns)
    vectors = [(a, b) for a, b in combinations([c for c in columns if c.length], 2) if a.length == b.length]
    derived = [
        _derived(how, a.name, b.name)
        for pairs, derivations in ((matches, OF_MATCHES), (vectors[:_MOST_PAIRS], OF_VECTORS))
        for a, b in pairs
        for how in derivations
    ]
    if taken := {fold(column.name) for column in derived} & {fold(column.name) for column in columns}:
        raise InputError(f"Column {taken.pop()!r} has the name of a derived column. Rename it.")
    return derived


def _derived(how: Derivation, left: str, right: str) -> Column:
    kind: Kind = "integer" if how == "has" else "number"
    return Column(f"{left}~{right}.{how}", kind, derivation=how, sources=(left, right))


def _named_matches(config: Config, columns: list[Column]) -> list[Pair]:
    known = {fold(column.name): column for column in columns}

    def pair_of(names: tuple[str, ...]) -> Pair:
        for name in (name for name in names if fold(name) not in known):
            raise InputError(f"`matches` names {name!r}, which is no feature. {suggest(name, known)}")
        listed, category = sorted((known[fold(name)] for name in names), key=lambda c: c.kind not in ("set", "text"))
        if listed.kind not in ("set", "text") or category.kind not in ("category", "integer"):
            raise InputError(
                f"A match needs a list and a category, and {names[0]!r} and {names[1]!r} are not those. "
                "Name text that holds lists with --sets, and a category with --categorical."
            )
        return listed, category

    return list(dict.fromkeys(map(pair_of, config.matches or ())))


def _found_matches(columns: list[Column], sample: Sample) -> list[Pair]:
    """Small whole numbers are shared by chance, so a list keeps only the categories that are nearly its likest."""
    lists = [column for column in columns if column.kind == "set"]
    categories = {
        column: _counted([read_keys(cells, _SEED) for cells in sample(column.name)])
        for column in columns
        if lists and column.kind in ("category", "integer")
    }

    def likest(listed: Column) -> Iterator[tuple[float, Pair]]:
        parts = (split_lists(cells, spaced=listed.spaced) for cells in sample(listed.name))
        entries = _counted([as_sequences(*part, _SEED, 0).keys for part in parts])
        overlaps = {category: _overlap(entries, values) for category, values in categories.items()}
        for category in sorted(overlaps, key=lambda category: -overlaps[category])[:_MOST_FOR_A_LIST]:
            if overlaps[category] > max(overlaps.values()) / 2:
                yield overlaps[category], (listed, category)

    found = sorted((scored for listed in lists for scored in likest(listed)), key=lambda scored: -scored[0])
    return [pair for _, pair in found[:_MOST_PAIRS]]


def _counted(parts: list[U64]) -> tuple[U64, F64]:
    keys = np.concatenate([np.empty(0, np.uint64), *parts])
    distinct, counts = np.unique(keys[keys != key_of(_SEED, "")], return_counts=True)
    return distinct, counts.astype(np.float64)


def _overlap(entries: tuple[U64, F64], values: tuple[U64, F64]) -> float:
    """Bhattacharyya's coefficient of the two distributions, or 0 if they share too little to tell."""
    shared, among_entries, among_values = np.intersect1d(entries[0], values[0], True, return_indices=True)
    rows = values[1][among_values]
    if len(shared) < 2 or rows.sum() < _LEAST_SHARED_ROWS:
        return 0.0
    return float(np.sqrt(entries[1][among_entries] * rows / (entries[1].sum() * values[1].sum())).sum())

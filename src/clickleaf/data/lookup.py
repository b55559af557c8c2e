"""Side tables, whose columns a row gets by its key."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from clickleaf.config.training import Config, table_and_key
from clickleaf.data.keyed_table import KeyedTable, side_table
from clickleaf.data.parsing.chunk import fold
from clickleaf.runtime.errors import InputError


class TableColumn(NamedTuple):
    table: KeyedTable
    name: str


def side_tables(config: Config) -> list[KeyedTable]:
    try:
        return [side_table(*table_and_key(named)) for named in config.lookup]
    except InputError as error:
        raise InputError(f"A table of --lookup cannot be used. {error}") from None


def table_columns(tables: Iterable[KeyedTable], own: Collection[str]) -> dict[str, TableColumn]:
    """The tables' columns, by the names that rows get them under.

    One is called `KEY.NAME` if an earlier table has its name, or if that is among a row's `own` folded names.
    """
    found: dict[str, TableColumn] = {}
    for table in tables:
        taken = {*own, *map(fold, found)}
        for name in (name for name in table.chunk.columns if name != table.ids.name):
            found.setdefault(f"{table.key}.{name}" if fold(name) in taken else name, TableColumn(table, name))
    return found

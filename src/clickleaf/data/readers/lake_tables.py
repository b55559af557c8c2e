"""Delta, Iceberg and Hudi tables. Their folders keep replaced files, and only a log says which are live."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from clickleaf.runtime import stores
from clickleaf.runtime.errors import InputError

_EXPORT = "Export its rows as plain Parquet, or load them into a frame."


def live_files(files: list[str]) -> list[str]:
    """Those that are in no table, or that their Delta table still holds."""
    live_in: Callable[[str], set[str] | None] = cache(_live_in)

    def is_live(file: str) -> bool:
        folders = stores.folders_above(file)
        live = next((found for found in map(live_in, folders) if found is not None), None)
        return live is None or (file if stores.is_url(file) else str(Path(file).resolve())) in live

    return [file for file in files if ".parquet" not in file or is_live(file)]


def _refuse_other_tables(folder: str) -> None:
    metadata = stores.below(folder, "metadata")
    if stores.is_folder(stores.below(folder, ".hoodie")):
        raise InputError(f"{folder} is a Hudi table, whose folder also holds replaced rows. {_EXPORT}")
    if stores.is_folder(metadata) and any(".metadata.json" in name for name in _files_in(metadata)):
        raise InputError(f"{folder} is an Iceberg table, whose folder also holds replaced rows. {_EXPORT}")


def _files_in(folder: str) -> dict[str, str]:
    if stores.is_url(folder):
        return stores.listing(folder)
    return {str(path.relative_to(folder)): str(path) for path in Path(folder).rglob("*") if path.is_file()}


def _live_in(folder: str) -> set[str] | None:
    """None if the folder is no table."""
    _refuse_other_tables(folder)
    if not stores.is_folder(log := stores.below(folder, "_delta_log")):
        return None
    if not stores.is_url(folder):
        return {stores.below(folder, name) for name in _delta_files(folder, folder)}
    # The log is copied, so that only Arrow's client needs the store's keys.
    with tempfile.TemporaryDirectory(prefix="clickleaf-") as copy:
        for name, url in _files_in(log).items():
            (path := Path(copy, "_delta_log", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stores.first_bytes(url, -1))
        return {stores.below(folder, name) for name in _delta_files(copy, folder)}


def _delta_files(folder: str, named: str) -> list[str]:
    """By their paths within the table."""
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise InputError(f"{named} is a Delta table. To read it: pip install 'clickleaf[delta]'") from None
    try:
        table = DeltaTable(folder)
        metadata, features = table.metadata(), table.protocol().reader_features or []
        names = list(map(unquote, table.get_add_actions().column("path").to_pylist()))
        deletes = "deletionVectors" in features and any(batch.num_rows for batch in table.deletion_vectors())
    except (DeltaError, OSError) as error:
        raise InputError(f"Cannot read the Delta table {named}: {error}") from None
    problems = {
        "deletion vectors": deletes,
        "column mapping": metadata.configuration.get("delta.columnMapping.mode", "none") != "none",
        "files outside its folder": any(stores.is_url(name) or name.startswith("/") for name in names),
        "partitions that its folders do not name": any(n.count("=") < len(metadata.partition_columns) for n in names),
    }
    if problem := next((problem for problem, found in problems.items() if found), None):
        raise InputError(f"The Delta table {named} has {problem}, so its files alone would be misread. {_EXPORT}")
    return names

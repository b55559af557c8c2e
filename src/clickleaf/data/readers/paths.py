"""DATA as a list of files, each with a fingerprint."""

import glob
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import xxhash

from clickleaf.data.readers.lake_tables import live_files
from clickleaf.runtime import stores
from clickleaf.runtime.errors import InputError, without_secrets
from clickleaf.runtime.files import PathLike

STDIN = "-"
_MARKER = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|delta_log|(started|committed)_.*)"
    r"|.*(\.crc|\.metadata|-manifest\.csv|_\$folder\$)"
)
_PROBES, _PROBE_BYTES = 128, 1 << 16


def name_of(path: str) -> str:
    return Path(without_secrets(path)).name


def named_folders(path: str) -> list[str]:
    """The `name=value` folders above a file."""
    return [part for part in Path(without_secrets(path)).parent.parts if "=" in part]


def folder_values(path: str) -> dict[str, str]:
    folders = (part.partition("=") for part in named_folders(path))
    return {name: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for name, _, value in folders if name}


def compression_of(path: str) -> str | None:
    return {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2"}.get(name_of(path).rpartition(".")[2].lower())


def extension_of(path: str) -> str:
    name = name_of(path)
    return (name.rpartition(".")[0] if compression_of(name) else name).rpartition(".")[2].lower()


def expand(patterns: Iterable[PathLike]) -> list[str]:
    """Files in the order given. Within a folder or glob, `day_2` comes before `day_10`."""
    given = list(map(os.path.expanduser, patterns))
    found: dict[str, str] = {}
    for pattern in given:
        if len(given) > 1 and _MARKER.fullmatch(name_of(pattern)):  # a shell's `out/*` brings them along
            continue
        files = _stored_files(pattern) if stores.is_url(pattern) else _local_files(pattern)
        if not files:
            raise InputError(f"{pattern}: no such file, or no data files in it.")
        for file in sorted(files, key=_natural_order):
            found.setdefault(os.path.realpath(file), file)
    files = list(found.values())
    if files != given[:1] and not (files := live_files(_committed(files))):
        raise InputError(f"{given[0]} has no live data files.")
    return files


def _committed(files: list[str]) -> list[str]:
    """Databricks writes a job's files in place, and marks its start and its end beside them."""

    @cache
    def is_unfinished(folder: str, job: str) -> bool:
        started, committed = (
            stores.is_file(stores.below(folder, f"_{mark}_{job}")) for mark in ("started", "committed")
        )
        return started and not committed

    jobs = (re.search(r"-tid-(\d+)-", name_of(file)) for file in files)
    pairs = zip(files, jobs, strict=True)
    return [file for file, job in pairs if not job or not is_unfinished(stores.folders_above(file)[0], job[1])]


def _local_files(pattern: str) -> list[str]:
    matches = [pattern]
    if pattern != STDIN and not Path(pattern).exists():
        parts = Path(pattern).parts
        fixed = next((n for n, part in enumerate(parts) if glob.escape(part) != part), 0)
        matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
        if not any(part[0] in "._" for part in parts[fixed:]):
            matches = [match for match in matches if _is_log(Path(*Path(match).parts[fixed:]))]
    return [file for match in matches for file in (_logs_in(Path(match)) if Path(match).is_dir() else [match])]


def _logs_in(folder: Path) -> list[str]:
    return [str(path) for path in folder.rglob("*") if path.is_file() and _is_log(path.relative_to(folder))]


def _stored_files(address: str) -> list[str]:
    if stores.is_file(address):
        return [address]
    return [url for name, url in stores.listing(address).items() if _is_log(Path(name))]


def _is_log(path: Path) -> bool:
    """A job's markers, hidden files and a README beside the logs are no logs. A partition's name may start with `_`."""
    hidden = any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in path.parts)
    return (
        not hidden
        and not _MARKER.fullmatch(path.name)
        and not re.match(r"readme|licen[sc]e|.*\.md$", path.name.lower())
    )


def _natural_order(path: str) -> list[str]:
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def is_replayable(path: str) -> bool:
    return path != STDIN and (stores.is_url(path) or Path(path).is_file())


def fingerprint(path: str, as_named: str = "") -> str:
    """Tells files apart by content, whatever their names. Past 8 MB it reads evenly spaced parts."""
    size = stores.size_of(path)
    digest = xxhash.xxh3_128(str(size).encode())
    with stores.open_bytes(path) as file:
        if size <= _PROBES * _PROBE_BYTES:
            digest.update(file.read())
        else:
            for probe in range(_PROBES):
                file.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1))
                digest.update(file.read(_PROBE_BYTES))
    digest.update("/".join(named_folders(as_named)).encode())
    return digest.hexdigest()

"""DATA as a list of files, each with its format and a fingerprint."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

import xxhash

from clickleaf.config import Format
from clickleaf.errors import InputError
from clickleaf.files import PathLike

STDIN = "-"
_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("libsvm", "svm"), "libsvm"),
    **dict.fromkeys(("libffm", "ffm"), "libffm"),
    "vw": "vw",
}
_PROBES, _PROBE_BYTES = 128, 1 << 16


def compression_of(path: str) -> str | None:
    return {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2"}.get(path.rpartition(".")[2].lower())


def _extension(path: str) -> str:
    return (path.rpartition(".")[0] if compression_of(path) else path).rpartition(".")[2].lower()


def format_of(path: str, stated: Format | None) -> Format:
    """The extension decides where it can. `.csv` and `.tsv` also hold the other text formats."""
    named = _FORMATS.get(_extension(path))
    if _extension(path) in ("xlsx", "xls", "ods", "zip"):
        raise InputError(f"Cannot read {path}. Save it as CSV or Parquet, or compress it with gzip or zstd.")
    if named == "csv" and stated not in (None, "parquet", "jsonl"):
        return stated or named
    return named or stated or "csv"


def expand(patterns: Iterable[PathLike]) -> list[str]:
    """Files in the order given. Within a folder or glob, `day_2` comes before `day_10`."""
    found: dict[str, str] = {}
    for given in patterns:
        pattern = os.path.expanduser(given)  # noqa: PTH111
        if pattern == STDIN or Path(pattern).exists():
            matches = [pattern]
        else:
            matches = glob.glob(pattern, recursive=True)  # noqa: PTH207
        files = [file for match in matches for file in (_logs_in(match) if Path(match).is_dir() else [match])]
        if not files:
            raise InputError(f"{pattern}: no such file, or no data files in it.")
        for file in sorted(files, key=_natural_order):
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _logs_in(folder: str) -> list[str]:
    """Spark's `_SUCCESS`, hidden files and a README beside the logs are no logs."""
    files = [
        str(path)
        for path in Path(folder).rglob("*")
        if path.is_file() and not any(part[0] in "._" for part in path.relative_to(folder).parts)
    ]
    return [file for file in files if not re.match(r"readme|licen[sc]e|.*\.md$", Path(file).name.lower())]


def _natural_order(path: str) -> list[str]:
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def is_replayable(path: str) -> bool:
    return path != STDIN and Path(path).is_file()


def fingerprint(path: str) -> str:
    """Tells files apart by content, whatever their names. Past 8 MB it reads evenly spaced parts."""
    size = Path(path).stat().st_size
    digest = xxhash.xxh3_128(str(size).encode())
    with Path(path).open("rb") as file:
        if size <= _PROBES * _PROBE_BYTES:
            digest.update(file.read())
        else:
            for probe in range(_PROBES):
                file.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1))
                digest.update(file.read(_PROBE_BYTES))
    partitions = [part for part in Path(path).parent.parts if "=" in part]
    digest.update("/".join(partitions).encode())
    return digest.hexdigest()

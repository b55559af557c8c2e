"""Files at `s3://` and other URLs, through PyArrow's file systems. Local paths pass through."""

import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote

lazy import pyarrow as pa
lazy from pyarrow import fs

from clickleaf.runtime.errors import InputError, without_secrets

_URL = re.compile(r"(?P<home>[a-z][a-z0-9+]+://[^/?]*)(?P<path>[^?]*)(?P<settings>.*)", re.DOTALL)


def is_url(address: object) -> bool:
    return _URL.fullmatch(str(address)) is not None


def locate(address: str) -> tuple[Any, str]:
    """The file system, and the path within it. As in other S3 tools, a URL's path is taken letter for letter."""
    url = _URL.fullmatch(address)
    try:
        system, path = fs.FileSystem.from_uri(
            url["home"] + quote(url["path"], "/@") + url["settings"] if url else Path(address).absolute()
        )
    except (pa.ArrowException, OSError) as error:
        # Arrow's words may repeat a key that the URL holds.
        cause = "Put its keys in the environment, or percent-encode them." if "@" in address else error
        raise InputError(f"Cannot use {address}: {cause}") from None
    return system, path.rstrip("/")


def is_file(address: str) -> bool:
    if not is_url(address):
        return Path(address).is_file()
    system, path = locate(address)
    return bool(system.get_file_info(path).is_file)


def is_folder(address: str) -> bool:
    if not is_url(address):
        return Path(address).is_dir()
    system, path = locate(address)
    return bool(system.get_file_info(path).type.name == "Directory")


def folders_above(address: str) -> list[str]:
    """From the nearest."""
    if not (url := _URL.fullmatch(address)):
        return list(map(str, Path(address).resolve().parents))
    return [url["home"] + str(folder).rstrip("/") + url["settings"] for folder in PurePosixPath(url["path"]).parents]


def below(folder: str, name: str) -> str:
    url = _URL.fullmatch(folder)
    return f"{url['home']}{url['path']}/{name}{url['settings']}" if url else str(Path(folder, name))


def first_bytes(address: str, count: int) -> bytes:
    with open_bytes(address) as file:
        return file.read(count)


def size_of(address: str) -> int:
    with open_bytes(address) as file:
        return file.seek(0, io.SEEK_END)


def open_bytes(address: str) -> IO[bytes]:
    if not is_url(address):
        return Path(address).open("rb")
    system, path = locate(address)
    return io.BufferedReader(system.open_input_file(path), 1 << 16)


def listing(address: str) -> dict[str, str]:
    """The URLs of the files in a folder or glob, by their paths from the last folder that it names in full."""
    url = _URL.fullmatch(address)
    assert url
    folder = url["path"].partition("*")[0].rpartition("/")[0] if "*" in url["path"] else url["path"].rstrip("/")
    glob = re.escape(url["path"][len(folder) + 1 :].rstrip("/") or "*")
    wanted = re.compile(glob.replace(r"\*\*/", "(.*/)?").replace(r"\*", "[^/]*") + "(/.*)?")
    system, root = locate(url["home"] + folder + url["settings"])
    found = system.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
    names = (info.path[len(root) + 1 :] for info in found if info.is_file)
    return {name: f"{url['home']}{folder}/{name}{url['settings']}" for name in names if wanted.fullmatch(name)}


@contextmanager
def stand_in(address: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="clickleaf-") as folder:
        yield Path(folder, Path(without_secrets(address)).name)


@contextmanager
def local_copy(address: str) -> Iterator[Path]:
    if not is_url(address):
        yield Path(address)
        return
    system, path = locate(address)
    with stand_in(address) as copy:
        fs.copy_files(path, str(copy), source_filesystem=system)
        yield copy


def upload(file: Path, address: str) -> None:
    """An object store shows an object only once it is whole."""
    system, path = locate(address)
    fs.copy_files(str(file), path, destination_filesystem=system)

"""Writing a file so that readers see the old one or the whole new one."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import IO, Any
lazy import fcntl

from clickleaf.runtime import stores
from clickleaf.runtime.errors import InputError, without_secrets

PathLike = str | os.PathLike[str]
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
TEMPORARY = re.compile(r"\.[0-9a-f]{12}\..+|\.tmp[A-Za-z0-9]{6}")
"""The names that `replacing` and safetensors leave behind when they are killed."""


def check_output(path: PathLike, inputs: Iterable[str] = ()) -> None:
    """Fail before long work, not after it."""
    if stores.is_url(path):
        return _check_url(str(path), inputs)
    target = Path(path)
    if target.is_file() and any(Path(file).exists() and target.samefile(file) for file in inputs):
        raise InputError(f"{target} is also an input, which writing would destroy. Name another file.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file to write.")
    if not target.exists() and not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {target}: the folder {target.parent} is absent or read-only.")
    return None


def _check_url(address: str, inputs: Iterable[str]) -> None:
    if without_secrets(address) in map(without_secrets, inputs):
        raise InputError(f"{address} is also an input, which writing would destroy. Name another file.")
    system, path = stores.locate(address)
    if system.get_file_info(path.partition("/")[0] or "/").type.name != "Directory":
        raise InputError(f"Cannot write {address}: there is no such bucket.")


@contextmanager
def replacing(path: PathLike, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds. `private` is for its owner."""
    check_output(path)
    if stores.is_url(path):
        with stores.stand_in(str(path)) as temporary:
            yield temporary
            stores.upload(temporary, str(path))
        return
    if Path(path).exists() and not Path(path).is_file():  # a pipe or device cannot be replaced
        yield Path(path)
        return
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.{target.name}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if private or target.exists():
            temporary.chmod(PRIVATE_FILE if private else target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def absolute(path: PathLike) -> str:
    """As another process would have to name it."""
    return str(path if stores.is_url(path) else Path(path).absolute())


def open_private(path: PathLike, flags: int) -> int:
    """An `opener` for files that only their owner may read."""
    return os.open(path, flags, PRIVATE_FILE)


def try_lock(file: IO[Any] | int) -> bool:
    """The system lets go of the lock when the file is closed, however the process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def make_private(folder: Path) -> None:
    """With any that are missing above it."""
    for path in reversed([folder, *takewhile(lambda parent: not parent.exists(), folder.parents)]):
        path.mkdir(PRIVATE_FOLDER, exist_ok=True)

"""Writing a file so that readers see the old one or the whole new one."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from clickleaf.errors import InputError

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[str] = ()) -> None:
    """Fail before long work, not after it."""
    target = Path(path)
    if target.is_file() and any(Path(file).exists() and target.samefile(file) for file in inputs):
        raise InputError(f"{target} is also an input, which writing would destroy. Name another file.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file to write.")
    if not target.exists() and not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {target}: the folder {target.parent} is absent or read-only.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    check_output(path)
    if Path(path).exists() and not Path(path).is_file():  # a pipe or device cannot be replaced
        yield Path(path)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}.{target.name}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)

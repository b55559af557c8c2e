"""The decorator for Numba kernels: compiled on first use, cached on disk, run without the GIL."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event
from numba.core.runtime import rtsys

from clickleaf.runtime import progress

Function = TypeVar("Function", bound=Callable[..., Any])

# Everything in fastmath but the assumption that NaN and infinity do not occur.
_REORDERING = {"reassoc", "contract", "arcp", "nsz", "afn"}


def kernel(*, reorder: bool = False, allocates: bool = False) -> Callable[[Function], Function]:
    """`reorder` lets float sums vectorise. Kernels that do not allocate skip reference counting."""

    def compile_lazily(function: Function) -> Function:
        compiled = numba.njit(
            function,
            nogil=True,
            error_model="numpy",
            fastmath=_REORDERING if reorder else False,
            forceinline=not allocates,
            _nrt=allocates,
        )
        folder = _cache_folder(function.__module__)
        if folder and not numba.config.DISABLE_JIT:
            users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
            compiled._cache = _QuickCache(function)
            numba.config.CACHE_DIR = users_folder
        return cast(Function, compiled)

    return compile_lazily


class _QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's own starts its whole compiler before it loads a kernel, which was a third of a short command."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        return self._load_overload(signature, context)


@functools.cache
def _cache_folder(module: str) -> Path | None:
    """Numba's cache overlooks changed callees and constants in other files, and the bounds flag; this name does not."""
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    digest = hashlib.sha256(sources_digest(module) + str(numba.config.BOUNDSCHECK).encode()).hexdigest()
    try:
        folder = Path(home).expanduser() / "clickleaf" / f"{module}-{digest[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


@functools.cache
def _source_and_imports(module: str) -> tuple[bytes, list[str]]:
    """A digest of a module of ours, and the names of all that it imports from others, whether modules or not."""
    stem = Path(__file__).parents[2].joinpath(*module.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    source = path.read_text(encoding="utf-8") if path.exists() else ""
    found = re.findall(r"^from (clickleaf[\w.]*) import (\([^)]*\)|.*)", source, re.MULTILINE)
    members = (f"{home}.{name}" for home, names in found for name in re.findall(r"\b[a-z_]+\b", names))
    return hashlib.sha256(source.encode()).digest(), [*(home for home, _ in found), *filter(sys.modules.get, members)]


def sources_digest(module: str) -> bytes:
    """Of a module and all that it imports, however indirectly: a kernel may freeze a constant from any of them."""
    reached, unread = {module}, [module]
    while unread:
        new = set(_source_and_imports(unread.pop())[1]) - reached
        reached, unread = reached | new, [*unread, *new]
    return b"".join(_source_and_imports(name)[0] for name in sorted(reached))


class _CompilationBar(event.Listener):  # type: ignore[misc]
    """Says why the first run is slow. Numba's compiler lock keeps these calls nested."""

    def __init__(self) -> None:
        self.open_bars: list[ExitStack] = []

    def on_start(self, started: Any) -> None:
        bar = ExitStack()
        if not self.open_bars and started.data["dispatcher"].__module__.startswith("clickleaf"):
            bar.enter_context(progress.task("Compiling, on the first run only"))
        self.open_bars.append(bar)

    def on_end(self, ended: Any) -> None:
        self.open_bars.pop().close()


event.register("numba:compile", _CompilationBar())

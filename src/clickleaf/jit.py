"""The decorator for Numba kernels: compiled on first use, cached on disk, run without the GIL."""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event
from numba.core.runtime import rtsys

from clickleaf import progress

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
    """Numba's cache overlooks changed callees in other files and the bounds flag; this name does not."""
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    digest = hashlib.sha256(f"{_kernel_sources(module)}{numba.config.BOUNDSCHECK}".encode()).hexdigest()
    try:
        folder = Path(home).expanduser() / "clickleaf" / f"{module}-{digest[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


@functools.cache
def _kernel_sources(module: str) -> str:
    """A module's source, with that of the compiled code which it imports."""
    path = Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text(encoding="utf-8") if path.exists() else ""
    if "@kernel" not in source and "import numba" not in source:
        return ""
    imported = re.findall(r"^from (clickleaf\.[\w.]+) import", source, re.MULTILINE)
    return source + "".join(map(_kernel_sources, imported))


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

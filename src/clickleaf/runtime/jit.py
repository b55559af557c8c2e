"""The decorator for Numba kernels: compiled on first use, cached on disk, run without the GIL."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, event, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from clickleaf.runtime import progress
from clickleaf.runtime.callees import Callee

# Everything in fastmath but the assumption that NaN and infinity do not occur.
_REORDERING = {"reassoc", "contract", "arcp", "nsz", "afn"}


def kernel[Function: Callable[..., Any]](
    *, reorder: bool = False, allocates: bool = False
) -> Callable[[Function], Function]:
    """`reorder` lets float sums vectorise. Kernels that do not allocate skip reference counting."""

    def compile_lazily(function: Function) -> Function:
        if numba.config.DISABLE_JIT:
            return function
        options = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": allocates}
        options |= {"fastmath": _REORDERING if reorder else False, "forceinline": not allocates}
        compiled = _Kernel(function, targetoptions=options)
        if _cache_folder(function.__module__):
            compiled._cache = _Cache(function)
        return cast(Function, compiled)

    return compile_lazily


class _Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    """Python calls this, and kernels call its `Callee`."""

    @functools.cached_property
    def _callee(self) -> Callee:
        return Callee(self.py_func, self.targetoptions)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_

    def compile(self, signature: Any) -> Any:
        """A process that needs what another is compiling waits for it, and then finds it in the cache."""
        with global_compiler_lock, ExitStack() as held:
            if folder := _cache_folder(self.__module__):
                with suppress(OSError, ImportError):
                    import fcntl

                    fcntl.flock(held.enter_context((folder / f"{self.__name__}.lock").open("w")), fcntl.LOCK_EX)
            return super().compile(signature)


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Numba's own refuse a folder that cannot be written, as an image's often cannot."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> _Locator:
        locator = cls(function, file)
        locator._cache_path = str(_cache_folder(function.__module__))
        return locator

    def get_source_stamp(self) -> int:
        """The folder's name has it."""
        return 0


class _Store(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = [_Locator]


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Store

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own starts its whole compiler first, which was a third of a short command."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def cache_home() -> Path:
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(home).expanduser() / "clickleaf"


def is_uncompiled(module: str) -> bool:
    """Whether the module has a cache that could be written, and nothing in it."""
    folder = _cache_folder(module)
    return bool(folder and os.access(folder, os.W_OK) and not any(folder.glob("*.nbi")))


@functools.cache
def _cache_folder(module: str) -> Path | None:
    """Numba's cache overlooks changed callees and constants in other files, and the bounds flag; this name does not."""
    digest = hashlib.sha256(sources_digest(module) + str(numba.config.BOUNDSCHECK).encode()).hexdigest()
    try:
        folder = cache_home() / f"{module}-{digest[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
    except OSError, RuntimeError:
        return None
    return folder if os.access(folder, os.R_OK | os.X_OK) else None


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

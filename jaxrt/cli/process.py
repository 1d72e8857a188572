"""Set a command's process up: its compile cache, memory and imports. The library changes nothing global."""

import ctypes
import gc
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..backends.cpu.processor import processor_digest
from ..backends.xla import COMMAND_ENVIRONMENT, DAMAGED_CACHE_ENTRY
from ..errors import quoted, warn

CACHE_VARIABLE = "JAXRT_CACHE"
_CACHE_BYTES = 1 << 30
_WORTH_CACHING_SECONDS = 0.2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def prepare_jax(*, compile_cache: bool = True) -> None:
    """Call before a model runs. What the user has set in the environment stands."""
    for name, value in COMMAND_ENVIRONMENT.items():
        os.environ.setdefault(name, value)

    _reuse_freed_memory()
    with _importing():
        import jax

        from ..runtime import disk_cache, runner  # noqa: F401

    if "JAX_COMPILATION_CACHE_DIR" in os.environ and compile_cache:
        return
    folder = _cache_folder() if compile_cache else None
    disk_cache.use_folder(folder)
    jax.config.update("jax_enable_compilation_cache", folder is not None)
    if folder is not None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_CACHING_SECONDS)
        _trim(folder)


def _reuse_freed_memory() -> None:
    """XLA allocates its scratch space for each call, and glibc would get fresh pages for it every time."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform == "linux" and not is_tuned and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


@contextmanager
def _importing() -> Iterator[None]:
    """Modules are no garbage, yet the collector would go through their objects again and again."""
    if "jax" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def drop_damaged_entries(warning: str) -> bool:
    """Whether `warning` is JAX's about a cache entry. JAX compiles instead, but never replaces the entry."""
    damaged = DAMAGED_CACHE_ENTRY.match(warning)
    if damaged and (folder := _cache_folder()):
        for entry in folder.glob(f"{damaged[1]}-*"):
            entry.unlink(missing_ok=True)
    return damaged is not None


def _cache_folder() -> Path | None:
    """Entries are machine code, so the folder must be the user's alone, and one per kind of processor."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen == "off":
        return None
    try:
        root = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrt")
        folder = root / f"compiled-{processor_digest()}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):  # no home, or a read-only one
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077):
        warn(f"compiling without a cache, because {quoted(folder)} is not private to you. Delete it.")
        return None
    return folder


def _trim(folder: Path) -> None:
    """Keep the newest entries. Another process may be trimming too."""
    with suppress(OSError):
        entries = [(path.stat(), path) for path in folder.iterdir()]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > _CACHE_BYTES:
                path.unlink()

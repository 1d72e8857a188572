"""Hidden files beside an output. Each has a lock that dies with its process, and so tells leftovers."""

import errno
import os
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_LOCK, _PARTIAL = ".jaxrt-lock", ".jaxrt-partial"
_LOCK_NAME = re.compile(rf"\..*\.[0-9a-f]{{8}}(-[0-9a-f]{{8}})?{re.escape(_LOCK)}", re.DOTALL)
_STALE_SECONDS = 3600
_NO_LINKS = getattr(os, "O_NOFOLLOW", 0)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A free name for a file or folder, which is removed at the end, or by `sweep` after a kill."""
    with ExitStack() as stack:
        while True:
            lock = target.with_name(f"{_stem(target)}-{secrets.token_hex(4)}{_LOCK}")
            with suppress(BlockingIOError):  # a sweep took it between its creation and its locking
                stack.enter_context(_holding(lock))
                break
        yield lock.with_suffix(_PARTIAL)


@contextmanager
def sole_writer(target: Path) -> Iterator[None]:
    """Raises BlockingIOError while another process or thread is in this block for the same target."""
    with _holding(target.with_name(_stem(target) + _LOCK)):
        yield


def locks_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(_LOCK) and _LOCK_NAME.fullmatch(name)]
    except OSError:
        return []


def sweep(target: Path, locks: list[str]) -> None:
    """Remove what killed processes have left in the target's folder, which has these `locks`.

    Some network file systems keep locks on one machine, or have none. So what is meant for another
    target must also have lain untouched for an hour.
    """
    for lock in map(target.with_name, locks):
        with suppress(OSError):
            if lock.name.startswith(_stem(target)) or _is_stale(lock):
                _remove_if_free(lock)


def _stem(target: Path) -> str:
    return f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}"


def _is_stale(lock: Path) -> bool:
    paths = filter(os.path.lexists, (lock, lock.with_suffix(_PARTIAL)))
    return all(time.time() - path.lstat().st_mtime > _STALE_SECONDS for path in paths)


def _remove_if_free(lock: Path) -> None:
    with open(os.open(lock, os.O_RDWR | _NO_LINKS), "rb", buffering=0) as file:
        if (_lock(file.fileno()) or _is_stale(lock)) and _is_at(file.fileno(), lock):
            _remove(lock)


@contextmanager
def _holding(lock: Path) -> Iterator[None]:
    while True:
        with open(os.open(lock, os.O_RDWR | os.O_CREAT | _NO_LINKS, 0o666), "rb", buffering=0) as file:
            _lock(file.fileno())
            if _is_at(file.fileno(), lock):  # its last holder may have removed it meanwhile
                try:
                    yield
                finally:
                    with suppress(OSError):
                        _remove(lock)
                return


def _lock(descriptor: int) -> bool:
    """False where there are no locks. Raises BlockingIOError if another has it."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _remove(lock: Path) -> None:
    partial = lock.with_suffix(_PARTIAL)
    if partial.is_dir():
        shutil.rmtree(partial)  # which refuses a link
    partial.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)

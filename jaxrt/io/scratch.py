"""Make hidden scratch folders beside an output, and remove those that killed processes have left.

`tempfile` cannot clean up after SIGKILL. So each folder holds a lock, which dies with its process.
"""

import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".jaxrt-partial"
_STALE_SECONDS = 3600


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A free name for a file or folder. It is removed at the end, or by `sweep` after a kill."""
    holder = tempfile.TemporaryDirectory(_SUFFIX, _prefix(target), target.parent, ignore_cleanup_errors=True)
    with holder as folder, open(Path(folder, "new"), "xb") as lock:
        if sys.platform != "win32":
            with suppress(OSError):  # The file system has no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, Path(folder, "lock"))  # Only now, so that no sweep finds it unlocked.
        yield Path(folder, "output")


def scratches_in(folder: Path) -> list[Path]:
    return list(folder.glob(f".*{_SUFFIX}"))


def sweep(target: Path, scratches: Iterable[Path]) -> int:
    """Remove the abandoned ones, and return how many are in use for `target`.

    Some network file systems keep locks on one machine, or have none. So what is meant for another
    target, or has no lock, must also have lain untouched for an hour.
    """
    in_use = 0
    for scratch in scratches:
        is_same = scratch.name.startswith(_prefix(target))
        with suppress(OSError):
            if is_locked := _is_locked(scratch):
                in_use += is_same
            elif (is_same and is_locked is not None) or _is_stale(scratch):
                shutil.rmtree(scratch)  # which refuses a link
    return in_use


def _prefix(target: Path) -> str:
    return f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}-"


def _is_locked(scratch: Path) -> bool | None:
    """None if there is no telling."""
    if not (scratch / "lock").is_file():
        return None
    try:
        with open(scratch / "lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _is_stale(scratch: Path) -> bool:
    return all(time.time() - path.lstat().st_mtime > _STALE_SECONDS for path in (scratch, *scratch.iterdir()))

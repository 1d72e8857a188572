"""Files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import JaxrtError, quoted

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        problem = "it is a folder"
    elif target.exists() and not target.is_file():
        problem = "it is not a regular file"
    elif not target.parent.is_dir():
        problem = "its folder does not exist"
    elif not os.access(target.parent, os.W_OK):
        problem = "its folder is not writable"
    elif any(source is not None and Path(os.path.realpath(source)) == target for source in inputs):
        problem = "the command also reads or writes it for another purpose"
    else:
        return
    raise JaxrtError(f"cannot write {quoted(path)}: {problem}. Choose another path.")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without an error.

    Replacing, unlike overwriting, also leaves a memory map of the old file intact.
    """
    check_output(path)
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except OSError as error:
        raise JaxrtError(f"cannot write {quoted(path)}: {error.strerror or error}") from error
    finally:
        scratch.unlink(missing_ok=True)

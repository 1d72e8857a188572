"""Write output files whole or not at all, and never over an input."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import JaxrtError, quoted
from .scratch import scratch_beside, scratches_in, sweep
from .signals import check_signals, interruptible, uninterrupted

PathLike = str | os.PathLike[str]
_Identity = tuple[int, int]
"""A file's device and number, which all its names share."""


@dataclass
class _Command:
    outputs: dict[_Identity, PathLike] = field(default_factory=dict)  # those that exist already
    scratches: dict[Path, list[Path]] = field(default_factory=dict)  # by folder, as first found


@dataclass
class _Transaction:
    scratches: ExitStack
    finished: list[tuple[Path, PathLike]] = field(default_factory=list)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)
_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse, before any work, an output that cannot be written, would replace an input, or lies in one."""
    target = _usable_target(path)
    identity, folders = _identity(target), set(map(_identity, target.parents)) - {None}
    for source in filter(None, inputs):
        found = _identity(source)
        if (found and found == identity) or Path(os.path.realpath(source)) == target:
            raise _refusal(path, "the command also reads or writes it for another purpose")
        if found in folders:
            raise _refusal(path, f"it lies inside {quoted(source)}, which the command reads")
    with writing(path), interruptible(), _scratch_for(target) as probe:
        probe.write_bytes(b"\0")  # permissions do not tell of a full disk, a quota or a server's own rules
    if identity and (command := _command.get()):
        command.outputs[identity] = path


@contextmanager
def command_scope() -> Iterator[None]:
    """Within it, `check_inputs` knows the outputs that `check_output` has passed."""
    token = _command.set(_command.get() or _Command())
    try:
        yield
    finally:
        _command.reset(token)


def check_inputs(paths: Iterable[PathLike]) -> None:
    """Refuse an output that is one of these files, which only opening the data has revealed."""
    if (command := _command.get()) and command.outputs:
        for path in paths:
            if (identity := _identity(path)) in command.outputs:
                raise _refusal(command.outputs[identity], f"it is {quoted(path)}, which holds input records")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without an error."""
    target = _usable_target(path)
    with together() as transaction, writing(path):
        scratch = transaction.scratches.enter_context(_scratch_for(target))
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        transaction.finished.append((scratch, path))


@contextmanager
def together() -> Iterator[_Transaction]:
    """What the block writes through `atomic_path` appears at its end: all of it, or none after a failure."""
    if outer := _transaction.get():
        yield outer
        return
    with interruptible(), ExitStack() as scratches:
        token = _transaction.set(transaction := _Transaction(scratches))
        try:
            yield transaction
        finally:
            _transaction.reset(token)
        check_signals()
        _publish(transaction)


@contextmanager
def exclusive(path: PathLike) -> Iterator[None]:
    """Refuse a second run on a file that is read and then rewritten, for as long as the block lasts."""
    claim = Path(f"{os.path.realpath(path)}.claim")  # Each run makes its own before it counts them.
    with ExitStack() as stack:
        with writing(path):
            stack.enter_context(scratch_beside(claim))
        if sweep(claim, scratches_in(claim.parent)) > 1:
            raise JaxrtError(
                f"another run is writing {quoted(path)}. Wait for it to end, or choose another path."
            )
        yield


def checkpoint_of(output: PathLike) -> str:
    """Where a command keeps its work until `output` is written."""
    return f"{os.path.realpath(output) if os.path.islink(output) else os.fspath(output)}.checkpoint"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A temporary folder. If a kill leaves it behind, the next call removes it."""
    with interruptible(), ExitStack() as stack:
        with writing(parent := tempfile.gettempdir()):
            folder = stack.enter_context(_scratch_for(Path(parent, "jaxrt")))
            folder.mkdir()
        yield folder


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError into a message that names the output."""
    try:
        yield
    except OSError as error:
        raise JaxrtError(f"cannot write {quoted(path)}: {error.strerror or error}") from error


@uninterrupted
def _publish(transaction: _Transaction) -> None:
    folders = set()
    for scratch, path in transaction.finished:
        with writing(path):
            os.replace(scratch, target := os.path.realpath(path))
        folders.add(os.path.dirname(target))
    for folder in folders:  # so that the new names outlast a power cut
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)


def _scratch_for(target: Path) -> AbstractContextManager[Path]:
    known = (_command.get() or _Command()).scratches  # a command may write thousands of files in one folder
    if target.parent not in known:
        known[target.parent] = scratches_in(target.parent)
    sweep(target, known[target.parent])
    return scratch_beside(target)


def _usable_target(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    with writing(path):
        try:
            status = target.stat()
        except (FileNotFoundError, NotADirectoryError):
            status = None
        if os.fspath(path).endswith(os.sep) or (status and stat.S_ISDIR(status.st_mode)):
            problem = "it is a folder"
        elif status and not stat.S_ISREG(status.st_mode):
            problem = "it is not a regular file"
        elif not target.parent.is_dir():
            problem = "its folder does not exist"
        elif not os.access(target.parent, os.W_OK):
            problem = "its folder is not writable"
        elif status and not os.access(target, os.W_OK):
            problem = "it is write-protected"
        elif status and _is_sticky_and_foreign(target.parent.stat(), status):
            problem = "it belongs to another user"
        else:
            return target
    raise _refusal(path, problem)


def _is_sticky_and_foreign(folder: os.stat_result, file: os.stat_result) -> bool:
    """As in /tmp, where one may write to another's file but not replace it."""
    return bool(folder.st_mode & stat.S_ISVTX) and os.geteuid() not in (0, folder.st_uid, file.st_uid)


def _identity(path: PathLike) -> _Identity | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _refusal(path: PathLike, problem: str) -> JaxrtError:
    return JaxrtError(f"cannot write {quoted(path)}: {problem}. Choose another path.")

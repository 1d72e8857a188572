"""Files that appear whole or not at all, and never in place of an input."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import JaxrtError, quoted
from .scratch import locks_in, scratch_beside, sole_writer, sweep
from .signals import check_signals, interruptible, uninterrupted

PathLike = str | os.PathLike[str]
_Identity = tuple[int, int]
"""A file's device and number, which all its names share."""


@dataclass
class _Command:
    outputs: dict[_Identity, PathLike] = field(default_factory=dict)  # those that exist already
    locks: dict[Path, list[str]] = field(default_factory=dict)  # by folder, as first found


@dataclass
class _Group:
    scratches: ExitStack
    finished: list[tuple[Path, PathLike]] = field(default_factory=list)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)
_group: ContextVar[_Group | None] = ContextVar("group", default=None)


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
    """For files that only opening the data reveals, such as those that a list names."""
    if (command := _command.get()) and command.outputs:
        for path in paths:
            if (identity := _identity(path)) in command.outputs:
                raise _refusal(command.outputs[identity], f"it is {quoted(path)}, which holds input records")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without an error."""
    target = _usable_target(path)
    with together() as group, writing(path):
        scratch = group.scratches.enter_context(_scratch_for(target))
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        group.finished.append((scratch, path))


@contextmanager
def together() -> Iterator[_Group]:
    """What the block writes through `atomic_path` appears at its end: all of it, or none after a failure."""
    if outer := _group.get():
        yield outer
        return
    with interruptible(), ExitStack() as scratches:
        token = _group.set(group := _Group(scratches))
        try:
            yield group
        finally:
            _group.reset(token)
        check_signals()
        _publish(group)


@contextmanager
def exclusive(path: PathLike) -> Iterator[None]:
    """For a file that is read and then written, which two processes must not do at once."""
    with ExitStack() as stack:
        with writing(path):
            try:
                stack.enter_context(sole_writer(Path(os.path.realpath(path))))
            except BlockingIOError:
                raise JaxrtError(
                    f"another run is writing {quoted(path)}. Wait for it to end, or choose another path."
                ) from None
        yield


def checkpoint_of(output: PathLike) -> str:
    """Where a command keeps its work until `output` is written."""
    return f"{os.path.realpath(output) if os.path.islink(output) else os.fspath(output)}.checkpoint"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Unlike `tempfile`'s, one that a kill leaves behind is removed by the next."""
    target = Path(tempfile.gettempdir(), "jaxrt")
    with interruptible(), ExitStack() as stack:
        with writing(target.parent):
            folder = stack.enter_context(_scratch_for(target))
            folder.mkdir(0o700)
        yield folder


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxrtError(f"cannot write {quoted(path)}: {error.strerror or error}") from error


@uninterrupted
def _publish(group: _Group) -> None:
    folders = set()
    for scratch, path in group.finished:
        with writing(path):
            os.replace(scratch, os.path.realpath(path))
        folders.add(scratch.parent)
    for folder in folders:  # so that the new names outlast a power cut
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)


@contextmanager
def _scratch_for(target: Path) -> Iterator[Path]:
    known = (_command.get() or _Command()).locks  # a command may write thousands of files in one folder
    if target.parent not in known:
        known[target.parent] = locks_in(target.parent)
    sweep(target, known[target.parent])
    with scratch_beside(target) as scratch:
        yield scratch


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
        elif status and _is_for_owners_only(target.parent.stat(), status):
            problem = "it belongs to another user"
        else:
            return target
    raise _refusal(path, problem)


def _is_for_owners_only(folder: os.stat_result, file: os.stat_result) -> bool:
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

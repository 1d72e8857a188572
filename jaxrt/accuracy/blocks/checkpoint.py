"""Keep each finished step of a long quantization in a file, from which the same job goes on."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from ...errors import DataError, quoted
from ...io.files import PathLike, exclusive, writing
from ...io.frames import array_taker, described, read_frames, write_frame

MAGIC = b"\x89jaxrt quantizing\r\n\x1a"
VERSION = 1


@dataclass
class Checkpoint:
    file: BinaryIO | None = None
    steps: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def kept(self, name: str, compute: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """The arrays of the step of this name, computed unless an earlier run got that far."""
        if name in self.steps:
            return self.steps.pop(name)
        arrays = [np.asarray(array) for array in compute()]
        if self.file:
            with writing(self.file.name):
                write_frame(self.file, {"name": name, "arrays": [*map(described, arrays)]}, arrays)
                self.file.flush()
        return arrays


@contextmanager
def open_checkpoint(path: PathLike | None, job: str) -> Iterator[Checkpoint]:
    """`job` is a hash of all that the steps depend on. Another job's are dropped. It ends with the block."""
    if path is None:
        yield Checkpoint()
        return
    head = {"version": VERSION, "job": job}
    with exclusive(path), ExitStack() as stack:
        with writing(path):
            checkpoint = Checkpoint(file := stack.enter_context(open(path, "a+b")))
            file.seek(0)
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise DataError(
                    f"the checkpoint belongs at {quoted(path)}, but that is something else. Move it away."
                )
            frames, size = read_frames(file), 0
            if next(frames, (None,))[0] == head:
                size = file.tell()
                for facts, content in frames:
                    checkpoint.steps[facts["name"]] = [*map(array_taker(content), facts["arrays"])]
                    size = file.tell()
            file.truncate(size)
            if not size:
                file.write(MAGIC)
                write_frame(file, head)
                empty = file.tell()
        try:
            yield checkpoint
        except BaseException:
            if not size and file.tell() == empty:
                os.unlink(path)
            raise
        os.unlink(path)

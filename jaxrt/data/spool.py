"""Keep a one-shot iterator's records on disk, for a method that needs several passes."""

import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import pairwise

from ..errors import DataError, JaxrtError, quoted
from .sources import Batches, Chunk, Skip, Streamed


@contextmanager
def spooled(read: Callable[[Skip], Batches]) -> Iterator[Streamed]:
    """The file has no name: nothing is left behind, and nobody else can write what is unpickled here."""
    offsets, count = [0], 0

    def write(chunk: Chunk | DataError) -> None:
        nonlocal count
        count += 1 if isinstance(chunk, DataError) else chunk[0]
        try:
            pickle.dump(chunk, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
        except OSError as error:
            with suppress(OSError):
                file.close()  # which tries the write once more
            raise JaxrtError(
                f"cannot keep the records in {quoted(tempfile.gettempdir())} for a second pass: "
                f"{error.strerror}. Set TMPDIR to a folder with more room, or give the data as a file"
            ) from error
        offsets.append(file.tell())

    def chunks() -> Generator[Chunk | DataError, None, None]:
        for start, stop in pairwise(offsets):  # Each pass keeps its own place, so that passes may overlap.
            yield pickle.loads(os.pread(file.fileno(), stop - start, start))

    with tempfile.TemporaryFile(prefix="jaxrt-") as file:
        with closing(read(lambda _, reason: write(DataError(reason)))) as batches:
            for batch in batches:
                write((batch.count, batch.inputs))
        yield Streamed(chunks, count, repeatable=True)

"""Append frames of JSON and arrays to a file. A write that is cut short spoils none but the last."""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

_HEAD = struct.Struct("<QQI")  # the lengths of the JSON and of the arrays, and the CRC-32 of both


def described(array: np.ndarray) -> dict[str, Any]:
    return {"type": array.dtype.name, "shape": array.shape}


def write_frame(file: BinaryIO, facts: Mapping[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
    text = json.dumps(facts, separators=(",", ":")).encode()
    blocks = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    checksum = zlib.crc32(text)
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    file.write(_HEAD.pack(len(text), sum(map(len, blocks)), checksum) + text)
    file.writelines(blocks)


def read_frames(file: BinaryIO) -> Iterator[tuple[Any, bytes]]:
    """The facts and the arrays' bytes of each whole frame."""
    length = os.fstat(file.fileno()).st_size
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        text_size, content_size, checksum = _HEAD.unpack(head)
        if not text_size or text_size + content_size > length - file.tell():  # a power cut may leave zeros
            return
        text, content = file.read(text_size), file.read(content_size)
        if zlib.crc32(content, zlib.crc32(text)) != checksum:
            return
        yield json.loads(text), content


def array_taker(content: bytes) -> Callable[[Mapping[str, Any]], np.ndarray]:
    """A function that gives a frame's next array, from what `described` said of it."""
    offset = 0

    def taken(stored: Mapping[str, Any]) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(content, np.dtype(stored["type"]), math.prod(stored["shape"]), offset)
        offset += array.nbytes
        return array.reshape(stored["shape"]).copy()

    return taken

"""The checkpoint's bytes: a signature with a version, and then frames. docs/long-runs.md has the layout.

The first frame holds the terms of the run, and each later one a piece. Frames are only ever appended, and
each has a checksum, so a write that is cut short spoils none but the last.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16, which state may have)
import numpy as np

from ...errors import DataError, quoted
from ...io.files import PathLike
from ...ranges.channels import Channels
from ...ranges.histograms import Histogram
from ..pieces import Carried, Piece

MAGIC = b"\x89jaxrt checkpoint\r\n\x1a"
VERSION = 1
_SIGNATURE = MAGIC + struct.pack("<I", VERSION)
_FRAME = struct.Struct("<QQI")  # the lengths of the JSON and of the arrays, and the CRC-32 of both
_TABLES = ("checksums", "records", "minima", "maxima", "left_out")


@dataclass(frozen=True)
class Saved:
    terms: Mapping[str, Any] | None  # None if not even they are whole
    pieces: list[Piece]
    seconds: float  # of work, in all runs so far
    size: int  # of the part of the file that is whole
    is_torn: bool


def write_head(file: BinaryIO, terms: Mapping[str, Any]) -> None:
    file.write(_SIGNATURE)
    _write_frame(file, terms, [])


def write_piece(file: BinaryIO, piece: Piece, seconds: float) -> None:
    arrays: list[np.ndarray] = []

    def stored(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array)
        return {"type": array.dtype.name, "shape": array.shape}

    def by_column(details: Mapping[int, Any]) -> list[Any]:
        return [[c, item and list(map(stored, vars(item).values()))] for c, item in details.items()]

    facts = {
        "start": piece.start,
        "stop": piece.stop,
        "seconds": seconds,
        "tables": [stored(getattr(piece, name)) for name in _TABLES],
        "histograms": by_column(piece.histograms),
        "channels": by_column(piece.channels),
        "state": {name: stored(value) for name, value in piece.carried.state.items()},
        "streak": piece.carried.streak,
        "skipped": list(piece.skipped.items()),
        "first_nan": piece.first_nan,
        "warnings": piece.warnings,
    }
    _write_frame(file, facts, arrays)


def read_checkpoint(path: PathLike) -> Saved:
    try:
        with open(path, "rb") as file:
            return _read(file)
    except OSError as error:
        raise DataError(f"cannot read the checkpoint {quoted(path)}: {error.strerror}") from error
    except DataError as error:
        raise DataError(f"{quoted(path)}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DataError(f"the checkpoint {quoted(path)} is damaged. Delete it to start afresh.") from error


def _write_frame(file: BinaryIO, facts: Mapping[str, Any], arrays: list[np.ndarray]) -> None:
    text = json.dumps(facts, separators=(",", ":")).encode()
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    checksum = zlib.crc32(text)
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    file.write(_FRAME.pack(len(text), sum(map(len, parts)), checksum) + text)
    file.writelines(parts)


def _read(file: BinaryIO) -> Saved:
    signature, length = file.read(len(_SIGNATURE)), os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(signature[: len(MAGIC)]):
        raise DataError("the checkpoint belongs here, but this file is something else. Move it away.")
    if not _SIGNATURE.startswith(signature):
        found = int.from_bytes(signature[len(MAGIC) :], "little")
        raise DataError(f"the checkpoint has version {found}, and this jaxrt reads {VERSION}. Upgrade jaxrt.")
    terms, seconds, size = None, 0.0, 0
    pieces: list[Piece] = []
    for facts, content in _frames(file, length):
        if terms is None:
            terms = dict(facts)
        else:
            pieces.append(_piece(facts, content))
            seconds = float(facts["seconds"])
            if pieces[-1].start != (pieces[-2].stop if len(pieces) > 1 else terms["first_record"]):
                raise ValueError("the pieces do not follow one another")
        size = file.tell()
    return Saved(terms, pieces, seconds, size, terms is None or size < length)


def _frames(file: BinaryIO, length: int) -> Iterator[tuple[Any, bytes]]:
    while len(head := file.read(_FRAME.size)) == _FRAME.size:
        text_size, content_size, checksum = _FRAME.unpack(head)
        if not text_size or text_size + content_size > length - file.tell():  # a power cut may leave zeros
            return
        text, content = file.read(text_size), file.read(content_size)
        if zlib.crc32(content, zlib.crc32(text)) != checksum:
            return
        yield json.loads(text), content


def _piece(facts: Mapping[str, Any], content: bytes) -> Piece:
    offset = 0

    def taken(stored: Mapping[str, Any]) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(content, np.dtype(stored["type"]), math.prod(stored["shape"]), offset)
        offset += array.nbytes
        return array.reshape(stored["shape"]).copy()

    checksums, records, minima, maxima, left_out = map(taken, facts["tables"])
    start, stop = int(facts["start"]), int(facts["stop"])
    if len(checksums) != stop - start or not minima.shape == maxima.shape == (len(records), len(left_out)):
        raise ValueError("the tables do not fit one another")
    return Piece(
        start,
        stop,
        checksums,
        records,
        minima,
        maxima,
        left_out,
        {column: Histogram(*map(taken, item)) for column, item in facts["histograms"]},
        {column: item and Channels(*map(taken, item)) for column, item in facts["channels"]},
        dict(facts["skipped"]),
        facts["first_nan"],
        Carried(int(facts["streak"]), {name: taken(item) for name, item in facts["state"].items()}),
        tuple(facts["warnings"]),
    )

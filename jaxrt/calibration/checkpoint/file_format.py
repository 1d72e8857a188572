"""Read and write a checkpoint: a signature with a version, then frames. docs/long-runs.md has the layout.

The first frame holds the settings, and each later one a partial result.
"""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16, which state may have)
import numpy as np

from ...errors import DataError, quoted
from ...io.files import PathLike
from ...io.frames import array_taker, described, read_frames, write_frame
from ...ranges.summaries import RecordRanges, from_json, to_json
from ..results import PartialResult

MAGIC = b"\x89jaxrt checkpoint\r\n\x1a"
VERSION = 2
_SIGNATURES = [MAGIC + struct.pack("<I", version) for version in range(1, VERSION + 1)]
_TABLES = ("records", "minima", "maxima", "left_out")
_CHANNELS_V1 = {"minima": "float32", "maxima": "float32", "min_records": "int64", "max_records": "int64"}


@dataclass(frozen=True)
class Saved:
    settings: Mapping[str, Any] | None  # None if not even they are whole
    parts: list[PartialResult]
    seconds: float  # of work, in all runs so far
    size: int  # of the part of the file that is whole; 0 if it is of an older version, and takes no more
    is_torn: bool


def write_head(file: BinaryIO, settings: Mapping[str, Any]) -> None:
    file.write(_SIGNATURES[-1])
    write_frame(file, settings)


def write_part(file: BinaryIO, part: PartialResult, seconds: float) -> None:
    arrays: list[np.ndarray] = []

    def stored(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array)
        return described(array)

    facts = {
        "start": part.start,
        "stop": part.stop,
        "seconds": seconds,
        "tables": [stored(part.checksums), *(stored(getattr(part.extremes, name)) for name in _TABLES)],
        "statistics": to_json(part.summaries, stored),
        "state": {name: stored(value) for name, value in part.state.items()},
        "streak": part.streak,
        "skipped": list(part.skipped.items()),
        "first_nan": part.first_nan,
        "warnings": part.warnings,
    }
    write_frame(file, facts, arrays)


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


def _read(file: BinaryIO) -> Saved:
    signature, length = file.read(len(_SIGNATURES[0])), os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(signature[: len(MAGIC)]):
        raise DataError("the checkpoint belongs here, but this file is something else. Move it away.")
    if not any(known.startswith(signature) for known in _SIGNATURES):
        found = int.from_bytes(signature[len(MAGIC) :], "little")
        raise DataError(f"the checkpoint has version {found}, and this jaxrt reads {VERSION}. Upgrade jaxrt.")
    settings, seconds, size, is_old = None, 0.0, 0, signature == _SIGNATURES[0]
    parts: list[PartialResult] = []
    for facts, content in read_frames(file):
        if settings is None:
            settings = dict(facts)
        else:
            parts.append(_part(_from_version_1(facts) if is_old else facts, content))
            seconds = float(facts["seconds"])
            if parts[-1].start != (parts[-2].stop if len(parts) > 1 else settings["first_record"]):
                raise ValueError("the parts do not follow one another")
        size = file.tell()
    return Saved(settings, parts, seconds, 0 if is_old else size, settings is None or size < length)


def _part(facts: Mapping[str, Any], content: bytes) -> PartialResult:
    taken = array_taker(content)
    checksums, records, minima, maxima, left_out = map(taken, facts["tables"])
    start, stop = int(facts["start"]), int(facts["stop"])
    if len(checksums) != stop - start or not minima.shape == maxima.shape == (len(records), len(left_out)):
        raise ValueError("the tables do not fit one another")
    return PartialResult(
        start,
        stop,
        checksums,
        RecordRanges(minima, maxima, records, left_out),
        from_json(facts["statistics"], taken, len(left_out)),
        dict(facts["skipped"]),
        facts["first_nan"],
        int(facts["streak"]),
        {name: taken(item) for name, item in facts["state"].items()},
        tuple(facts["warnings"]),
    )


def _from_version_1(facts: Mapping[str, Any]) -> dict[str, Any]:
    """It had two fixed statistics, their arrays by position, and null for channels that change in number."""
    no_channels = [{"type": type, "shape": [0]} for type in _CHANNELS_V1.values()]
    statistics = {
        "histograms": [[c, "Histogram", {"bins": b, "counts": n}] for c, (b, n) in facts["histograms"]],
        "channel_extremes": [
            [c, "Channels", zip(_CHANNELS_V1, a or no_channels, strict=True)] for c, a in facts["channels"]
        ],
    }
    return {**facts, "statistics": {name: rows for name, rows in statistics.items() if rows}}

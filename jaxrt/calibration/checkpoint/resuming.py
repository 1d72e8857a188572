"""Whether a run is the one that a checkpoint was made for: by its terms, and by its records' values."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from typing import Any

import numpy as np

from ...backends.cpu.processor import processor_digest
from ...backends.devices import core_count, describe_device, find_devices
from ...data.records import Records, size_within
from ...errors import DataError, printable, warn
from ..pieces import UNREAD, Piece, checksums_of

_checked_size = size_within(values=1 << 20, records=1024)
_SETTINGS = {
    "subgraph": "the subgraph",
    "shard": "--shard",
    "histograms": "--histograms (which a --method may turn on)",
    "channels": "--channels",
    "carry_state": "--carry-state",
    "plain": "--plain",
    "precision": "--precision",
    "batch_size": "--batch-size",
    "workers": "--cluster (or an executor)",
    "device": "--device",
    "records": "the number of records",
    "first_record": "the shard's first record",
}


def machine_terms(device: str | None, has_executor: bool) -> dict[str, Any]:
    """The workers' devices are not known here."""
    software = ", ".join(f"{name} {version(name)}" for name in ("jaxrt", "jaxlib"))
    if has_executor:
        return {"workers": True, "device": device, "machine": software}
    found = find_devices(device)[0]
    machine = f"{software}, {describe_device(found)}"
    if found.platform == "cpu":  # XLA splits long sums by the number of cores
        machine += f" {processor_digest()} with {core_count()} core(s)"
    return {"workers": False, "device": found.platform, "machine": machine}


def check_terms(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if before.get("model") != now["model"]:
        raise DataError("it was made with another model, whose operators or weights differ")
    for key, name in _SETTINGS.items():
        if before.get(key) != now[key]:
            raise DataError(f"{name} was {_shown(before.get(key))} then, and is {_shown(now[key])} now")
    if before.get("machine") != now["machine"]:
        warn(
            f"the checkpoint was made with {_shown(before.get('machine'))}, and this is {now['machine']}. "
            "The rest of the records may round differently in the last bits."
        )


def records_after(pieces: Sequence[Piece], records: Records) -> Records:
    """The pieces' records are read again, which costs far less than running them."""
    if not records.skips_bad and any(piece.skipped for piece in pieces):
        raise DataError("it has skipped bad records, and --skip-bad-records is now off")
    if records.limit is not None and records.limit < pieces[-1].stop:  # of data whose count is not known
        raise DataError(f"{pieces[-1].stop} records were measured, but the limit is now {records.limit}")
    expected = np.concatenate([piece.checksums for piece in pieces])
    done, rest = records.split(pieces[-1].stop)
    unread: dict[int, str] = {}
    reached = done.start

    def compare(stop: int, checksums: np.ndarray) -> None:
        nonlocal reached
        found = np.concatenate([np.full(stop - reached - len(checksums), UNREAD), checksums])
        for offset in np.flatnonzero(found != expected[reached - done.start : stop - done.start])[:1]:
            record = f"record {reached + offset} of {records.name}"
            if found[offset] == UNREAD:  # as when a disk is not mounted yet, which is no reason to start over
                raise DataError(f"{record} was measured, but cannot be read now ({unread[reached + offset]})")
            if expected[reached + offset - done.start] == UNREAD:
                raise DataError(f"{record} could not be read and was skipped, but can be read now")
            raise DataError(
                f"{record} is not the one that was measured. "
                "The data, its order and the flags that say how to read it must stay the same"
            )
        reached = stop

    with closing(done.batches(_checked_size, unread.__setitem__)) as batches:
        for batch in batches:
            compare(batch.start + batch.count, checksums_of(batch))
    compare(max(reached, max(unread, default=-1) + 1), expected[:0])
    if reached < rest.start:
        raise DataError(f"{rest.start} records were measured, but {records.name} now ends after {reached}")
    return rest


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None else printable(str(value))

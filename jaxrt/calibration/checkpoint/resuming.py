"""Check that a run is the one that a checkpoint was made for: by its settings and its records' values."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from typing import Any

import numpy as np

from ...backends.cpu.processor import processor_digest
from ...backends.devices import core_count, describe_device, find_devices
from ...data.records import Records, size_within
from ...errors import DataError, printable, warn
from ...runtime.model import Model, executable_of
from ..measuring import Request, fingerprint_and_plan
from ..parallel.sharding import Shard
from ..results import UNREAD, PartialResult, checksums_of
from ..statistics.options import OPTIONS

_checked_size = size_within(values=1 << 20, records=1024)
_SETTINGS = {
    "subgraph": "the subgraph",
    "shard": "--shard",
    "histograms": "--histograms (which a --method may turn on)",
    "channels": "--channels",
    "statistics": "the list of other statistics",
    "carry_state": "--carry-state",
    "plain": "--plain",
    "precision": "--precision",
    "batch_size": "--batch-size",
    "workers": "--cluster (or an executor)",
    "device": "--device",
    "records": "the number of records",
    "first_record": "the shard's first record",
}


def settings_of(
    model: Model, records: Records, request: Request, shard: Shard | None, has_workers: bool
) -> dict[str, Any]:
    """All that the result depends on besides the records' values, as JSON."""
    options, others = request.settings, set(request.statistics) - set(OPTIONS.values())
    device, machine = options.device, ", ".join(f"{name} {version(name)}" for name in ("jaxrt", "jaxlib"))
    if not has_workers:  # whose devices are not known here
        found = find_devices(device)[0]
        device, machine = found.platform, f"{machine}, {describe_device(found)}"
        if device == "cpu":  # XLA splits long sums by the number of cores
            machine += f" {processor_digest()} with {core_count()} core(s)"
    return {
        "model": fingerprint_and_plan(model)[0],
        "subgraph": executable_of(model).entry,
        "shard": shard and f"{shard[0]}/{shard[1]}",
        "first_record": records.start,
        "records": records.count and int(records.count),
        **{option: statistic in request.statistics for option, statistic in OPTIONS.items()},
        "statistics": ", ".join(sorted(map(repr, others))) or None,
        "carry_state": bool(options.carry_state),
        "plain": bool(options.plain),
        "precision": options.precision,
        "batch_size": options.batch_size and int(options.batch_size),
        "workers": has_workers,
        "device": device,
        "machine": machine,
    }


def check_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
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


def records_after(parts: Sequence[PartialResult], records: Records) -> Records:
    """The rest. Those that are done are read again and compared, which costs far less than running them."""
    if not records.skips_bad and any(part.skipped for part in parts):
        raise DataError("it has skipped bad records, and --skip-bad-records is now off")
    if records.limit is not None and records.limit < parts[-1].stop:  # of data whose count is not known
        raise DataError(f"{parts[-1].stop} records were measured, but the limit is now {records.limit}")
    expected = np.concatenate([part.checksums for part in parts])
    done, rest = records.split(parts[-1].stop)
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

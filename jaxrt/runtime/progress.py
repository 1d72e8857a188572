"""The progress bar of a pass over the records, and the line that reports its speed."""

from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from ..backends.devices import Device, describe_device


def progress_bar(total: int | None, wanted: bool, done: int = 0) -> Any:
    """Shown on stderr, and only if that is a terminal. An earlier run has `done` records besides `total`."""
    whole = None if total is None else done + total
    return tqdm(total=whole, initial=done, unit=" records", leave=False, disable=None if wanted else True)


@dataclass(frozen=True)
class Timing:
    records: int
    device: Device
    compile_seconds: float
    total_seconds: float

    def __str__(self) -> str:
        rate = self.records / max(self.total_seconds - self.compile_seconds, 1e-6)
        return (
            f"{self.records:,} record{'s' * (self.records != 1)} on {describe_device(self.device)}: "
            f"compiled in {self.compile_seconds:.1f} s, then {rate:,.{int(rate < 100)}f} records/s"
        )

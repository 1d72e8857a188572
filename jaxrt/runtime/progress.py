"""The progress bar of a pass over the records, and the line that reports its speed."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ..backends.devices import Device, describe_device


class _NoBar:
    """Spares a run that shows none the import of tqdm, and its thread and lock."""

    def update(self, *_: Any, **__: Any) -> None:
        pass

    set_postfix_str = update


def progress_bar(total: int | None, wanted: bool, done: int = 0, unit: str = "records") -> Any:
    """Shown on stderr, and only if that is a terminal. An earlier run has `done` records besides `total`."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        return nullcontext(_NoBar())
    from tqdm import tqdm

    whole = None if total is None else done + total
    return tqdm(total=whole, initial=done, unit=f" {unit}", leave=False)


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

"""Markdown tables, and the GPU target that both commands print."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

H100_TARGET = 5000


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def verdict(holds: bool) -> str:
    return "met" if holds else "missed"


def gpu_verdict(found: Mapping[str, Any]) -> str:
    is_one_h100 = found["device"].startswith("gpu") and "H100" in found["device"]  # several begin "2 x"
    return verdict(found["rate"] >= H100_TARGET) if is_one_h100 else "not judged: this is not one H100"

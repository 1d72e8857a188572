"""How many records go to a device in one call, and how many of them run side by side."""

import math
from dataclasses import dataclass
from typing import Any

from ..graph import Subgraph, Usage
from ..graph.batch import Shapes
from .devices import Device

_CPU_CACHE_BYTES = 1 << 19  # the largest tensor of the records that go together should stay in cache
_CPU_LAST_CACHE_BYTES = 1 << 24
_CPU_CALL_BYTES = 1 << 30  # activations per call: enough work to hide the cost of its fresh memory
_CPU_MAX_WIDTH = 16
GPU_CALLS = 2  # under way at once: one batch is copied while another runs
_MAX_BATCH = 256
_MAX_INPUT_BYTES = 1 << 22


@dataclass(frozen=True)
class Tiling:
    """A device takes `size` records in a call, and runs `width` of them side by side.

    With `one_thread`, a call on a CPU keeps to one core, since the others have calls of their own.
    """

    size: int
    width: int
    one_thread: bool = True


def choose_tiling(subgraph: Subgraph, shapes: Shapes, device: Device, size: int | None) -> Tiling:
    """Sizes are estimated from the declared shapes, scaled by how much larger the real inputs are."""
    elements = sum(map(math.prod, shapes))
    growth = max(1.0, elements / max(1, sum(tensor.size for tensor in subgraph.input_tensors)))
    written = [t for t in subgraph.tensors if t.defined_by is not None and t.size > 0]
    sizes = [4 * growth * tensor.size for tensor in written] + [4.0 * max(1, elements)]
    if device.platform != "cpu":
        size = size or _power_of_two(min(_MAX_BATCH, _memory_of(device) / GPU_CALLS / (4 * max(sizes))))
        return Tiling(size, size)
    width = _power_of_two(min(_CPU_MAX_WIDTH, _CPU_CACHE_BYTES / max(sizes)))
    weights = sum(t.byte_size or 0 for t in subgraph.tensors if t.usage is Usage.CONSTANT)
    if weights > _CPU_LAST_CACHE_BYTES:  # reading them from memory for each record costs more
        width = max(width, _power_of_two(min(4, _CPU_LAST_CACHE_BYTES / max(sizes))))
    if size is None:
        fitting = min(_MAX_BATCH, _CPU_CALL_BYTES / sum(sizes), _MAX_INPUT_BYTES / sizes[-1])
        size = max(width, _power_of_two(fitting))
    return Tiling(size, max(w for w in range(1, width + 1) if size % w == 0))


def within_memory(tiling: Tiling, record_bytes: int, analysis: Any, device: Device) -> Tiling:
    """A GPU's tiling, made smaller if the compiler's `analysis` of its program says that it will not fit."""
    if analysis is None:
        return tiling
    inputs = tiling.size * record_bytes
    free = _memory_of(device) - (analysis.argument_size_in_bytes - inputs)  # all calls share the weights
    needed = GPU_CALLS * (inputs + analysis.temp_size_in_bytes + analysis.output_size_in_bytes)
    if needed <= max(0, free):
        return tiling
    size = _power_of_two(tiling.size * max(0, free) / needed)
    return Tiling(size, size)


def _memory_of(device: Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit", 1 << 32)


def _power_of_two(limit: float) -> int:
    return 1 << max(0, int(limit).bit_length() - 1)

"""A function of one record, compiled for batches of them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .batch import Batch, Shapes
from .devices import Device
from .program import Program

PerRecord = Callable[[Any, tuple[Any, ...]], Any]
"""From what all records share, and one record's inputs, to a pytree of arrays."""

_CPU_CACHE_BYTES = 1 << 19  # the largest tensor of the records that go together should stay in cache
_CPU_CALL_BYTES = 1 << 27  # activations per call: enough work to hide the cost of the call
_CPU_MAX_WIDTH = 16
_MAX_BATCH = 256
_MAX_INPUT_BYTES = 1 << 24


@dataclass(frozen=True)
class Tiling:
    """A call takes `size` records, and runs `width` of them side by side."""

    size: int
    width: int


def choose_tiling(program: Program, shapes: Shapes, device: Device, size: int | None) -> Tiling:
    """Sizes are estimated from the declared shapes, scaled by how much larger the real inputs are."""
    subgraph = program.graph.subgraphs[program.entry]
    elements = sum(map(math.prod, shapes))
    growth = max(1.0, elements / max(1, sum(tensor.size for tensor in subgraph.input_tensors)))
    written = [t for t in subgraph.tensors if t.defined_by is not None and t.size > 0]
    sizes = [4 * growth * tensor.size for tensor in written] + [4.0 * max(1, elements)]
    if device.platform != "cpu":
        memory = (device.memory_stats() or {}).get("bytes_limit", 1 << 32)
        size = size or _power_of_two(min(_MAX_BATCH, memory / 4 / sum(sizes)))
        return Tiling(size, size)
    width = _power_of_two(min(_CPU_MAX_WIDTH, _CPU_CACHE_BYTES / max(sizes)))
    if size is None:
        fitting = min(_MAX_BATCH, _CPU_CALL_BYTES / sum(sizes), _MAX_INPUT_BYTES / sizes[-1])
        size = max(width, _power_of_two(fitting))
    return Tiling(size, max(w for w in range(1, width + 1) if size % w == 0))


def _power_of_two(limit: float) -> int:
    return 1 << max(0, int(limit).bit_length() - 1)


class Batched:
    """Compiles once for each tiling and set of input shapes, whatever the number of records in a batch."""

    def __init__(self, function: PerRecord, device: Device) -> None:
        self._function, self._device = function, device
        self._compiled: dict[tuple[Tiling, Shapes], Any] = {}
        self.compile_seconds = 0.0

    def __call__(self, shared: Any, batch: Batch, tiling: Tiling) -> Any:
        """Starts the work and returns. Rows past `batch.count` in the result mean nothing."""
        padded = tuple(_padded(array, tiling.size) for array in batch.inputs)
        arguments = shared, *jax.device_put((padded, np.int32(batch.count)), self._device)
        key = tiling, batch.shapes
        if key not in self._compiled:
            start = time.perf_counter()
            self._compiled[key] = jax.jit(tiled(self._function, tiling)).lower(*arguments).compile()
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[key](*arguments)


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    """A real record pads, since zeros might be out of range or keep a loop from ending."""
    missing = size - len(array)
    return np.concatenate([array, np.repeat(array[-1:], missing, axis=0)]) if missing else array


def tiled(function: PerRecord, tiling: Tiling) -> Callable[[Any, tuple[Any, ...], Any], Any]:
    """`function` over the first `count` of `tiling.size` records. The graph never sees the batch axis."""
    size, width = tiling.size, tiling.width

    def side_by_side(shared: Any, inputs: tuple[Any, ...]) -> Any:
        if width == 1:
            return jax.tree.map(
                lambda leaf: jnp.asarray(leaf)[None], function(shared, tuple(x[0] for x in inputs))
            )
        return jax.vmap(function, in_axes=(None, 0), axis_size=width)(shared, inputs)

    def run(shared: Any, inputs: tuple[Any, ...], count: Any) -> Any:
        if width == size:
            return side_by_side(shared, inputs)
        once_traced = jax.jit(side_by_side)

        def tile(start: Any) -> tuple[Any, ...]:
            return tuple(lax.dynamic_slice_in_dim(x, start, width) for x in inputs)

        def advance(index: Any, results: Any) -> Any:
            def store(rows: Any, new: Any) -> Any:
                return lax.dynamic_update_slice_in_dim(rows, new, index * width, 0)

            return jax.tree.map(store, results, once_traced(shared, tile(index * width)))

        like = once_traced.eval_shape(shared, tile(0))
        empty = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), like)
        return lax.fori_loop(np.int32(0), (count + width - 1) // width, advance, empty)

    return run

"""Compile a function of one record for batches of records, and share those out over devices."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..backends.devices import Device
from ..backends.tiling import Tiling
from ..backends.xla import Options, compile_batches
from ..graph.batch import Batch, Shapes, Tables, looked_up
from .cache_keys import types_of
from .disk_cache import load_or_compile

PerRecord = Callable[[Any, tuple[Any, ...]], Any]
"""From what all records share, and one record's inputs, to a pytree of arrays."""

_WHOLE, _BY_RECORD = PartitionSpec(), PartitionSpec("records")


class Batched:
    """Compiles once for each tiling and set of input shapes, whatever the number of records in a batch.

    `key` stands for the function in the cache on disk. With None, it is not kept there.
    """

    def __init__(
        self, function: PerRecord, devices: Sequence[Device], options: Options | None, key: str | None
    ) -> None:
        self._devices, self._options, self._key = tuple(devices), options, key
        self._function, self._mesh = function, Mesh(np.array(devices), ("records",))
        self._compiled: dict[tuple[Tiling, Shapes, Tables], Any] = {}
        self._single = jax.device_put(np.int32(0), devices[0]).sharding
        self._lock = threading.Lock()
        self.compile_seconds = 0.0

    def share(self, tree: Any) -> Any:
        """Put on every device what all records share."""
        return jax.device_put(tree, self._sharding(_WHOLE))

    def traceable(self, batch: Batch, tiling: Tiling) -> tuple[Any, Any, Any]:
        """The function of (shared, inputs, counts), and the shapes of the last two."""
        function, tables = self._function, batch.tables

        def per_record(shared: Any, inputs: tuple[Any, ...]) -> Any:
            return function(shared, looked_up(inputs, tables, jnp))

        run, devices, sharding = tiled(per_record, tiling), self._mesh.size, self._sharding(_BY_RECORD)
        if devices > 1:
            specs = (_WHOLE, _BY_RECORD, _BY_RECORD)
            run = jax.shard_map(run, mesh=self._mesh, in_specs=specs, out_specs=_BY_RECORD, check_vma=False)
        like = partial(jax.ShapeDtypeStruct, sharding=sharding)
        inputs = tuple(like((devices * tiling.size, *x.shape[1:]), x.dtype) for x in batch.inputs)
        return run, inputs, like((devices,), np.int32)

    def compile(self, shared: Any, batch: Batch, tiling: Tiling) -> Any:
        key = tiling, batch.shapes, batch.tables
        with self._lock:
            if key not in self._compiled:
                start = time.perf_counter()
                self._compiled[key] = self._load_or_compile(shared, batch, tiling)
                self.compile_seconds += time.perf_counter() - start
            return self._compiled[key]

    def __call__(self, shared: Any, batch: Batch, tiling: Tiling) -> Any:
        """The function's arrays, on the host and stacked over the records of `batch`."""
        starts = tiling.size * np.arange(self._mesh.size)
        counts = np.clip(batch.count - starts, 0, tiling.size).astype(np.int32)
        padded = tuple(_padded(array, tiling.size * self._mesh.size) for array in batch.inputs)
        placed = jax.device_put((padded, counts), self._sharding(_BY_RECORD))
        results = self.compile(shared, batch, tiling)(shared, *placed)
        return jax.tree.map(lambda rows: rows[: batch.count], jax.device_get(results))

    def _load_or_compile(self, shared: Any, batch: Batch, tiling: Tiling) -> Any:
        function, *shapes = self.traceable(batch, tiling)
        platform = self._devices[0].platform

        def build(jitted: Any) -> Any:
            return compile_batches(jitted.lower(shared, *shapes), platform, self._options, tiling.one_thread)

        types = types_of((shared, shapes))
        facts = self._key and ("batches", self._key, tiling, self._options, types, batch.tables)
        return load_or_compile(function, build, self._devices, facts)

    def _sharding(self, spec: PartitionSpec) -> Any:
        if self._mesh.size == 1:
            return self._single
        return NamedSharding(self._mesh, spec)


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
        return lax.fori_loop(np.int32(0), (count.reshape(()) + width - 1) // width, advance, empty)

    return run

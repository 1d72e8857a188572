"""Run the integer model that a twin's parameters stand for, even while JAX traces those parameters."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxlib.xla_client import make_cpu_client

from ...graph.names import Place
from ...ops.core.registry import NeedsValues
from ...ops.quantized.values import dequantize, quantize
from ...runtime.evaluation import evaluate
from ...runtime.evaluator import numerics
from ...runtime.executable import Executable
from ...runtime.frame import Check, any_fault
from .export import checked_params, rounded_graph
from .retracing import call_retraced
from .twin_graph import Params, TwinGraph

Activations = tuple[dict[Place, Any], dict[Check, Any]]
"""The entry subgraph's activations as real values, and the faults."""

_KEPT_MODELS = 4


class IntegerRun:
    """Integer kernels work out their multipliers and tables on the host, so they need the scales' values."""

    def __init__(self, twin: TwinGraph) -> None:
        self._twin = twin
        leaves, self._tree = jax.tree.flatten(twin.stored_params())
        self._shapes = [leaf.shape for leaf in leaves]
        self._executable = lru_cache(_KEPT_MODELS)(self._built)
        self._host_executable = lru_cache(1)(self._built)  # its arrays are on another device

    def __call__(self, params: Params, inputs: Sequence[Any]) -> Activations:
        """Run with these parameters. The results have no derivative."""
        is_changing = _is_traced(params)
        params, inputs = jax.tree.map(
            lambda x: lax.stop_gradient(x) if _is_traced(x) else x, (params, inputs)
        )
        if _is_traced(params):
            return self._by_callback(params, inputs)
        leaves = jax.tree.leaves(checked_params(self._twin, params))
        executable = self._executable(b"".join(leaf.tobytes() for leaf in leaves))
        if is_changing:  # compiling each would take far longer than a step of training
            with suppress(NeedsValues):
                return call_retraced(partial(self._run, executable), inputs)
        return self._run(executable, inputs, is_compiled=True)

    def _built(self, packed: bytes) -> Executable:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes], dtype=int)
        parts = np.split(np.frombuffer(packed, np.float32), ends)
        params = jax.tree.unflatten(self._tree, map(np.reshape, parts, self._shapes))
        return Executable(rounded_graph(self._twin, params), self._twin.entry)

    def _run(self, executable: Executable, inputs: Sequence[Any], is_compiled: bool = False) -> Activations:
        evaluator = executable.capturing
        run = evaluator if is_compiled else partial(evaluate, evaluator.program, evaluator.hook)
        entry, tensors = executable.entry, executable.subgraph.tensors

        def convert(function: Any, index: int, value: Any) -> Any:
            is_real = (entry, index) in self._twin.quantized
            return function(jnp.asarray(value), tensors[index]) if is_real else value

        with numerics(executable.program):
            stored = [
                convert(quantize, *pair) for pair in zip(executable.subgraph.inputs, inputs, strict=True)
            ]
            result = run(executable.arguments(executable.stored_params()), stored, {})
            return {
                place: convert(dequantize, place[1], x) for place, x in result.notes.items()
            }, result.faults

    def _by_callback(self, params: Params, inputs: Sequence[Any]) -> Activations:
        packed = jnp.concatenate([jnp.ravel(leaf).astype(np.float32) for leaf in jax.tree.leaves(params)])
        shapes, _ = jax.eval_shape(partial(self._run, self._twin.integer), inputs)
        is_finite = jnp.isfinite(packed).all()
        values, failed = jax.pure_callback(
            self._on_host,
            jax.eval_shape(lambda shapes: (_narrow(shapes), jnp.zeros((), bool)), shapes),
            jnp.where(is_finite, packed, 0),
            _narrow(list(inputs)),
            vmap_method="expand_dims",
        )
        values = {place: _widened(value, shapes[place].dtype) for place, value in values.items()}
        return values, {(self._twin.entry, 0, "the integer model failed"): failed | ~is_finite}

    def _on_host(self, packed: Array, inputs: list[Array]) -> Any:
        with numerics(self._twin.integer.program), jax.default_device(_host_device()):
            return call_retraced(partial(self._mapped, np.asarray(packed)), [*map(np.asarray, inputs)])

    def _mapped(self, packed: np.ndarray, inputs: list[Array]) -> Any:
        """Each `vmap` has put an axis in front, of length 1 on what it does not map."""
        if packed.ndim == 1:
            dtypes = [tensor.dtype for tensor in self._twin.executable.subgraph.input_tensors]
            executable = self._host_executable(packed.tobytes())
            values, faults = self._run(executable, [*map(_widened, inputs, dtypes)])
            return _narrow(values), any_fault(faults)
        count = max([len(packed), *map(len, inputs)])
        inputs = [jnp.broadcast_to(x, (count, *x.shape[1:])) for x in inputs]
        if len(packed) == 1:
            return jax.vmap(partial(self._mapped, packed[0]), axis_size=count)(inputs)
        rows = [self._mapped(row, [x[n] for x in inputs]) for n, row in enumerate(packed)]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *rows)


@cache
def _host_device() -> Any:
    """A CPU device with a queue of its own.

    JAX's admits 32 programs. A training loop that runs ahead fills it with steps that wait for the callback,
    which would then wait for a place in it for ever.
    """
    client: Any = make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _narrow(tree: Any) -> Any:
    """A callback would cut 64-bit numbers to 32 bits, so they cross as pairs."""
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, np.uint32) if _is_wide(x.dtype) else x, tree)


def _widened(value: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(value, dtype) if _is_wide(dtype) else value


def _is_wide(dtype: np.dtype) -> bool:
    return dtype in (np.int64, np.uint64, np.float64)

"""What leaves the device for each record."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..graph import Tensor
from ..graph.names import Place
from ..ops.quantized.values import dequantize
from ..ops.quantized.via_float import is_real
from ..runtime.frame import Freedom, Hook, Result
from .grids import Span
from .joint import Joint
from .layer_measures import LayerMeasures, measure_layers
from .sums import Sums, ordinary, sums_of, total

TOP = 5


class OutputMeasures(NamedTuple):
    sums: Sums
    absolute: Any
    peak: Any
    interval: Any
    top: Any  # [2, k]: each model's indices of its largest values
    classes: Any  # the length of a vector of scores, 1 for a class number, and 0 for any other output


class Measures(NamedTuple):
    outputs: list[OutputMeasures | None]  # None if the shapes differ in this record
    layers: LayerMeasures | None


@dataclass(frozen=True)
class Fence(Hook):
    """Has a CPU compute each quantized tensor once.

    XLA would copy the long integer arithmetic behind one into each of its readers, and compile for minutes.
    """

    @property
    def freedom(self) -> Freedom:
        return Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, None]:
        if isinstance(value, np.ndarray) or value.dtype not in (np.int8, np.uint8, np.int16):
            return value, None
        return lax.platform_dependent(value, cpu=lax.optimization_barrier, default=lambda same: same), None


@dataclass(frozen=True, eq=False)
class Measurer:
    joint: Joint
    spans: tuple[Span | None, ...]  # for each layer

    def __call__(self, result: Result) -> Measures:
        values, joint = result.outputs, self.joint
        tensors = joint.graph.subgraphs[0].output_tensors
        outputs = [
            _output(*(_real(jnp.asarray(values[i]), tensors[i]) for i in (probe.first, probe.second)))
            for probe in joint.outputs
        ]
        inputs = [values[position] for position in joint.inputs]
        return Measures(outputs, measure_layers(values, tensors, joint.layers, self.spans, inputs))


def _real(values: Any, tensor: Tensor) -> Any:
    if tensor.dtype.kind == "c":
        return jnp.stack([values.real, values.imag], axis=-1)
    return dequantize(values, tensor) if is_real(tensor) else values


def _output(first: Any, second: Any) -> OutputMeasures | None:
    if jnp.squeeze(first).shape != jnp.squeeze(second).shape:
        return None
    a, b = (values.reshape(-1).astype(np.float32) for values in (first, second))
    sums, difference = sums_of(a, b)
    low = jnp.where(ordinary(a), a, np.inf).min(initial=np.inf)
    high = jnp.where(ordinary(a), a, -np.inf).max(initial=-np.inf)
    is_whole = jnp.issubdtype(first.dtype, jnp.integer) and jnp.issubdtype(second.dtype, jnp.integer)
    if is_whole and a.size == 1:
        top, classes = jnp.stack([a, b]).astype(np.int32), 1
    else:
        # top_k puts -0.0 after 0.0, where a tie should go to the lower index.
        scores = [jnp.where(jnp.isnan(v), -np.inf, jnp.where(v == 0, 0, v)) for v in (a, b)]
        top = jnp.stack([lax.top_k(values, min(TOP, a.size))[1] for values in scores])
        classes = a.size if jnp.squeeze(first).ndim == 1 and not is_whole else 0
    distance = jnp.abs(difference)
    return OutputMeasures(sums, total(distance), distance.max(initial=0), high - low, top, np.int32(classes))

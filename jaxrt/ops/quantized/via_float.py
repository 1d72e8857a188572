"""Dequantize, run the float kernel, requantize. Quantized constants are decoded once, on the host.

One step's difference grows through later layers, so the result must not depend on what XLA fuses. Operands
are rounded to float32 before the kernel sees them, and sums, whose order is XLA's choice, are float64.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from ...errors import UnsupportedError
from ...graph import Tensor, TensorType, Usage
from ...graph.kinds import kinds
from ..core.binding import Call, plain_call
from ..core.node import Node
from ..core.registry import Kernel, Require
from .fixed_point import single
from .grid import Grid, grid
from .legacy import as_signed, round_rows
from .registry import NoIntegerForm
from .reuse import reused
from .values import dequantize, quantize, real_values, table

_WIDE_RESULTS = ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D")
_SUMMING = kinds(
    "AVERAGE_POOL_2D BATCH_MATMUL CONV_2D CUMSUM DEPTHWISE_CONV_2D FULLY_CONNECTED INSTANCE_NORM "
    "L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOG_SOFTMAX MEAN REDUCE_PROD RESIZE_BILINEAR "
    "RMS_NORM ROPE SOFTMAX SUM TRANSPOSE_CONV"
)


@dataclass(frozen=True, eq=False)
class _FloatNode(Node):
    """The operator as its float kernel should see it."""

    float_inputs: tuple[Tensor | None, ...]
    float_outputs: tuple[Tensor, ...]

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.float_inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.float_outputs


def is_real(tensor: Tensor | None) -> bool:
    """Whether the integers stand for real numbers. On indices and shapes, a table is a leftover."""
    return tensor is not None and tensor.is_quantized and tensor.dtype.itemsize <= 2


def via_float(kernel: Kernel, node: Node) -> Call:
    siblings = node.graph.subgraphs[node.subgraph].tensors
    real_inputs = {
        p: as_signed(node, tensor) if p in kernel.weights else tensor
        for p, tensor in enumerate(node.inputs)
        if tensor
        and p not in kernel.host
        and (is_real(tensor) or (tensor.is_quantized and p in kernel.weights))
    }
    real_outputs = {
        p: tensor
        for p, tensor in enumerate(node.outputs)
        if is_real(tensor) or (tensor.is_quantized and node.operator.kind in _WIDE_RESULTS)
    }
    constants = {
        p: real_values(tensor, siblings)
        for p, tensor in real_inputs.items()
        if tensor.usage is Usage.CONSTANT and p not in kernel.mutates
    }
    varying = {p: tensor for p, tensor in real_inputs.items() if p not in constants}
    for tensor in (*varying.values(), *real_outputs.values()):
        if tensor.quantization and tensor.quantization.details_type:
            raise UnsupportedError(f"on activations with {tensor.quantization.details_type}")
        table(tensor)  # a damaged table is reported before anything runs

    inputs = [
        _as_float(t, constants.get(p)) if t and p in real_inputs else t for p, t in enumerate(node.inputs)
    ]
    in_double = node.operator.kind in _SUMMING and any(map(is_real, node.outputs))
    results_as = TensorType.FLOAT64 if in_double else TensorType.FLOAT32
    outputs = [_as_float(t, type=results_as) if p in real_outputs else t for p, t in enumerate(node.outputs)]
    view = _FloatNode(node.graph, node.subgraph, node.position, tuple(inputs), tuple(outputs))
    compute = plain_call(kernel, view).function
    stored_as = real_outputs | {
        len(outputs) + i: varying[p] for i, p in enumerate(kernel.mutates) if p in varying
    }

    signed = {p for p, tensor in real_inputs.items() if tensor is not node.inputs[p]}
    rounds_rows = node.operator.kind == "FULLY_CONNECTED" and 1 in signed

    def function(*values: Any, require: Require) -> tuple[Any, ...]:
        reals = list(values)
        for p, tensor in varying.items():
            reals[p] = _dequantize(values[p].astype(tensor.dtype), tensor)
        if rounds_rows:
            reals[0] = round_rows(reals[0], reals[1].shape[-1])
        if in_double:
            reals = [x.astype(np.float64) if x is not None and x.dtype == np.float32 else x for x in reals]
        results = compute(*reals, require=require)
        return tuple(_quantize(r, stored_as[p]) if p in stored_as else r for p, r in enumerate(results))

    return Call(function, kernel, constants)


def _dequantize(stored: Any, tensor: Tensor) -> Any:
    if not (isinstance(stored, Array) and is_real(tensor)):
        return dequantize(stored, tensor)
    return _scaled(stored, *(part.astype(np.float64) for part in table(tensor, stored.ndim)))


@reused
def _scaled(stored: Array, scale: Array, zero_point: Array) -> Array:
    return single((stored.astype(np.float64) - zero_point) * scale).astype(np.float32)


def _quantize(real: Any, tensor: Tensor) -> Any:
    real = single(real) if real.dtype == np.float64 else real  # XLA may drop a mere conversion
    found = traced_grid(real, tensor)
    return found.quantize(real) if found else quantize(real, tensor)


def traced_grid(values: Any, tensor: Tensor) -> Grid | None:
    """None unless the values are on a device and have one scale."""
    with suppress(NoIntegerForm):
        return grid(tensor) if isinstance(values, Array) else None
    return None


def _as_float(
    tensor: Tensor, values: np.ndarray | None = None, type: TensorType = TensorType.FLOAT32
) -> Tensor:
    raw = None if values is None else np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return replace(tensor, type=type, raw=raw, quantization=None, sparsity=None)

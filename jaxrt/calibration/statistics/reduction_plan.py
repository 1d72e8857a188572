"""Plan the cheapest reduction for each tensor that still gives its exact range.

Masking every tensor doubles the run time, so the quick plan takes a plain minimum and maximum, and a
batch is done again with masks if anything looks unusual. A NaN does not show in a plain minimum, so
it takes a sum as well; but not after an operator that cannot make a NaN from finite values below BOUND.
The first NaN of a record is then either caught by a sum, or preceded by a tensor that was measured
rightly and found beyond BOUND.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ...graph import Graph, Operator, Subgraph, Tensor, TensorType, Usage
from ...graph.kinds import COPYING, REARRANGING, kinds
from ...graph.names import Place
from ...ops.core.fused import CLAMPS
from ...ops.core.registry import ELEMENTWISE, kernel_of

BOUND = 1e12  # sums of products of two such values stay finite for any size of tensor

_PADDING = {"PAD", "PADV2"}
# These hand an attention mask's or a padding's extreme values on.
_KEEPING_MASKS = (
    COPYING
    | _PADDING
    | kinds("ADD SUB MUL NEG MINIMUM SELECT SELECT_V2 CONCATENATION FILL GATHER CAST DEQUANTIZE")
)
_MAKING_NO_NAN = (_KEEPING_MASKS - {"GATHER", "CAST", "DEQUANTIZE"}) | set(CLAMPS) | {
    "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "AVERAGE_POOL_2D",
    "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MAXIMUM", "ABS", "SQUARE", "SUM",
    "SQUARED_DIFFERENCE", "LOGISTIC", "TANH", "HARD_SWISH", "GELU", "PRELU", "LEAKY_RELU", "SOFTMAX",
}  # fmt: skip


class Reduction(Enum):
    PLAIN = "minimum and maximum"
    GUARDED = "minimum, maximum and sum"
    MASKED = "unusual values left out and counted"


@dataclass(frozen=True)
class Measured:
    """`order` lists the axes as they lie in memory once transposes are cancelled; () if that is as they are.

    It is None under control flow, where a tensor's shape may change from one execution to the next.
    """

    reduction: Reduction
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Derived:
    """The range is that of `source`, clamped to [low, high] or joined with a padding value."""

    source: Place
    low: float | None = None
    high: float | None = None
    padding: float | None = None


Plan = tuple[tuple[Place, Measured | Derived], ...]
"""How each float tensor is measured, sources before what derives from them."""


def quick_plan(graph: Graph, entry: int) -> Plan:
    plan: dict[Place, Measured | Derived] = {}
    for s in graph.reachable(entry):
        subgraph = graph.subgraphs[s]
        orders = _memory_orders(subgraph) if s == entry else {}
        for tensor in (tensor for tensor in subgraph.input_tensors if tensor.type.is_float):
            plan[s, tensor.index] = Measured(Reduction.GUARDED, orders.get(tensor.index))
        extreme = {t.index for t in subgraph.tensors if t.usage is Usage.CONSTANT and _is_extreme(t)}
        unseen = _changed_in_place(subgraph)
        for op in subgraph.operators:
            meets_extremes = not extreme.isdisjoint(op.inputs)
            for tensor in (subgraph.tensors[index] for index in op.outputs if index >= 0):
                if not tensor.type.is_float:
                    continue
                reduction, derived = Reduction.GUARDED, None
                if meets_extremes and op.kind in _KEEPING_MASKS:
                    extreme.add(tensor.index)
                    reduction = Reduction.MASKED
                if unseen.isdisjoint(op.inputs):
                    if not meets_extremes and _makes_no_nan(op, tensor):
                        reduction = Reduction.PLAIN
                    if s == entry:  # elsewhere a tensor may be computed many times, or never
                        derived = _derivation(subgraph, s, op, plan, extreme)
                plan[s, tensor.index] = derived or Measured(reduction, orders.get(tensor.index))
    return tuple(plan.items())


def _memory_orders(subgraph: Subgraph) -> dict[int, tuple[int, ...]]:
    """Elementwise operators keep the layout that their input had before it was transposed."""
    orders: dict[int, tuple[int, ...]] = dict.fromkeys(range(len(subgraph.tensors)), ())
    for op in (op for op in subgraph.operators if op.inputs and op.outputs):
        before = next((orders[index] for index in op.inputs if orders.get(index)), ())
        if op.kind in ELEMENTWISE and before:
            orders[op.outputs[0]] = before
        elif op.kind == "TRANSPOSE" and (given := subgraph.tensors[op.inputs[-1]]).usage is Usage.CONSTANT:
            axes = given.data.reshape(-1).tolist() if given.type.is_integer else []
            if sorted(axes) == list(range(len(before or axes))):
                orders[op.outputs[0]] = tuple(map(axes.index, before or range(len(axes))))
    return orders


def _is_extreme(constant: Tensor) -> bool:
    if constant.size == 0 or not constant.used_by or not constant.type.is_numeric or constant.compression:
        return False
    if constant.is_quantized and constant.quantization:
        scales = constant.quantization.scale
        return not (scales and all(abs(scale) * 256**constant.dtype.itemsize < BOUND for scale in scales))
    if constant.type.is_integer or constant.dtype.kind in "bc":
        return False
    values = constant.data.astype(np.float32, copy=False)
    return not (values.min() > -BOUND and values.max() < BOUND)


def _changed_in_place(subgraph: Subgraph) -> set[int]:
    """Tensors that an operator may read with values other than those that were measured."""
    changed = {tensor.index for tensor in subgraph.tensors if tensor.usage is Usage.VARIABLE}
    for op in subgraph.operators:
        mutates = kernel.mutates if (kernel := kernel_of(op)) else ()
        changed.update(
            index for position, index in enumerate(op.inputs) if position in mutates and index >= 0
        )
    return changed


def _makes_no_nan(op: Operator, output: Tensor) -> bool:
    factors = [value for value in op.options.values() if isinstance(value, float)]
    return (
        op.kind in _MAKING_NO_NAN
        and output.type is TensorType.FLOAT32
        and all(abs(f) < BOUND for f in factors)
        and op.options.get("beta", 0) >= 0  # or SOFTMAX's powers can overflow
    )


def _derivation(
    subgraph: Subgraph, s: int, op: Operator, plan: Mapping[Place, Measured | Derived], extreme: set[int]
) -> Derived | None:
    if not op.inputs or (source := (s, op.inputs[0])) not in plan:
        return None
    if {subgraph.tensors[index].type for index in (op.inputs[0], op.outputs[0])} != {TensorType.FLOAT32}:
        return None
    if op.kind in REARRANGING:
        return Derived(source)
    if op.inputs[0] in extreme:
        return None
    if op.kind in CLAMPS:
        return Derived(source, *CLAMPS[op.kind])
    if op.kind in _PADDING:
        if len(op.inputs) < 3 or op.inputs[2] < 0:
            return Derived(source, padding=0.0)
        value = subgraph.tensors[op.inputs[2]]
        if value.usage is Usage.CONSTANT and value.size == 1 and value.type is TensorType.FLOAT32:
            return None if np.isnan(value.scalar) else Derived(source, padding=value.scalar)
    return None

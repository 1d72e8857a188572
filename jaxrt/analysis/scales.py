"""Read facts off a model's scales: which operators round, what a layer can store, and wrong biases."""

from collections.abc import Sequence

import numpy as np

from ..errors import quoted
from ..graph import Operator, Subgraph, Tensor, Usage
from ..graph.kinds import SELECTING
from ..ops.quantized.values import limits, table
from ..ops.quantized.via_float import is_real
from .matching import Chain

_INPUT_AND_BIAS = {
    "CONV_2D": (0, 2),
    "DEPTHWISE_CONV_2D": (0, 2),
    "FULLY_CONNECTED": (0, 2),
    "TRANSPOSE_CONV": (2, 3),
}
_BIAS_TOLERANCE = 0.01

Span = tuple[float, float, float]
"""The lowest and the highest value that can be stored, and the step."""


def keeps_scale(op: Operator, output: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether the operator only picks among values that have its output's scale, and so rounds nothing."""
    if op.kind not in SELECTING or not is_real(output):
        return False
    sources = [tensors[i] for i in op.inputs if i >= 0 and is_real(tensors[i])]
    sources = [tensor for tensor in sources if tensor.usage is not Usage.CONSTANT]
    return bool(sources) and all(
        tensor.type is output.type and all(map(np.array_equal, table(tensor), table(output)))
        for tensor in sources
    )


def reads_stored_values(op: Operator, tensors: Sequence[Tensor]) -> bool:
    """Whether the operator passes between quantized integers and bare numbers, which has no float form."""
    operands = [tensors[i] for i in (*op.inputs, *op.outputs) if i >= 0]
    quantized = {tensor.type for tensor in operands if is_real(tensor)}
    bare = {tensor.type for tensor in operands if not is_real(tensor)}
    return bool(quantized & bare) or (op.kind == "CAST" and bool(quantized) and any(t.is_float for t in bare))


def stored_as(chain: Chain) -> Tensor:
    """The coarsest of the tensors that a layer's values pass through."""
    return max(chain, key=lambda tensor: float(table(tensor)[0].max()) if is_real(tensor) else -1.0)


def covered(chain: Chain) -> Span | None:
    """The values that every tensor of the chain can store, and the coarsest step. None if all are float."""
    spans = []
    for tensor in filter(is_real, chain):
        scale, zero_point = table(tensor)
        low, high = ((limit - zero_point) * scale.astype(np.float64) for limit in limits(tensor))
        spans.append((float(low.min()), float(high.max()), float(scale.max())))
    if not spans:
        return None
    lows, highs, steps = zip(*spans, strict=True)
    return max(lows), min(highs), max(steps)


def bias_faults(subgraph: Subgraph) -> list[str]:
    """A warning for each bias with a wrong scale. Integer kernels ignore it, so no layer alone shows it."""
    faults = []
    for op in subgraph.operators:
        x, b = _INPUT_AND_BIAS.get(op.kind, (0, len(op.inputs)))
        if b >= len(op.inputs) or op.inputs[b] < 0:
            continue
        source, weights, bias = (subgraph.tensors[op.inputs[position]] for position in (x, 1, b))
        if not all(
            t.is_quantized and t.quantization and t.quantization.scale for t in (source, weights, bias)
        ):
            continue
        expected, found = table(source)[0].max() * table(weights)[0].max(), table(bias)[0].max()
        if bias.raw is not None and bias.raw.any() and abs(found - expected) > _BIAS_TOLERANCE * expected:
            faults.append(
                f"the bias of {quoted(subgraph.tensors[op.outputs[0]].name)} has scale {found:.6g}, but the "
                f"scales of its input {quoted(source.name)} and its weights multiply to {expected:.6g}, so "
                "integer kernels add a wrong bias. Quantize again instead of changing one scale."
            )
    return faults

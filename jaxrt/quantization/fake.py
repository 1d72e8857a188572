"""Make a fake-quantized graph: a float one with a QUANTIZE and a DEQUANTIZE wherever integers were."""

import numpy as np

from ..graph import Graph
from ..graph.edit.draft import Draft, Op, Value
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.kinds import kinds
from ..ops.core.registry import KERNELS
from ..ops.quantized.values import table
from .preparation import decoded
from .rules import FILTERED
from .scales import FLOAT32

# ONE's own list of what hands on values that are already rounded. It equals no family of graph/kinds.py.
_UNROUNDED = kinds(
    """CAST CONCATENATION PACK UNPACK SPLIT SPLIT_V GATHER SLICE STRIDED_SLICE RESHAPE TRANSPOSE
    DEPTH_TO_SPACE SPACE_TO_DEPTH"""
)


def fake_quantize(graph: Graph) -> Graph:
    drafts = open_drafts(graph)
    for draft in drafts:
        _fake_quantize(draft)
    return close_drafts(graph, drafts)


def _fake_quantize(draft: Draft) -> None:
    ops = draft.operators()
    real = {value: _rounded(value) for value in draft.inputs if value.is_quantized}
    for op in ops:
        was_quantized = any(value.is_quantized for value in op.operands)
        for position, value in enumerate(op.inputs):
            if value and value.is_constant and _is_real(value, op, position):
                op.inputs[position] = _folded(value, draft)
            elif value and value.tensor.is_variable and value.is_quantized:
                value.update(type=FLOAT32, quantization=None, raw=None)
        for value in op.outputs:
            if not (
                value.is_quantized or (value.tensor.is_quantized and op.kind in (*FILTERED, "BATCH_MATMUL"))
            ):
                continue
            if op.kind == "QUANTIZE":
                real[value] = value.converted("_FQ_Dequantize", FLOAT32)
            elif op.kind in _UNROUNDED:
                value.update(type=FLOAT32)
            else:
                real[value] = _rounded(value)
        if op.kind == "DEQUANTIZE" and (source := real.get(op.sources[0], op.sources[0])).is_float:
            real[op.outputs[0]] = source
        elif op.kind == "CAST":
            op.set_options(
                in_data_type=real.get(op.sources[0], op.sources[0]).type, out_data_type=op.outputs[0].type
            )
        if was_quantized:
            op.intermediates = []
    real |= {
        value: _folded(value, draft) for value in draft.outputs if value.is_constant and value.is_quantized
    }
    draft.redirect(real)


def _is_real(constant: Value, op: Op, position: int) -> bool:
    """Whether it stands for real numbers. A 32- or 64-bit bias does; an index with a leftover scale not."""
    kernel = KERNELS.get(op.operator.label)
    is_bias = op.kind in FILTERED and position == FILTERED[op.kind].bias
    is_weight = is_bias or op.kind == "DEQUANTIZE" or bool(kernel and position in kernel.weights)
    return constant.is_quantized or (constant.tensor.is_quantized and is_weight)


def _rounded(value: Value) -> Value:
    """Make `value` float, and return it after a round trip through its former type."""
    quantized = value.converted("_FQ_Quantize", value.type, value.table)
    value.update(type=FLOAT32, quantization=None)
    return quantized.converted("_FQ_Dequantize", FLOAT32)


def _folded(constant: Value, draft: Draft) -> Value:
    if constant.table.details_type:
        result = decoded(constant, draft)
    else:
        # ONE rounds a wide bias to float32 before scaling it.
        stored = constant.tensor.data
        scale, zero_point = table(constant.tensor, stored.ndim)
        result = constant.storing((stored - zero_point).astype(np.float32) * scale, FLOAT32)
    result.update(name=f"{constant.name}_DQ")
    return result

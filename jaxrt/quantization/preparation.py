"""Bring a float model to the form that the passes expect, and choose each operator's precision."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import UnsupportedError, quoted
from ..graph import Graph
from ..ops.quantized.values import real_values
from .draft import Draft, Op, Value, floats
from .litert import has_int8_kernel
from .rewriting import open_drafts
from .rules import has_integer_form
from .scales import FLOAT32, INT8
from .settings import Precision, Settings

FLOAT = Precision(FLOAT32)
_SHUFFLED_ROWS = 16


def open_float_drafts(graph: Graph) -> list[Draft]:
    """Drafts whose weights are plain float32 constants, however the file stores them."""
    drafts = open_drafts(graph)
    for draft in drafts:
        fold_weights(draft)
        for value in draft.activations():
            if value.is_quantized:
                raise UnsupportedError(
                    f"the model is already quantized: tensor {quoted(value.name)} is {value.type}. "
                    "Start from the float model."
                )
        for op in filter(lambda op: floats(op.outputs) and op.kind != "CAST", draft.operators()):
            op.inputs = [decoded(v, draft) if v and _is_packed_weight(v) else v for v in op.inputs]
    return drafts


def _is_packed_weight(value: Value) -> bool:
    is_narrow_float = value.type.is_float and value.tensor.dtype.itemsize < 4
    return value.is_constant and (value.is_quantized or is_narrow_float or value.type.name.startswith("GGML"))


def decoded(constant: Value, draft: Draft) -> Value:
    return constant.storing(real_values(constant.tensor, draft.subgraph.tensors), FLOAT32)


def fold_weights(draft: Draft) -> None:
    """Replace DENSIFY and DEQUANTIZE of a constant by the result, and undo shuffled storage."""
    folded: dict[Value, Value] = {}
    for op in draft.operators():
        op.inputs = [folded.get(value, value) if value else None for value in op.inputs]
        if op.kind in ("DENSIFY", "DEQUANTIZE") and (source := op.sources[0]).is_constant:
            result = op.outputs[0]
            if op.kind == "DENSIFY":
                folded[result] = result.storing(source.tensor.data, source.type, source.tensor.quantization)
            elif source.type.is_float or source.tensor.is_quantized:
                folded[result] = result.storing(decoded(source, draft).tensor.data, result.type)
        elif op.operator.options.get("weights_format") == "SHUFFLED16x1FLOAT32" and op.sources[1].is_constant:
            stored = op.sources[1].tensor.data
            rows = stored.reshape(-1, stored.shape[-1], _SHUFFLED_ROWS).swapaxes(1, 2).reshape(stored.shape)
            op.inputs[1] = op.sources[1].storing(rows, FLOAT32)
            op.set_options(weights_format="DEFAULT")
    draft.redirect(folded)


def requested_precision(op: Op, settings: Settings) -> Precision:
    named = [settings.layers[value.name] for value in op.outputs if value.name in settings.layers]
    return named[0] if named else settings.default


def precision_of(op: Op, settings: Settings) -> Precision:
    """What was asked for, or float where the operator has no such form."""
    precision = requested_precision(op, settings)
    possible = has_integer_form(op) and (precision.type is not INT8 or has_int8_kernel(op))
    return precision if possible else FLOAT


def clear_tables(drafts: Sequence[Draft]) -> None:
    for draft in drafts:
        for value in floats(draft.values):
            value.tensor = replace(value.tensor, quantization=None)

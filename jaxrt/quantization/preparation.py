"""Bring a float model to the form that the passes expect, and choose each operator's precision."""

from collections import Counter
from collections.abc import Sequence

from ..errors import UnsupportedError
from ..graph import Graph, Subgraph, Tensor, Usage
from ..graph.edit.draft import Draft, Op, Value, floats
from ..graph.edit.driver import apply_rules, rule
from ..graph.edit.opening import open_drafts
from ..ops.quantized.values import real_values
from .litert import has_int8_kernel
from .rules import has_integer_form
from .scales import FLOAT32, INT8
from .schemes import nearest_precision
from .seams import is_integer_already
from .settings import Precision, Settings

FLOAT = Precision(FLOAT32)
_SHUFFLED_ROWS = 16


def open_float_drafts(graph: Graph) -> list[Draft]:
    """Drafts whose float operators have plain float32 weights, however the file stores them."""
    drafts = open_drafts(graph)
    for draft in drafts:
        fold_weights(draft)
        for op in draft.operators():
            if floats(op.outputs) and op.kind != "CAST" and not is_integer_already(op):
                op.inputs = [decoded(v, draft) if v and _is_packed_weight(v) else v for v in op.inputs]
    rest = [op for draft in drafts for op in draft.operators() if not is_integer_already(op)]
    if (value := quantized_activation(graph)) and not any(floats(op.operands) for op in rest):
        raise UnsupportedError(
            f"the model is already quantized, as {value.describe()} is, and no operator is left in float32. "
            "Start from the float model."
        )
    return drafts


def quantized_activation(graph: Graph) -> Tensor | None:
    """One of the commonest type, if the model has any."""
    found = [
        tensor
        for subgraph in graph.subgraphs
        for tensor in subgraph.tensors
        if Value(tensor).is_quantized and _is_computed(tensor, subgraph)
    ]
    counts = Counter(tensor.type for tensor in found)
    return max(found, key=lambda tensor: counts[tensor.type], default=None)


def _is_computed(tensor: Tensor, subgraph: Subgraph) -> bool:
    if tensor.defined_by is None:
        return tensor.usage is Usage.INPUT
    return subgraph.operators[tensor.defined_by].kind != "DENSIFY"


def require_float(graph: Graph, work: str, advice: str) -> None:
    if tensor := quantized_activation(graph):
        raise UnsupportedError(
            f"{work} needs a float model, but {tensor.describe()} is already quantized. {advice}"
        )


def _is_packed_weight(value: Value) -> bool:
    is_narrow_float = value.type.is_float and value.tensor.dtype.itemsize < 4
    return value.is_constant and (value.is_quantized or is_narrow_float or value.type.name.startswith("GGML"))


def decoded(constant: Value, draft: Draft) -> Value:
    return constant.storing(real_values(constant.tensor, draft.subgraph.tensors), FLOAT32)


def fold_weights(draft: Draft) -> None:
    apply_rules(draft, [decode_constant, unshuffle_weights])


@rule("DENSIFY", "DEQUANTIZE")
def decode_constant(op: Op, draft: Draft) -> bool:
    source, result = op.sources[0], op.outputs[0]
    if not source.is_constant:
        return False
    if op.kind == "DENSIFY":
        draft.redirect({result: result.storing(source.tensor.data, source.type, source.tensor.quantization)})
    elif source.type.is_float or source.tensor.is_quantized:
        draft.redirect({result: result.storing(decoded(source, draft).tensor.data, result.type)})
    return not op.is_live


@rule("FULLY_CONNECTED")
def unshuffle_weights(op: Op, draft: Draft) -> bool:
    if op.options.get("weights_format") != "SHUFFLED16x1FLOAT32" or not op.sources[1].is_constant:
        return False
    stored = op.sources[1].tensor.data
    rows = stored.reshape(-1, stored.shape[-1], _SHUFFLED_ROWS).swapaxes(1, 2).reshape(stored.shape)
    op.inputs[1] = op.sources[1].storing(rows, FLOAT32)
    op.set_options(weights_format="DEFAULT")
    return True


def requested_precision(op: Op, settings: Settings) -> Precision:
    named = [settings.layers[value.name] for value in op.outputs if value.name in settings.layers]
    return named[0] if named else settings.default


def precision_of(op: Op, settings: Settings) -> Precision:
    """What was asked for. Where the operator has no such form: float, or if not faithful the nearest."""
    precision = requested_precision(op, settings)
    if not settings.is_faithful:
        return nearest_precision(op, precision)
    possible = has_integer_form(op) and (precision.type is not INT8 or has_int8_kernel(op))
    return precision if possible else FLOAT


def clear_tables(drafts: Sequence[Draft]) -> None:
    for draft in drafts:
        for value in floats(draft.values):
            if value.tensor.usage is not Usage.UNDEFINED:  # an integer LSTM's intermediates hold its scales
                value.update(quantization=None)

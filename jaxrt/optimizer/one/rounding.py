"""Remove operators that round. Unlike other rules, these change the model's results."""

from ...graph.edit.draft import Draft, Op, Value
from ...graph.edit.driver import rule
from ...graph.edit.patterns import produced_by
from ..building import substitute


def _before_pair(value: Value) -> Value | None:
    """The float tensor of which a QUANTIZE and a DEQUANTIZE make `value`."""
    dequantize = produced_by(value, "DEQUANTIZE")
    quantize = produced_by(dequantize.input(0), "QUANTIZE") if dequantize else None
    return quantize.sources[0] if quantize and quantize.sources[0].type is value.type else None


@rule("FAKE_QUANT")
def remove_fake_quant(op: Op, draft: Draft) -> bool:
    return substitute(op.outputs[0], op.sources[0])


@rule("DEQUANTIZE")
def remove_quantize_pair(op: Op, draft: Draft) -> bool:
    x = _before_pair(op.outputs[0])
    return x is not None and substitute(op.outputs[0], x)


@rule("QUANTIZE")
def remove_first_quantize_pair(op: Op, draft: Draft) -> bool:
    """The one before the pair that this operator begins."""
    x = _before_pair(op.sources[0])
    if not (x and all(reader.kind == "DEQUANTIZE" for reader in op.outputs[0].readers)):
        return False
    op.inputs[0] = x
    return True


@rule("QUANTIZE")
def merge_quantizes(op: Op, draft: Draft) -> bool:
    x, y = op.sources[0], op.outputs[0]
    if first := produced_by(x, "QUANTIZE"):
        op.inputs[0] = first.sources[0]
        return True
    grids = [(value.type, value.table.scale, value.table.zero_point, value.table.axis) for value in (x, y)]
    return grids[0] == grids[1] and substitute(y, x)

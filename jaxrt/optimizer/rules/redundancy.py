"""Remove operators that change nothing, or that repeat another."""

from ...graph.edit.draft import Draft, Op
from ...graph.edit.patterns import either_way
from ...graph.kinds import RESHAPING
from ..building import substitute
from ..matching import data, integers, is_constant, is_plain, is_twin, permutation, rule, scalar, source
from ..shapes import can_reshape_to, dims, fits_into, is_identity, static_shape

_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1, "POW": 1}


@rule()
def merge_duplicates(op: Op, draft: Draft) -> bool:
    """Common subexpression elimination. The tensors that come first in the file stay."""
    x = next((value for value in op.sources if not value.is_constant), None)
    for other in x.readers if x else ():
        if other is not op and is_twin(op, other) and is_plain(other):
            kept, gone = sorted((other, op), key=_seniority)
            if any([substitute(*pair) for pair in zip(gone.outputs, kept.outputs, strict=True)]):  # noqa: C419
                return True
    return False


def _seniority(op: Op) -> tuple[bool, bool, int]:
    index = op.outputs[0].tensor.index
    return not any(value.is_output for value in op.outputs), index < 0, index


@rule(*_NEUTRAL)
def remove_neutral_arithmetic(op: Op, draft: Draft) -> bool:
    """Adding zeros, or multiplying by ones."""
    operands = list(either_way(op))[: 2 if op.kind in ("ADD", "MUL") else 1]
    return op.activation == "NONE" and any(
        is_constant(other)
        and fits_into(other.tensor.shape, x)
        and (data(other) == _NEUTRAL[op.kind]).all()
        and substitute(op.outputs[0], x)
        for x, other in operands
    )


@rule(*RESHAPING)
def remove_idle_reshape(op: Op, draft: Draft) -> bool:
    x, y = op.sources[0], op.outputs[0]
    return can_reshape_to(dims(y)) and dims(x) == dims(y) and substitute(y, x)


@rule("TRANSPOSE")
def remove_idle_transpose(op: Op, draft: Draft) -> bool:
    order = permutation(op)
    return order is not None and is_identity(order) and substitute(op.outputs[0], op.sources[0])


@rule("SLICE", "STRIDED_SLICE", "TILE", "BROADCAST_TO", "PAD", "PADV2", "MIRROR_PAD")
def remove_idle_copy(op: Op, draft: Draft) -> bool:
    """A slice of everything, a padding of nothing, one tile."""
    x, y = op.sources[0], op.outputs[0]
    if op.kind == "STRIDED_SLICE" and min(integers(op.input(3)) or [-1]) < 0:
        return False
    pads_nothing = "PAD" in op.kind and not any(integers(op.input(1)) or [1])
    return (pads_nothing or static_shape(x) == static_shape(y) is not None) and substitute(y, x)


@rule("SPLIT", "SPLIT_V", "CONCATENATION")
def remove_single_part(op: Op, draft: Draft) -> bool:
    """A split into one part, or a concatenation of one."""
    parts = op.sources if op.kind == "CONCATENATION" else op.outputs
    x = op.sources[op.kind == "SPLIT"]
    return len(parts) == 1 and op.activation == "NONE" and bool(dims(x)) and substitute(op.outputs[0], x)


@rule("CAST")
def remove_idle_cast(op: Op, draft: Draft) -> bool:
    return op.sources[0].type is op.outputs[0].type and substitute(op.outputs[0], op.sources[0])


@rule("SELECT", "SELECT_V2")
def remove_constant_select(op: Op, draft: Draft) -> bool:
    """A mask that is true everywhere, or nowhere."""
    mask = op.sources[0]
    if not is_constant(mask) or data(mask).any() != data(mask).all():
        return False
    chosen = op.sources[1 if data(mask).all() else 2]
    shapes = [static_shape(value) for value in op.sources if value is not chosen]
    return all(s is not None and fits_into(s, chosen) for s in shapes) and substitute(op.outputs[0], chosen)


@rule("GATHER")
def remove_gather_guard(op: Op, draft: Draft) -> bool:
    """(index + n) mod n, which lets an index count from the end. Without it such an index is an error."""
    shape, remainder = dims(op.sources[0]), source(op.input(1), "FLOOR_MOD")
    if not (shape and remainder):
        return False
    size = shape[op.options.get("axis", 0)]
    for index, offset in either_way(source(remainder.input(0), "ADD")):
        if scalar(offset) == scalar(remainder.input(1)) == size and dims(index) == dims(op.sources[1]):
            op.inputs[1] = index
            return True
    return False

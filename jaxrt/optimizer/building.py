"""Make the tensors and operators that rules add, with true names, shapes and ranges.

A tensor of the file keeps its name only while it holds the same values in the same layout. A new one has
an index of -1, and an old name with a suffix, which `name_new_tensors` makes unique.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from ..circle.dialects import CIRCLE
from ..circle.tables import table_class, to_fields
from ..graph import Graph, Operator, Tensor, TensorType, Usage
from ..graph.edit.draft import RETURN, Draft, Op, Range, Value, computed
from .intervals import range_of
from .matching import is_plain, is_twin, permutation
from .shapes import Extent, broadcast_extents, composed, dims, extents, is_identity

TRANSPOSED = "/nhwc"
_OPTIONS_TABLES = {
    "ADD": "AddOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "BROADCAST_TO": "BroadcastToOptions",
    "CONCATENATION": "ConcatenationOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "GELU": "GeluOptions",
    "HARD_SWISH": "HardSwishOptions",
    "INSTANCE_NORM": "InstanceNormOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MEAN": "ReducerOptions",
    "MUL": "MulOptions",
    "PAD": "PadOptions",
    "RESHAPE": "ReshapeOptions",
    "RMS_NORM": "RmsNormOptions",
    "SUB": "SubOptions",
    "TRANSPOSE": "TransposeOptions",
}


@cache
def _defaults(table: str) -> dict[str, Any]:
    return to_fields(table, table_class(table)(), CIRCLE.type_codes)


def operator(kind: str, **options: Any) -> Operator:
    table = _OPTIONS_TABLES.get(kind)
    return configured(Operator(kind, (), (), table), **options)


def configured(old: Operator, **options: Any) -> Operator:
    """With these options changed. A file may have left out the whole table."""
    table = old.options_type or _OPTIONS_TABLES.get(old.kind)
    defaults = _defaults(table) if table else {}
    return replace(old, options_type=table, options={**defaults, **old.options, **options})


def can_fuse_activation(op: Op) -> bool:
    return "fused_activation_function" in configured(op.operator).options


def stored(name: str, values: Any, dtype: Any = np.float32) -> Value:
    """A new constant. It shares the memory of `values` where it can."""
    array = np.asarray(values, dtype, order="C")
    raw = array.reshape(-1).view(np.uint8)
    raw.flags.writeable = False
    type = TensorType.of(array.dtype)
    return Value(Tensor(name, array.shape, type, raw if raw.size else None, usage=Usage.CONSTANT))


def folded(old: Value, values: np.ndarray) -> Value:
    """A constant to read in place of `old`, with other values."""
    return stored(old.name.removesuffix("/folded") + "/folded", values, old.tensor.dtype)


def indices(owner: Value, role: str, values: Any) -> Value:
    return stored(f"{owner.name}/{role}", values, np.int32)


def derived(old: Value, suffix: str, axes: Sequence[Extent] | None, bounds: Range | None) -> Value:
    """A new tensor of the type of `old`, and by default of its shape. Nothing writes it yet."""
    value = old.copy(name=old.name + suffix, index=-1, quantization=None)
    if axes is not None:
        shape, signature = tuple(n for n, _ in axes), tuple(n for _, n in axes)
        value.update(shape=shape, shape_signature=signature if -1 in signature else None, has_shape=True)
    if bounds and value.is_float:
        value.set_range(bounds)
    return value


def emit(result: Value, made: Operator, inputs: Sequence[Value | None]) -> Value:
    """`result` as the output of a new operator, or the tensor in which the graph has those values already."""
    op = computed(result, made, inputs).producer
    assert op
    twin = next((r for r in op.sources[0].readers if is_plain(r) and is_twin(r, op)), None)
    return twin.outputs[0] if twin else result


def elementwise(
    kind: str, inputs: Sequence[Value], named: Value, suffix: str, bounds: Range | None = None
) -> Value:
    result = derived(named, suffix, broadcast_extents(inputs), bounds or range_of(kind, inputs))
    return emit(result, operator(kind), inputs)


def transposed(value: Value, order: Sequence[int]) -> Value:
    """Composed with a TRANSPOSE that writes `value`."""
    result = derived(value, TRANSPOSED, [extents(value)[axis] for axis in order], value.range)
    if value.producer and (earlier := permutation(value.producer)):
        value, order = value.producer.sources[0], composed(earlier, order)
    if is_identity(order):
        return value
    return emit(result, operator("TRANSPOSE"), [value, indices(result, "perm", order)])


def reshaped(value: Value, axes: Sequence[Extent]) -> Value:
    """At most one of the axes may vary."""
    result = derived(value, "/reshaped", axes, value.range)
    return value if dims(value) == dims(result) else emit(result, *_reshape(value, result))


def become_reshape(op: Op, value: Value) -> bool:
    op.become(*_reshape(value, op.outputs[0]))
    return True


def _reshape(value: Value, result: Value) -> tuple[Operator, list[Value]]:
    shape = result.tensor.signature
    return operator("RESHAPE", new_shape=shape), [value, indices(result, "shape", shape)]


def become_transpose(op: Op, value: Value, order: Sequence[int]) -> bool:
    op.become(operator("TRANSPOSE"), [value, indices(op.outputs[0], "perm", order)])
    return True


def substitute(old: Value, new: Value) -> bool:
    """Have the readers of `old` read `new`, which holds the same values. Says whether any could.

    An output of the model must keep its name, so `new` takes that name if it is free to. It also takes a
    name from the file in place of a made-up one.
    """
    can_rename = bool(new.producer and is_plain(new.producer) and not new.is_output)
    is_made_up = new.tensor.index < 0 <= old.tensor.index and not _is_transposed_original(new)
    if can_rename and (old.is_output or is_made_up):
        new.tensor = replace(old.tensor, quantization=old.tensor.quantization or new.tensor.quantization)
    uses = [(op, position) for op, position in old.uses if can_rename or op.kind != RETURN]
    for op, position in uses:
        op.inputs[position] = new
    return bool(uses)


def _is_transposed_original(value: Value) -> bool:
    """Such a name says more than that of the TRANSPOSE which it made needless."""
    return value.name.endswith(TRANSPOSED) and bool(value.producer and value.producer.kind != "TRANSPOSE")


def name_new_tensors(graph: Graph, drafts: Iterable[Draft]) -> None:
    """Not even the name of a tensor that is gone is used again."""
    taken = {tensor.name for subgraph in graph.subgraphs for tensor in subgraph.tensors}
    numbers: dict[str, count[int]] = {}
    for value in (value for draft in drafts for op in draft.operators() for value in op.operands):
        if value.tensor.index == -1:
            name = stem = value.name
            while name in taken:
                name = f"{stem}_{next(numbers.setdefault(stem, count(1)))}"
            taken.add(name)
            value.update(name=name, index=-2)  # new, and named

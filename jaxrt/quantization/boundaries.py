"""The types of a subgraph's inputs and outputs."""

from collections.abc import Sequence

from ..errors import UnsupportedError, quoted
from ..graph import Tensor, TensorType
from ..graph.edit.draft import Draft
from .propagation import converted_to
from .rules import Rules
from .scales import FLOAT32, TOP, activation_table


def types_for(
    tensors: Sequence[Tensor], given: Sequence[TensorType], default: TensorType, side: str
) -> list[TensorType]:
    """A type for each of the float model's inputs, or outputs. Only float32 ones can change."""
    if len(given) <= 1:
        given = [(given[0] if given else default) if t.type is FLOAT32 else t.type for t in tensors]
    if len(given) != len(tensors):
        raise UnsupportedError(
            f"Invalid number of {side} dtype. Found {len(given)}; give one for all, or {len(tensors)}."
        )
    for tensor, type in zip(tensors, given, strict=True):
        if type is not tensor.type and (tensor.type is not FLOAT32 or type not in TOP):
            raise UnsupportedError(
                f"Unsupported {side} type. {quoted(tensor.name)} is {tensor.type}, and cannot become {type}."
            )
    return list(given)


def set_input_types(draft: Draft, types: Sequence[TensorType], rules: Rules) -> None:
    changed = {
        v: type for v, type in zip(draft.inputs, types, strict=True) if v.is_quantized and v.type != type
    }
    draft.redirect({value: value.converted("_Quantize", value.type, value.table) for value in changed})
    for value, type in changed.items():
        assert value.range is not None
        # ONE leaves its table on a float input; LiteRT's users would take that for an instruction.
        leftover = None if rules.strict else value.table
        value.update(
            type=type, quantization=leftover if type.is_float else activation_table(value.range, type)
        )


def set_output_types(draft: Draft, types: Sequence[TensorType], rules: Rules) -> None:
    draft.outputs = [
        converted_to(value, type, rules) if value.range and value.type is not type else value
        for value, type in zip(draft.outputs, types, strict=True)
    ]

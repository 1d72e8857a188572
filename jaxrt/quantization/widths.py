"""Settle each operator's precision: equivalent forms, and operators that follow their neighbours."""

from collections.abc import Mapping

from ..graph import TensorType
from ..graph.edit.draft import Draft, Op, Value, floats
from .forms import equivalent_form
from .rules import picks
from .scales import FLOAT32, INT16
from .schemes import WIDE, has_kernel
from .seams import FloatPart
from .settings import Precision, Settings


def apply_forms(draft: Draft, layers: Mapping[Op, Precision]) -> dict[Op, Precision]:
    """The precisions afterwards. The parts of a form have that of the whole."""
    settled, pending = dict(layers), list(layers)[::-1]
    known = set(draft.operators())
    while pending:
        op = pending.pop()
        if op.is_live and settled[op].type.is_integer and (form := equivalent_form(op, settled[op])):
            form(op)
            parts = [op]
            for part in parts:
                fresh = {v.producer: None for v in part.sources if v.producer and v.producer not in known}
                known.update(fresh)
                parts += fresh
            settled |= dict.fromkeys(parts, settled[op])
            pending += parts
    return {op: settled[op] for op in draft.operators() if op in settled}


def follow_neighbours(draft: Draft, layers: dict[Op, Precision], settings: Settings, part: FloatPart) -> None:
    """Widen what only hands wide values to a wide reader, or only inspects them, unless it was named."""
    wide = WIDE[settings.default.target]

    def is_wide(type: TensorType) -> bool:
        return type in (INT16, FLOAT32)

    sources: set[Value] = {v for v, type in zip(draft.inputs, part.input_types, strict=True) if is_wide(type)}
    followers = []
    for op, precision in layers.items():
        follows = (
            not is_wide(precision.type)
            and (picks(op) or not floats(op.outputs))
            and not any(value.name in settings.layers for value in op.outputs)
            and sources.intersection(floats(op.sources))
            and has_kernel(op, wide, wide.target)
        )
        if follows:
            followers.append(op)
        if follows or is_wide(precision.type):
            sources.update(op.outputs)

    results = {v for v, type in zip(draft.outputs, part.output_types, strict=True) if is_wide(type)}
    for op in reversed(followers):
        readers = [layers[reader] for value in op.outputs for reader in value.readers if reader in layers]
        if (
            not floats(op.outputs)
            or results.intersection(op.outputs)
            or wide.type in [r.type for r in readers]
        ):
            layers[op] = wide

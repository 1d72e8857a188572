"""Fold each norm's gain and offset into the layers that read it, since those would not turn with a space."""

import numpy as np

from ...graph.edit.draft import Draft, Value
from ...optimizer.building import derived, folded, stored
from ...optimizer.layers import Layer, along_channels, layer_of
from ...optimizer.matching import data, is_plain, with_constant
from ..layers import channels, is_dense
from .rows import moves_rows


def fold_gains(draft: Draft) -> None:
    for op in reversed(draft.operators()):
        if not (is_plain(op) and op.kind in ("RMS_NORM", "MUL", "ADD") and op.activation == "NONE"):
            continue
        y = op.outputs[0]
        norm = layer_of(op)
        has_gain = norm and (norm.bias or (data(norm.filter) != 1).any())
        if norm and has_gain and _fold(y, data(norm.filter), data(norm.bias).ravel() if norm.bias else None):
            ones = stored(f"{norm.filter.name}/ones", np.ones(channels(y)))
            zeros = [stored(f"{norm.filter.name}/zeros", np.zeros(channels(y)))] if norm.bias else []
            op.inputs = [op.sources[0], ones, *zeros]
        for x, constant in with_constant(op) if op.kind != "RMS_NORM" else ():
            values = along_channels(constant, x, channels(y))
            is_vector = values is not None and values.size == channels(x) > 1
            if is_vector and _fold(y, *((values, None) if op.kind == "MUL" else (None, values))):
                draft.redirect({y: x})


def _fold(y: Value, gain: np.ndarray | None, offset: np.ndarray | None) -> bool:
    """Whether only layers read `y`. Those then expect it without the gain and the offset."""
    values, layers = [y], list[Layer]()
    for value in values:
        for op, position in value.uses:
            layer = layer_of(op) if is_dense(op) else None
            if position == 0 and moves_rows(op):
                values.append(op.outputs[0])
            elif position == 0 and layer and len(layer.filter.uses) == 1:
                layers.append(layer)
            else:
                return False
    for layer in layers:
        if offset is not None and offset.any():
            layer.shift(data(layer.filter) @ offset)
        if gain is not None:
            layer.op.inputs[1] = folded(layer.filter, data(layer.filter) * gain)
    for value in values:
        value.tensor = derived(value, "/normalized", None, None).tensor
    return True

"""Multiply the channels that a layer reads or writes by factors, and take those out of its weights."""

from collections.abc import Sequence

import numpy as np

from ...graph.edit.draft import Op, Value, computed
from ...optimizer.building import derived, folded, stored
from ...optimizer.layers import layer_of
from ...quantization.forms import new_operator
from ..layers import channels

BALANCED = "/balanced"


def scale_input(layers: Sequence[Op], factors: np.ndarray, may_change_layers: bool) -> None:
    """The factors go into an earlier norm or layer where one can take them, and into a new MUL otherwise."""
    x = layers[0].sources[0]
    path = _path_to_weights(x, may_change_layers) if set(x.readers) == set(layers) else []
    for op in path:
        op.outputs[0].tensor = derived(op.outputs[0], BALANCED, None, None).tensor
    if path and (source := layer_of(path[-1])):
        source.scale(factors)
    else:
        x = computed(
            derived(x, BALANCED, None, None), new_operator("MUL"), [x, stored(f"{x.name}/factors", factors)]
        )
    for op in layers:
        op.inputs = [x, folded(op.sources[1], op.sources[1].tensor.data / factors), *op.inputs[2:]]


def _path_to_weights(value: Value, may_change_layers: bool) -> list[Op]:
    """The operators back to weights that `value` is proportional to, channel by channel."""
    op = value.producer
    if op is None or op.activation not in ("NONE", "RELU"):
        return []
    if layer := layer_of(op):
        is_free = op.kind == "RMS_NORM" or (may_change_layers and len(layer.filter.uses) == 1)
        return [op] if is_free else []
    for source in op.sources if op.kind in ("MUL", "RELU") else ():
        is_private = len(source.uses) == 1 and channels(source) == channels(value)
        if is_private and (path := _path_to_weights(source, may_change_layers)):
            return [op, *path]
    return []


def scale_output(op: Op, factors: np.ndarray) -> None:
    """`op` becomes a MUL by the factors, after a layer that writes the quotients."""
    y = op.outputs[0]
    quotients = computed(derived(y, BALANCED, None, None), op.operator, op.inputs)
    op.become(new_operator("MUL"), [quotients, stored(f"{y.name}/factors", factors)])
    layer = layer_of(quotients.producer)
    assert layer is not None
    layer.scale(1 / factors)

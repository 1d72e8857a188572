"""Turn a twin's parameters into an integer graph."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...errors import DataError, quoted, warn
from ...graph import Graph, Quantization, Tensor
from ...graph.names import Place
from ...ops.quantized.values import limits, round_away, table
from .shared_scales import ScaleGroup
from .twin_graph import WEIGHTS, Params, TwinGraph, scale_of, unrounded_zero_point
from .unquantized import bias_scale


def integer_graph(twin: TwinGraph, params: Params) -> Graph:
    """Check the parameters and round them, with a warning if a bias may overflow."""
    graph = rounded_graph(twin, checked_params(twin, params))
    changed = {(s, index): graph.subgraphs[s].tensors[index] for s, index in twin.quantized}
    if crowded := [place for place in twin.bias_factors if _may_overflow(twin, place, changed)]:
        warn(
            f"the bias {quoted(changed[crowded[0]].name)} leaves its layer's integer sums no room, so they "
            f"may overflow on a device ({len(crowded)} such in all). Its input's or filter's scale is tiny "
            "beside it: raise that scale, or keep the bias as it was."
        )
    return graph


def checked_params(twin: TwinGraph, params: Params) -> Params:
    """As NumPy arrays, if they are finite and have their shapes."""
    stored = twin.stored_params()
    return {
        kind: {name: _checked(kind, name, value, stored[kind][name].shape) for name, value in named.items()}
        for kind, named in params.items()
    }


def rounded_graph(twin: TwinGraph, params: Params) -> Graph:
    """The integer graph. A tensor whose parameters have not changed stays the same, bit for bit."""
    stored = twin.stored_params()
    # With float activations the twin's own arithmetic gives its values, and exp must round as it does there.
    xp = np if twin.rounded else jnp
    changed: dict[Place, Tensor] = {}
    for group in twin.groups:
        changed |= {
            place: _with_new_scale(twin.quantized[place], group, params, xp) for place in group.places
        }

    for name, place in twin.weight_places.items():
        tensor, values = twin.tensor(place), params[WEIGHTS][name]
        unmoved = values == stored[WEIGHTS][name]
        if place in twin.group_of:
            group = twin.group_of[place]
            scale, zero_point = table(changed[place], values.ndim)
            steps = np.clip(_in_steps(values, scale) + zero_point, group.low, group.high)
            changed[place] = changed[place].with_data(steps.astype(tensor.dtype))
        elif place in twin.bias_factors:
            changed[place] = _bias(twin, place, changed, values, unmoved)
        elif place not in twin.quantized and not unmoved.all():
            changed[place] = tensor.with_data(values.astype(tensor.dtype))
    return twin.graph.with_tensors(changed)


def _may_overflow(twin: TwinGraph, place: Place, changed: dict[Place, Tensor]) -> bool:
    """Whether a value of the bias that has grown could take the sum past the end of its type."""
    bias, (data, filter) = changed[place], (changed[operand] for operand in twin.bias_factors[place])
    spans = [high - low for low, high in map(limits, (data, filter))]
    room = limits(bias)[1] - spans[0] * spans[1] * filter.size / bias.size
    now, before = (abs(tensor.data.astype(np.float64)) for tensor in (bias, twin.quantized[place]))
    # The worst case of a very wide layer is past the end with no bias at all, and never comes about.
    return bool(((now > before) & (now > max(room, limits(bias)[1] / 2))).any())


def _checked(kind: str, name: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    value = np.asarray(value, np.float32)
    if value.shape != shape:
        raise DataError(
            f"the twin's {kind} for {quoted(name)} have shape {list(value.shape)}, expected {list(shape)}. "
            "Of several twins that `vmap` has stacked, pick one."
        )
    if not np.isfinite(value).all():
        raise DataError(
            f"the twin's {kind} for {quoted(name)} hold NaN or infinity, which no integer stands for. "
            "Train with a lower learning rate."
        )
    return value


@np.errstate(over="ignore")
def _in_steps(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return round_away(np.clip(values / np.where(scale > 0, scale, np.float32(1)), -(2.0**63), 2.0**63))


def _with_new_scale(tensor: Tensor, group: ScaleGroup, params: Params, xp: Any) -> Tensor:
    scale = np.ravel(scale_of(group, params, xp))
    zero_point = np.ravel(np.clip(round_away(unrounded_zero_point(group, params)), group.low, group.high))
    if group.is_fixed or ((scale == group.scale.ravel()) & (zero_point == group.zero_point.ravel())).all():
        return tensor
    assert tensor.quantization is not None
    moved = replace(tensor.quantization, scale=tuple(scale.tolist()), zero_point=tuple(map(int, zero_point)))
    if moved.min or moved.max:
        low, high = (
            ((end - zero_point) * scale).astype(np.float32).tolist() for end in (group.low, group.high)
        )
        moved = replace(moved, min=tuple(low), max=tuple(high))
    return replace(tensor, quantization=moved)


def _bias(
    twin: TwinGraph, place: Place, changed: dict[Place, Tensor], values: np.ndarray, unmoved: np.ndarray
) -> Tensor:
    tensor, (data, filter) = twin.quantized[place], twin.bias_factors[place]
    before, scale = (bias_scale(side[data], side[filter]) for side in (twin.quantized, changed))
    low, high = limits(tensor)
    steps = np.clip(_in_steps(values, scale), low, min(high, 2**63 - 1024)).astype(tensor.dtype)
    # A float32 does not tell large integers apart.
    tensor = tensor.with_data(np.where(unmoved & (scale == before), tensor.data, steps))
    if np.array_equal(scale, before):
        return tensor
    axis = values.ndim - 1 if scale.size > 1 else 0
    return replace(
        tensor, quantization=Quantization(tuple(scale.ravel().tolist()), (0,) * scale.size, axis=axis)
    )

"""Means, sums and products along axes."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..core.binding import Call
from ..core.node import Node
from ..reductions import reduced_axes
from .fixed_point import Multiplier, divide_rounding, multiplier, rescale, rescale_coarsely, single, wide
from .grid import grids, symmetric
from .registry import INT8, INT16, UINT8, exact, integer_call
from .sums import sum_type
from .values import round_away


def _of_sums(node: Node, finish: Callable[[Array, int, bool], Array]) -> Call:
    """`finish` takes the sums of stored values, the count in each, and whether they pool an image."""
    keep_dims = node.operator.options.get("keep_dims", False)

    def run(x: Array, axes: np.ndarray) -> Array:
        over = reduced_axes(x, axes)
        count = math.prod(x.shape[axis] for axis in over)
        total = x.sum(over, sum_type(count << 8 * x.dtype.itemsize), keepdims=keep_dims)
        return finish(total, count, keep_dims and x.ndim == 4 and sorted(axes.flat) == [1, 2])

    return integer_call(node, run)


@exact("MEAN", "SUM", types=(INT8,))
def mean_or_sum(node: Node) -> Call:
    source, output = grids(node, 0)
    ratio = multiplier(float(source.scale) / float(output.scale))

    def finish(total: Array, count: int, _: bool) -> Array:
        factor = ratio
        if node.operator.kind == "MEAN" and count:
            shift = min(count.bit_length() - 1, 32, 31 + int(ratio.exponent))
            factor = Multiplier((int(ratio.significand) << shift) // count, int(ratio.exponent) - shift)
        return output.store(rescale(total - source.zero_point * count, factor))

    return _of_sums(node, finish)


@exact("MEAN", types=(UINT8,))
def uint8_mean(node: Node) -> Call:
    """ONE has three kernels, and each rounds in its own way."""
    source, output = grids(node, 0)
    ratio, zero_point = source.scale / output.scale, np.float32(source.zero_point)

    def finish(total: Array, count: int, pools_image: bool) -> Array:
        if not count:
            return output.store(total)
        if pools_image:
            factor = multiplier(source.scale / (np.float32(count) * output.scale))
            return output.store(
                rescale(total, factor) - int(round_away(zero_point * source.scale / output.scale))
            )
        if source == output:
            return output.store(total // count - source.zero_point)
        mean = single(single(total.astype(np.float64)) / float(np.float32(count)))
        return output.store(lax.round(single(single(mean * float(ratio)) - float(zero_point * ratio))))

    return _of_sums(node, finish)


@exact("MEAN", types=(INT16,))
def int16_mean(node: Node) -> Call:
    source, output = grids(node, 0)
    factor = multiplier(float(source.scale) / float(output.scale))

    def finish(total: Array, count: int, _: bool) -> Array:
        scaled = rescale(total - source.zero_point * count, factor)
        return symmetric(output).store(divide_rounding(scaled, max(count, 1)))

    return _of_sums(node, finish)


@exact("REDUCE_PROD", types=(INT8,))
def product(node: Node) -> Call:
    """Each factor brings an equal share of the rescaling, and is rounded in turn."""
    source, output = grids(node, 0)

    def run(x: Array, axes: np.ndarray) -> Array:
        over = sorted(reduced_axes(x, axes))
        count = math.prod(x.shape[axis] for axis in over)
        moved = jnp.moveaxis(wide(source.centred(x)), over, range(len(over)))
        terms = moved.reshape(count, *moved.shape[len(over) :])
        if count:
            factor = multiplier(float(source.scale) / float(output.scale) ** (1 / count))
            total = lax.fori_loop(1, count, lambda i, a: rescale_coarsely(a * terms[i], factor), terms[0])
            result = output.store(rescale_coarsely(total, factor))
        else:
            result = jnp.full(terms.shape[1:], output.between(1, 1).low, x.dtype)
        return jnp.expand_dims(result, over) if node.operator.options.get("keep_dims") else result

    return integer_call(node, run)

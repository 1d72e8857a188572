"""3x3 convolution of stride 1 by Winograd's minimal filtering (Lavin and Gray, 2016).

Tiles of m x m outputs take (m + 2)^2 products instead of 9 m^2. Rounding errors are a few times those of
the direct sum, but they go by the largest value of a tile: one that is huge or not finite spoils it all.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.convolution import convolve
from ...ops.core.windows import Pads
from ..registry import Context
from .convolution import THIN, conv_2d_kernel, filter_shape, is_ordinary, window_of, with_bias
from .rows import pad_by_rows

_GUARDED_PRODUCTS = 1 << 24  # in a layer; with fewer, only calibration's many records repay the compiling
_MAX_CONTRAST = 64  # between two cells of an image; the fainter keeps about four digits. ResNet-18 has 4

# The paper's B^T, G and A^T, by m.
_INPUT = {
    2: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    4: [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
}  # fmt: skip
_FILTER = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
_OUTPUT = {
    2: [[1, 1, 1, 0], [0, 1, -1, -1]],
    4: [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
}


def _is_large(node: Context) -> bool:
    if not (is_ordinary(node, (3, 3)) and (x := node.inputs[0])):
        return False
    channels = min(filter_shape(node)[::3])
    # Winograd takes long to compile, which a thin layer repays only on a larger image.
    least_side = 4 if channels >= 2 * THIN else 16
    return channels >= THIN and not any(0 <= size < least_side for size in x.signature[1:3])


def _transform_filters(filters: Any) -> Any:
    """OHWI to a matrix [in, out] for each cell of a tile."""
    outputs, _, _, depth = filters.shape
    # Larger tiles take four times the room of the filters, which must stay in cache.
    m = 4 if depth * outputs <= 128 * 128 else 2
    cells = np.kron(_FILTER[m], _FILTER[m]).astype(np.float32)
    return (cells @ filters.transpose(1, 2, 3, 0).reshape(9, -1)).reshape(-1, depth, outputs)


@conv_2d_kernel(when=lambda node: node.finite and _is_large(node), lay_out=_transform_filters)
@with_bias
def winograd(x: Array, matrices: Array, node: Context) -> Array:
    return _side_by_side(partial(_convolve, window_of(node).pads(x.shape)), x, matrices)


def _repays_a_guard(node: Context) -> bool:
    if not (node.guards and _is_large(node) and (x := node.inputs[0])):
        return False
    return x.size * 9 * filter_shape(node)[0] >= _GUARDED_PRODUCTS


@conv_2d_kernel(when=_repays_a_guard, lay_out=_transform_filters, as_stored=True)
def guarded_winograd(
    x: Array, matrices: Array, filters: Array, bias: Array | None = None, *, node: Context, **options: Any
) -> Array:
    """If a tile may be spoiled, the direct sum gives all the results again."""
    window = window_of(node)

    def checked(x: Array, matrices: Array, filters: Array) -> Array:
        def directly() -> Array:
            return convolve(x, lax.optimization_barrier(filters.transpose(1, 2, 3, 0)), "HWIO", window)

        y = lax.optimization_barrier(_convolve(window.pads(x.shape), x, matrices))
        return lax.cond(_is_trustworthy(y), lambda: y, directly)

    kernel = with_bias(lambda x, matrices, node: _side_by_side(checked, x, matrices, filters))
    return kernel(x, matrices, bias, node=node, **options)


def _is_trustworthy(y: Array) -> Array:
    """Whether all is finite, and no cell dwarfs another, as a mark for missing data would."""
    sizes = abs(y).sum(-1)
    faintest = jnp.where(sizes > 0, sizes, np.inf).min((1, 2))
    return jnp.isfinite(sizes.sum()) & (sizes.max((1, 2)) <= _MAX_CONTRAST * faintest).all()


def _side_by_side(function: Callable[..., Array], x: Array, *weights: Array) -> Array:
    """Under vmap, records join the image's own batch. Left to itself, it would transpose around products."""
    run = jax.custom_batching.custom_vmap(function)

    @run.def_vmap
    def _(count: int, is_batched: list[bool], x: Array, *weights: Array) -> tuple[Array, bool]:
        if any(is_batched[1:]):
            return jax.vmap(function, [0 if each else None for each in is_batched])(x, *weights), True
        y = run(x.reshape(-1, *x.shape[2:]), *weights)
        return y.reshape(count, x.shape[1], *y.shape[1:]), True

    return run(x, *weights)


def _convolve(margins: Pads, x: Array, matrices: Array) -> Array:
    m = math.isqrt(len(matrices)) - 2
    batch, side, depth, outputs = len(x), m + 2, *matrices.shape[1:]
    height, width = (size + sum(pair) - 2 for size, pair in zip(x.shape[1:3], margins, strict=True))
    rows, columns = -(-height // m), -(-width // m)
    (top, bottom), (left, right) = margins
    border = (top, bottom + rows * m - height), (left, right + columns * m - width)
    # Each barrier keeps XLA from computing a stage anew for every term of the next.
    x = pad_by_rows(x, border)
    x = lax.optimization_barrier(x.reshape(*x.shape[:2], -1))
    x = lax.optimization_barrier(_mix(_INPUT[m], _spaced(x, 1, side, m), 0))
    x = x.reshape(side, batch, rows, -1, depth)
    across = _mix_densely if depth <= 32 else _mix
    x = lax.optimization_barrier(across(_INPUT[m], _spaced(x, 3, side, m), 1))
    y = lax.optimization_barrier(x.reshape(side * side, -1, depth) @ matrices)
    y = y.reshape(side, side, batch, rows, columns, outputs)
    y = lax.optimization_barrier(across(_OUTPUT[m], jnp.unstack(y, axis=1), 4))
    y = _mix(_OUTPUT[m], jnp.unstack(y.reshape(side, batch, rows, -1)), 2)
    return y.reshape(batch, rows * m, -1)[:, :height, : width * outputs].reshape(batch, height, width, -1)


def _mix_densely(matrix: list[list[int]], parts: Sequence[Array], axis: int) -> Array:
    """The same with the zero terms, in one loop whose body is large enough to be vectorized."""
    factors = np.array(matrix, np.float32).T.reshape(len(parts), len(matrix), *[1] * (parts[0].ndim - axis))
    return reduce(jnp.add, (jnp.expand_dims(p, axis) * f for f, p in zip(factors, parts, strict=True)))


def _spaced(x: Array, axis: int, side: int, m: int) -> list[Array]:
    """For each place in a tile along `axis`, the cells at that place in every tile."""
    return [lax.slice_in_dim(x, start, start + x.shape[axis] - side + 1, m, axis) for start in range(side)]


def _mix(matrix: list[list[int]], parts: Sequence[Array], axis: int) -> Array:
    def term(factor: int, part: Array) -> Array:
        return part if factor == 1 else lax.mul(part, np.float32(factor))

    sums = [reduce(lax.add, (term(f, p) for f, p in zip(row, parts, strict=True) if f)) for row in matrix]
    return jnp.stack(sums, axis)

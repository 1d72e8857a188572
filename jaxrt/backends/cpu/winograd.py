"""3x3 convolution of stride 1 by Winograd's minimal filtering (Lavin and Gray, 2016).

Tiles of m x m outputs take (m + 2)^2 products instead of 9 m^2. Rounding errors are a few times those of
the direct sum, and a value that is not finite spoils its whole tile.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.core.windows import Pads
from ..registry import Context
from .convolution import THIN, conv_2d_kernel, filter_shape, is_ordinary, window_of, with_bias
from .rows import pad_by_rows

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
    if not (node.finite and is_ordinary(node, (3, 3)) and (x := node.inputs[0])):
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


@conv_2d_kernel(when=_is_large, lay_out=_transform_filters)
@with_bias
def winograd(x: Array, matrices: Array, node: Context) -> Array:
    margins, m = window_of(node).pads(x.shape), math.isqrt(len(matrices)) - 2

    @jax.custom_batching.custom_vmap
    def run(x: Array, matrices: Array) -> Array:
        return _convolve(x, matrices, margins, m)

    @run.def_vmap
    def side_by_side(count: int, is_batched: list[bool], x: Array, matrices: Array) -> tuple[Array, bool]:
        """Records join the image's own batch. Left to itself, vmap would transpose around the products."""
        if is_batched[1]:
            axes = 0 if is_batched[0] else None, 0
            return jax.vmap(lambda x, matrices: _convolve(x, matrices, margins, m), axes)(x, matrices), True
        y = run(x.reshape(-1, *x.shape[2:]), matrices)
        return y.reshape(count, x.shape[1], *y.shape[1:]), True

    return run(x, matrices)


def _convolve(x: Array, matrices: Array, margins: Pads, m: int) -> Array:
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

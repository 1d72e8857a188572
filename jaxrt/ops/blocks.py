"""Operators that move spatial blocks to and from the channels or the batch."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.operands import size_pairs, sizes
from .core.registry import operator
from .padding import pad


@operator("SPACE_TO_DEPTH")
def space_to_depth(x: Array, *, block_size: int = 0) -> Array:
    batch, height, width, channels = x.shape
    rows, columns = _blocks_in(height, block_size), _blocks_in(width, block_size)
    blocks = x.reshape(batch, rows, block_size, columns, block_size, channels)
    return blocks.swapaxes(2, 3).reshape(batch, rows, columns, block_size**2 * channels)


@operator("DEPTH_TO_SPACE")
def depth_to_space(x: Array, *, block_size: int = 0) -> Array:
    batch, rows, columns, depth = x.shape
    channels = _blocks_in(_blocks_in(depth, block_size), block_size)
    blocks = x.reshape(batch, rows, columns, block_size, block_size, channels)
    return blocks.swapaxes(2, 3).reshape(batch, rows * block_size, columns * block_size, channels)


@operator("SPACE_TO_BATCH_ND", host=(1, 2))
def space_to_batch(x: Array, block_shape: np.ndarray, paddings: np.ndarray) -> Array:
    block = sizes(block_shape)
    n = len(block)
    batch, rest = x.shape[0], x.shape[1 + n :]
    x = pad(x, np.array([(0, 0), *size_pairs(paddings, n), *[(0, 0)] * len(rest)]))
    counts = [_blocks_in(size, side) for size, side in zip(x.shape[1 : 1 + n], block, strict=True)]
    blocks = x.reshape(batch, *(size for pair in zip(counts, block, strict=True) for size in pair), *rest)
    moved = jnp.moveaxis(blocks, range(2, 2 * n + 1, 2), range(n))
    return moved.reshape(math.prod(block) * batch, *counts, *rest)


@operator("BATCH_TO_SPACE_ND", host=(1, 2))
def batch_to_space(x: Array, block_shape: np.ndarray, crops: np.ndarray) -> Array:
    block = sizes(block_shape)
    n = len(block)
    batch = _blocks_in(x.shape[0], math.prod(block))
    space = [count * side for count, side in zip(x.shape[1 : 1 + n], block, strict=True)]
    kept = [slice(a, size - b) for (a, b), size in zip(size_pairs(crops, n), space, strict=True)]
    if any(part.start > part.stop for part in kept):
        raise ValueError(f"crops {crops.tolist()} remove more than the sizes {space}")
    moved = jnp.moveaxis(x.reshape(*block, batch, *x.shape[1:]), range(n), range(2, 2 * n + 1, 2))
    return moved.reshape(batch, *space, *x.shape[1 + n :])[:, *kept]


def _blocks_in(size: int, block: int) -> int:
    if block < 1 or size % block:
        raise ValueError(f"size {size} does not divide into blocks of {block}")
    return size // block

"""A tensor's stored bytes to values and back: plain, packed and sparse."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .types import GGML_BLOCK, TensorType


@dataclass(frozen=True, eq=False)
class SparseLevel:
    """One level of a traversal: dense of a given size, or compressed rows."""

    compressed: bool
    dense_size: int = 0
    segments: np.ndarray | None = None
    indices: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[SparseLevel, ...]


def decode(
    raw: np.ndarray, type: TensorType, shape: tuple[int, ...], sparsity: Sparsity | None
) -> np.ndarray:
    """The dense values; a view of `raw` wherever the type allows."""
    values = _elements(raw, type)
    if sparsity is not None:
        return _densify(values, shape, sparsity)
    return values[: math.prod(shape)].reshape(shape)


def encode(values: np.ndarray, type: TensorType) -> np.ndarray:
    """The bytes of a dense tensor of a plain or 4-bit type."""
    flat = np.array(values, type.dtype, order="C").reshape(-1)
    if type in (TensorType.INT4, TensorType.UINT4):
        nibbles = np.pad(flat.view(np.uint8) & 15, (0, flat.size % 2))
        flat = nibbles[0::2] | nibbles[1::2] << 4
    raw = flat.view(np.uint8)
    raw.flags.writeable = False
    return raw


def _elements(raw: np.ndarray, type: TensorType) -> np.ndarray:
    match type:
        case TensorType.UINT4:
            return np.stack([raw & 15, raw >> 4], axis=-1).reshape(-1)
        case TensorType.INT4:
            return (_elements(raw, TensorType.UINT4).view(np.int8) ^ 8) - 8
        case TensorType.GGML_Q4_0:
            blocks = raw.view([("scale", "<f2"), ("codes", "u1", GGML_BLOCK // 2)])
            codes = np.concatenate([blocks["codes"] & 15, blocks["codes"] >> 4], axis=1)
            return (blocks["scale"][:, None] * (codes.astype(np.float32) - 8)).reshape(-1)
        case TensorType.GGML_Q8_0:
            blocks = raw.view([("scale", "<f2"), ("codes", "i1", GGML_BLOCK)])
            return (blocks["scale"][:, None] * blocks["codes"].astype(np.float32)).reshape(-1)
        case TensorType.STRING:
            return _strings(raw)
    return raw.view(type.dtype)


def _strings(raw: np.ndarray) -> np.ndarray:
    """A count, count + 1 offsets, then the characters."""
    count = int(raw[:4].view("<i4")[0])
    offsets = raw[4 : 8 + 4 * count].view("<i4")
    return np.array([raw[start:end].tobytes() for start, end in pairwise(offsets)], object)


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Sparsity) -> np.ndarray:
    # Walk the levels outside in, keeping one row of coordinates for each position reached.
    rows = np.zeros((1, 0), np.int64)
    for level in sparsity.levels:
        if not level.compressed:
            counts = np.full(len(rows), level.dense_size)
            column = np.tile(np.arange(level.dense_size), len(rows))
        elif level.segments is None or level.indices is None:
            raise ValueError("a compressed dimension lacks its segments or indices")
        else:
            counts = np.diff(level.segments.astype(np.int64))
            column = level.indices[: counts.sum()]
        rows = np.column_stack([np.repeat(rows, counts, axis=0), column])

    level_of = np.argsort(sparsity.traversal_order)
    index = [rows[:, level] for level in level_of[: len(shape)]]
    for axis, level in zip(sparsity.block_map, level_of[len(shape) :], strict=True):
        index[axis] = index[axis] * sparsity.levels[level].dense_size + rows[:, level]
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[np.ravel_multi_index(index, shape)] = values[: len(rows)]
    return dense

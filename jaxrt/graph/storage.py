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
        case TensorType.BOOL if raw.max(initial=0) > 1:  # NumPy and XLA assume 0 or 1
            return raw != 0
    return raw.view(type.dtype)


def string_offsets(raw: np.ndarray) -> np.ndarray:
    """Strings are stored as a count, count + 1 offsets, then the characters."""
    words = raw[: raw.size // 4 * 4].view("<i4")
    if words.size < 2 or not 0 <= words[0] <= words.size - 2:
        raise ValueError(f"its {raw.size} bytes cannot hold the number of strings that they begin with")
    offsets = words[1 : int(words[0]) + 2].astype(np.int64)
    if offsets[0] < 4 * (offsets.size + 1) or offsets[-1] > raw.size or (np.diff(offsets) < 0).any():
        raise ValueError("the offsets of its strings are out of order or outside its data")
    return offsets


def _strings(raw: np.ndarray) -> np.ndarray:
    return np.array([raw[start:end].tobytes() for start, end in pairwise(string_offsets(raw))], object)


def stored_count(shape: tuple[int, ...], sparsity: Sparsity) -> int:
    """How many values a sparse tensor stores. A ValueError says how `sparsity` contradicts `shape`."""
    count = 1
    for number, (level, size) in enumerate(zip(sparsity.levels, _level_sizes(shape, sparsity), strict=True)):
        if not level.compressed:
            if level.dense_size != size:
                raise ValueError(f"dense level {number} has size {level.dense_size}, expected {size}")
            count *= size
            continue
        if level.segments is None or level.indices is None:
            raise ValueError(f"compressed level {number} lacks its segments or indices")
        segments, indices = level.segments.astype(np.int64), level.indices.astype(np.int64)
        if segments.size != count + 1:
            raise ValueError(f"level {number} has {segments.size} segments, expected {count + 1}")
        if segments[0] != 0 or segments[-1] > indices.size or (np.diff(segments) < 0).any():
            raise ValueError(f"the segments of level {number} do not rise from 0 to its number of indices")
        count = int(segments[-1])
        indices = indices[:count]
        if ((indices < 0) | (indices >= size)).any():
            raise ValueError(f"level {number} has an index outside its size, {size}")
        places = np.repeat(np.arange(segments.size - 1), np.diff(segments)) * size + indices
        if (np.diff(places) <= 0).any() and np.unique(places).size < count:
            raise ValueError(f"level {number} repeats an index")
    return count


def _level_sizes(shape: tuple[int, ...], sparsity: Sparsity) -> list[int]:
    """The tensor's axes, counted in blocks, and the axes of a block; in the order of the traversal."""
    order, blocked = sparsity.traversal_order, sparsity.block_map
    count = len(shape) + len(blocked)
    if not shape or sorted(order) != list(range(count)) or len(sparsity.levels) != count:
        raise ValueError(f"it needs {count} levels, and a traversal order that names each once")
    if len(set(blocked)) < len(blocked) or not all(0 <= axis < len(shape) for axis in blocked):
        raise ValueError("its block map repeats an axis, or names one that it lacks")
    sizes = list(shape)
    for axis in blocked:
        block = sparsity.levels[order.index(len(sizes))].dense_size
        if block < 1 or shape[axis] % block:
            raise ValueError(f"axis {axis} does not divide into blocks of {block}")
        sizes[axis] //= block
        sizes.append(block)
    return [sizes[axis] for axis in order]


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Sparsity) -> np.ndarray:
    if stored_count(shape, sparsity) == 0:
        return np.zeros(shape, values.dtype)
    # Walk the levels outside in, keeping one row of coordinates for each position reached.
    rows = np.zeros((1, 0), np.int64)
    for level in sparsity.levels:
        if not level.compressed:
            counts = np.full(len(rows), level.dense_size)
            column = np.tile(np.arange(level.dense_size), len(rows))
        else:
            assert level.segments is not None and level.indices is not None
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

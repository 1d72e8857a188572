"""The sums of all layers in one record.

Each layer gives some rows of one matrix, and one set of reductions serves them all. That compiles and
runs several times sooner than a set for each layer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..calibration.statistics import binning
from ..graph import Tensor
from ..graph.kinds import MASK_LEVEL
from ..ops.quantized.values import dequantize, limits, table
from ..ops.quantized.via_float import is_real
from .grids import Span
from .joint import Probe
from .sums import Sums, ordinary, sums_of, total

WHOLE_UP_TO = 2048  # a larger tensor is sampled: so many values, or more if that is too small a share
_LEAST_SHARE = 32
_ROW = 128
_HISTOGRAM_SAMPLE = 256
_NO_GRID = (0.0, 0.0, 0.0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerMeasures:
    """Each of `layers` has its number of `rows` in the sums, and one of `windows`."""

    sums: Sums
    noise_alone: Any
    clipped: Any
    windows: binning.Window
    layers: tuple[int, ...] = field(metadata={"static": True})  # those whose shapes agree in this record
    rows: tuple[int, ...] = field(metadata={"static": True})


class _Sample(NamedTuple):
    first: Any
    second: Any
    alone: Any
    stride: int
    grid: tuple[float, float, float]  # what `alone` is still to be rounded to: scale, lowest and highest step
    span: Span | None


def measure_layers(
    values: Sequence[Any],
    tensors: Sequence[Tensor],
    probes: Mapping[int, Probe],
    spans: Sequence[Span | None],
    inputs: Sequence[Any],
) -> LayerMeasures | None:
    """`values` and `tensors` are the joint graph's outputs."""
    digest = _digest(inputs)
    samples = {
        number: _sample(values, tensors, probe, spans[number], digest)
        for number, probe in probes.items()
        if values[probe.first].shape == values[probe.second].shape and values[probe.first].size
    }
    return _reduced(samples, digest) if samples else None


def _digest(inputs: Sequence[Any]) -> Any:
    """Where a record's samples start: outliers often keep their position, and a fixed start may miss it."""
    mixed = jnp.zeros((), np.uint32)
    for values in inputs:
        bits = lax.bitcast_convert_type(jnp.real(values).astype(np.float32), np.uint32)
        mixed += (bits ^ (bits >> 15)).sum(dtype=np.uint32)
    return ((mixed * np.uint32(0x9E3779B1)) >> 8).astype(np.int32)


def _sample(
    values: Sequence[Any], tensors: Sequence[Tensor], probe: Probe, span: Span | None, digest: Any
) -> _Sample:
    shape, size = values[probe.first].shape, values[probe.first].size
    stride = binning.spacing(size, max(WHOLE_UP_TO, size // _LEAST_SHARE))
    picked = digest % stride + stride * jnp.arange(-(-size // stride), dtype=np.int32)

    def pick(array: Any) -> Any:
        return array.reshape(-1) if stride == 1 else array.reshape(-1).at[picked].get(mode="clip")

    def real(position: int) -> Any:
        array, tensor = jnp.asarray(values[position]), tensors[position]
        if not is_real(tensor):
            return pick(array).astype(np.float32)
        return pick(dequantize(array, tensor)) if table(tensor)[0].ndim else dequantize(pick(array), tensor)

    first = real(probe.first) if stride == 1 else jnp.where(picked < size, real(probe.first), np.nan)
    if probe.may_hold_masks:
        first = jnp.where(first > MASK_LEVEL, first, np.nan)
    alone = real(probe.alone) if probe.alone is not None and values[probe.alone].shape == shape else None
    grid = _NO_GRID
    if probe.grid is not None:
        (scale, zero_point), (lowest, highest) = table(probe.grid), limits(probe.grid)
        grid = float(scale), float(lowest - zero_point), float(highest - zero_point)
    return _Sample(first, real(probe.second), alone, stride, grid, span)


def _stacked(arrays: Sequence[Any], rows: Sequence[int], width: int) -> Any:
    """Filled up with NaN, which no sum counts. A pad would keep XLA from vectorizing what precedes it."""
    pieces = [
        piece
        for array, count in zip(arrays, rows, strict=True)
        for piece in (array, np.full(count * width - array.size, np.nan, np.float32))
    ]
    return lax.concatenate([piece for piece in pieces if piece.size], 0).reshape(-1, width)


def _reduced(samples: dict[int, _Sample], digest: Any) -> LayerMeasures:
    parts = list(samples.values())
    rows = tuple(-(-part.first.size // _ROW) for part in parts)

    def by_row(values: Sequence[Any]) -> np.ndarray:
        return np.repeat(np.array(values, np.float32), rows, axis=0)

    first = _stacked([part.first for part in parts], rows, _ROW)
    second = _stacked([part.second for part in parts], rows, _ROW)
    alone = _stacked([part.first if part.alone is None else part.alone for part in parts], rows, _ROW)
    scale, lowest, highest = by_row([part.grid for part in parts]).T[..., None]
    steps = lax.round(alone / np.where(scale > 0, scale, 1))
    alone = jnp.where(highest > lowest, jnp.clip(steps, lowest, highest) * scale, alone)

    low, high, step = by_row([part.span or (np.nan,) * 3 for part in parts]).T[..., None]
    outside = ordinary(first) & ((first < low - step / 2) | (first > high + step / 2))
    strides = by_row([part.stride for part in parts])
    return LayerMeasures(
        Sums(*(value * strides for value in sums_of(first, second)[0])),
        sums_of(first, alone)[0].noise * by_row([np.nan if p.alone is None else p.stride for p in parts]),
        total(outside) * by_row([part.stride if part.span else np.nan for part in parts]),
        _windows(first, parts, rows, digest),
        tuple(samples),
        rows,
    )


def _windows(first: Any, parts: Sequence[_Sample], rows: Sequence[int], digest: Any) -> binning.Window:
    sizes = np.array([part.first.size for part in parts])
    strides = np.array([binning.spacing(size, _HISTOGRAM_SAMPLE) for size in sizes])
    spacing = strides.astype(np.int32)[:, None]
    turn = digest >> 10  # other bits than those that chose the layer's sample
    offsets = turn % spacing + spacing * np.arange(_HISTOGRAM_SAMPLE, dtype=np.int32)
    starts = (_ROW * (np.cumsum(rows) - rows)).astype(np.int32)
    few = first.reshape(-1).at[starts[:, None] + offsets].get(mode="clip")
    few = jnp.where((offsets < sizes.astype(np.int32)[:, None]) & ordinary(few), few, np.nan)
    bases, counts = jax.vmap(binning.count)(few)
    return binning.Window(
        bases, counts * (strides * [part.stride for part in parts]).astype(np.int32)[:, None]
    )

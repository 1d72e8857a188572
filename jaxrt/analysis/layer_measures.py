"""Measure the error of every layer: sample each on the device, and add the sums up on the host.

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
from ..ops.quantized.values import dequantize
from ..ops.quantized.via_float import is_real, traced_grid
from ..quantization.simulated import Levels, simulate_rounding
from ..ranges.histograms import Histogram, bins_of
from .joint import Probe
from .metrics import Sums, ordinary, overall, snr, sums_of
from .report.records import Bars, Layer
from .scales import Span

WHOLE_UP_TO = 2048  # a larger tensor is sampled: so many values, or more if that is too small a share
_LEAST_SHARE = 32
_ROW = 128
_HISTOGRAM_SAMPLE = 256
_BARS = 64
_UNROUNDED = Levels(0, 0, 0, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerMeasures:
    """One record's sums. Each of `layers` has its number of `rows` in them, and a row of `few`."""

    sums: Sums
    noise_alone: Any
    clipped: Any
    few: Any  # values for the histograms, filled with NaN
    layers: tuple[int, ...] = field(metadata={"static": True})  # those whose shapes agree in this record
    rows: tuple[int, ...] = field(metadata={"static": True})
    weights: tuple[int, ...] = field(metadata={"static": True})  # how many values each of `few` stands for


class _Sample(NamedTuple):
    first: Any
    second: Any
    alone: Any
    stride: int
    levels: Levels  # what `alone` is still to be rounded to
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
    """A hash of the record, which says where its samples start: a fixed start may always miss an outlier."""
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
        if found := traced_grid(array, tensor):
            return found.dequantize(pick(array))
        return pick(dequantize(array, tensor))

    first = real(probe.first) if stride == 1 else jnp.where(picked < size, real(probe.first), np.nan)
    if probe.may_hold_masks:
        first = jnp.where(first > MASK_LEVEL, first, np.nan)
    alone = real(probe.alone) if probe.alone is not None and values[probe.alone].shape == shape else None
    levels = _UNROUNDED if probe.grid is None else Levels.of(probe.grid)
    return _Sample(first, real(probe.second), alone, stride, levels, span)


def _stacked(arrays: Sequence[Any], rows: Sequence[int], width: int) -> Any:
    """Rows filled with NaN, which no sum counts. A pad would keep XLA from vectorizing what precedes it."""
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
    levels = Levels(*by_row([part.levels for part in parts]).T[..., None])
    alone = jnp.where(levels.high > levels.low, simulate_rounding(alone, levels), alone)

    low, high, step = by_row([part.span or (np.nan,) * 3 for part in parts]).T[..., None]
    outside = ordinary(first) & ((first < low - step / 2) | (first > high + step / 2))
    strides = by_row([part.stride for part in parts])
    few, weights = _for_histograms(first, parts, rows, digest)
    return LayerMeasures(
        Sums(*(value * strides for value in sums_of(first, second)[0])),
        sums_of(first, alone)[0].noise * by_row([np.nan if p.alone is None else p.stride for p in parts]),
        outside.sum(axis=-1, dtype=np.float32)
        * by_row([part.stride if part.span else np.nan for part in parts]),
        few,
        tuple(samples),
        rows,
        weights,
    )


def _for_histograms(
    first: Any, parts: Sequence[_Sample], rows: Sequence[int], digest: Any
) -> tuple[Any, tuple[int, ...]]:
    """The host counts them: so few values take less memory than their bins would."""
    sizes = np.array([part.first.size for part in parts])
    strides = np.array([binning.spacing(size, _HISTOGRAM_SAMPLE) for size in sizes])
    spacing = strides.astype(np.int32)[:, None]
    turn = digest >> 10  # other bits than those that chose the layer's sample
    offsets = turn % spacing + spacing * np.arange(_HISTOGRAM_SAMPLE, dtype=np.int32)
    starts = (_ROW * (np.cumsum(rows) - rows)).astype(np.int32)
    few = first.reshape(-1).at[starts[:, None] + offsets].get(mode="clip")
    few = jnp.where((offsets < sizes.astype(np.int32)[:, None]) & ordinary(few), few, np.nan)
    return few, tuple((strides * [part.stride for part in parts]).tolist())


class LayerMetrics:
    """The layers' metrics, over the records that were added so far. `copies` have another layer's sums."""

    def __init__(self, count: int, copies: dict[int, int]) -> None:
        self._copies = copies
        self._sums = np.zeros((len(Sums._fields) + 2, count))
        self._records = np.zeros(count, np.int64)
        self._histograms = [Histogram(np.zeros(0, np.int32), np.zeros(0, np.int64))] * count

    def add(self, count: int, measures: LayerMeasures) -> None:
        by_row = np.sum([*measures.sums, measures.noise_alone, measures.clipped], axis=1, dtype=np.float64)
        starts = np.cumsum(measures.rows) - measures.rows
        self._sums[:, list(measures.layers)] += np.add.reduceat(by_row, starts, axis=1)
        self._records[list(measures.layers)] += count
        for number, few, weight in zip(
            measures.layers, measures.few.swapaxes(0, 1), measures.weights, strict=True
        ):
            bins, counts = np.unique(bins_of(few[~np.isnan(few)]), return_counts=True)
            self._histograms[number] = Histogram.merge(
                [self._histograms[number], Histogram(bins, counts * weight)]
            )

    def summary(self, number: int, **facts: Any) -> Layer:
        source = self._copies.get(number, number)
        *totals, noise_alone, clipped = self._sums[:, source].tolist()
        sums = Sums(*totals)
        return Layer(
            **facts,
            **overall(sums),
            snr_alone=snr(sums._replace(noise=noise_alone if source == number else 0)),
            clipped=clipped / sums.values if sums.values and facts["range"] else None,
            records=int(self._records[source]),
            histogram=_bars(self._histograms[source]),
        )


def _bars(histogram: Histogram) -> Bars | None:
    if not len(histogram.bins):
        return None
    lower, upper = histogram.edges()
    counts = recounted(histogram, np.linspace(lower[0], upper[-1], _BARS + 1))
    return Bars(float(lower[0]), float(upper[-1]), tuple(counts.tolist()))


def recounted(histogram: Histogram, edges: np.ndarray) -> np.ndarray:
    """The histogram's counts between other edges. The first and the last bar take what lies beyond."""
    return np.diff(np.round([0, *histogram.below(edges[1:-1]), histogram.counts.sum()])).astype(np.int64)

"""What is reduced on the device for each record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..calibration import binning
from ..calibration.shortcuts import BOUND
from ..graph import Tensor
from ..ops.quantized.values import dequantize, table
from ..ops.quantized.via_float import is_real
from ..runtime.frame import Result
from .joint import Joint

TOP = 5
LAYER_SAMPLE = 1 << 13
_BLOCK = 512
_HISTOGRAM_SAMPLE = 1 << 10


class Sums(NamedTuple):
    """Over the values that are ordinary in the first model: not NaN, infinite or a mask."""

    count: Any
    signal: Any  # squares of the first model's values
    other: Any  # squares of the second's
    noise: Any  # squares of the differences
    broken: Any  # how many are not ordinary in the second model; they count as zero


class OutputMeasures(NamedTuple):
    sums: Sums
    absolute: Any
    peak: Any
    interval: Any
    top: Any  # [2, k]: each model's indices of its largest values
    classes: Any  # the length of a vector of scores, 1 for a class number, and 0 for any other output


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerMeasures:
    """For all layers at once, which compiles far sooner: each has some blocks, and a row of `windows`."""

    sums: Sums
    noise_alone: Any
    clipped: Any
    windows: binning.Window
    layers: tuple[int, ...] = field(metadata={"static": True})  # those whose shapes agree in this record
    blocks: tuple[int, ...] = field(metadata={"static": True})


class Measures(NamedTuple):
    outputs: list[OutputMeasures | None]  # None if the shapes differ in this record
    layers: LayerMeasures | None


@dataclass(frozen=True, eq=False)
class Measurer:
    joint: Joint
    spans: tuple[tuple[float, float, float] | None, ...]  # for each layer: low, high, step

    def __call__(self, result: Result) -> Measures:
        tensors = self.joint.graph.subgraphs[0].output_tensors

        def real(position: int, pick: Callable[[Any], Any] = lambda values: values) -> Any:
            values, tensor = jnp.asarray(result.outputs[position]), tensors[position]
            if is_real(tensor) and table(tensor)[0].ndim:
                return pick(dequantize(values, tensor))
            return _real(pick(values), tensor)

        outputs = [_output(real(probe.first), real(probe.second)) for probe in self.joint.outputs]
        digest = _digest([result.outputs[position] for position in self.joint.inputs])
        samples = {}
        for number, probe in enumerate(self.joint.layers):
            first, second = result.outputs[probe.first], result.outputs[probe.second]
            if first.shape == second.shape and first.size:
                is_alike = probe.alone is not None and result.outputs[probe.alone].shape == first.shape
                stride = binning.spacing(first.size, LAYER_SAMPLE)
                pick = partial(_every, stride, digest % stride)
                alone = real(probe.alone, pick) if probe.alone is not None and is_alike else None
                a = real(probe.first, pick)
                a = jnp.where(digest % stride + stride * jnp.arange(a.size) < first.size, a, np.nan)
                samples[number] = _Sample(a, real(probe.second, pick), alone, stride, self.spans[number])
        return Measures(outputs, _layers(samples) if samples else None)


class _Sample(NamedTuple):
    first: Any
    second: Any
    alone: Any
    stride: int
    span: tuple[float, float, float] | None


def _real(values: Any, tensor: Tensor) -> Any:
    if tensor.dtype.kind == "c":
        return jnp.stack([values.real, values.imag], axis=-1).astype(np.float32)
    if is_real(tensor):
        return dequantize(values, tensor)
    return values.astype(np.float32) if tensor.type.is_float else values


def _digest(inputs: list[Any]) -> Any:
    """Where a record's samples start: outliers often keep their position, and a fixed start may miss it."""
    total = jnp.zeros((), np.uint32)
    for values in inputs:
        bits = lax.bitcast_convert_type(jnp.real(values).astype(np.float32), np.uint32)
        total += (bits ^ (bits >> 15)).sum(dtype=np.uint32)
    return ((total * np.uint32(0x9E3779B1)) >> 8).astype(np.int32)


def _every(stride: int, start: Any, values: Any) -> Any:
    flat = values.reshape(-1)
    if stride == 1:
        return flat
    return flat.at[start + stride * jnp.arange(-(-flat.size // stride), dtype=np.int32)].get(mode="clip")


def _ordinary(values: Any) -> Any:
    return jnp.abs(values) < BOUND


def _cleaned(values: Any, kept: Any) -> Any:
    return jnp.where(kept & _ordinary(values), values, 0)


def _total(values: Any) -> Any:
    return values.sum(axis=-1, dtype=np.float32)


def _sums(a: Any, b: Any, kept: Any) -> tuple[Sums, Any]:
    broken = kept & ~_ordinary(b)
    a, b = jnp.where(kept, a, 0), _cleaned(b, kept)
    return Sums(*map(_total, (kept, a * a, b * b, (a - b) ** 2, broken))), a - b


def _output(first: Any, second: Any) -> OutputMeasures | None:
    if jnp.squeeze(first).shape != jnp.squeeze(second).shape:
        return None
    a, b = (values.reshape(-1).astype(np.float32) for values in (first, second))
    kept = _ordinary(a)
    sums, difference = _sums(a, b, kept)
    interval = jnp.where(kept, a, -np.inf).max(initial=-np.inf) - jnp.where(kept, a, np.inf).min(initial=np.inf)
    peak = jnp.abs(difference).max(initial=0)
    is_whole = jnp.issubdtype(first.dtype, jnp.integer) and jnp.issubdtype(second.dtype, jnp.integer)
    if is_whole and a.size == 1:
        top, classes = jnp.stack([a, b]).astype(np.int32), 1
    else:
        # top_k puts -0.0 after 0.0, where a tie should go to the lower index.
        scores = [jnp.where(jnp.isnan(v), -np.inf, jnp.where(v == 0, 0, v)) for v in (a, b)]
        top = jnp.stack([lax.top_k(values, min(TOP, a.size))[1] for values in scores])
        classes = a.size if jnp.squeeze(first).ndim == 1 and not is_whole else 0
    return OutputMeasures(sums, _total(jnp.abs(difference)), peak, interval, top, np.int32(classes))


def _layers(samples: dict[int, _Sample]) -> LayerMeasures:
    parts = list(samples.values())
    blocks = tuple(-(-part.first.size // _BLOCK) for part in parts)

    def stacked(arrays: list[Any], rows: Sequence[int], width: int) -> Any:
        padded = [
            lax.pad(array, np.float32(np.nan), [(0, count * width - array.size, 0)])
            for array, count in zip(arrays, rows, strict=True)
        ]
        # Fused into the concatenation, each value would have to search for its layer.
        return jnp.concatenate(lax.optimization_barrier(padded)).reshape(-1, width)

    def per_block(values: list[Any]) -> np.ndarray:
        return np.repeat(np.float32(values), blocks)

    a = stacked([part.first for part in parts], blocks, _BLOCK)
    b = stacked([part.second for part in parts], blocks, _BLOCK)
    alone = stacked([part.first if part.alone is None else part.alone for part in parts], blocks, _BLOCK)
    kept, strides = _ordinary(a), per_block([part.stride for part in parts])
    spans = [part.span or (np.nan,) * 3 for part in parts]
    low = per_block([low - step / 2 for low, _, step in spans])[:, None]
    high = per_block([high + step / 2 for _, high, step in spans])[:, None]

    steps = [binning.spacing(part.first.size, _HISTOGRAM_SAMPLE) for part in parts]
    few = stacked([p.first[::n] for p, n in zip(parts, steps, strict=True)], [1] * len(parts), _HISTOGRAM_SAMPLE)
    weights = np.int32([part.stride for part in parts]) * np.int32(steps)
    return LayerMeasures(
        Sums(*(total * strides for total in _sums(a, b, kept)[0])),
        _sums(a, alone, kept)[0].noise * per_block([np.nan if p.alone is None else p.stride for p in parts]),
        _total(kept & ((a < low) | (a > high))) * per_block([p.stride if p.span else np.nan for p in parts]),
        jax.vmap(binning.count)(jnp.where(_ordinary(few), few, np.nan), weights),
        tuple(samples),
        blocks,
    )

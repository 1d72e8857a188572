"""Record histograms and per-channel extremes beside the ranges."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Graph, Usage
from ...graph.kinds import REARRANGING
from ...graph.names import Place
from ...ranges import channels
from ...ranges.channels import Channels
from ...ranges.ranges import Ranges, columns_of
from ...runtime.frame import Freedom, Hook, Result
from . import binning
from .extremes import LOWEST
from .recording import Measured, Recorder

SAMPLE = 1 << 14  # a larger tensor's histogram is of so many evenly spaced values
_INF = np.float32(np.inf)

Copies = tuple[tuple[Place, Place], ...]
"""Tensors that hold another's values in another order, each with that one. Sources come first."""


class _Note(NamedTuple):
    extremes: Any
    window: binning.Window | None = None
    by_channel: Any = None  # [2, channels]: the minima, and the negated maxima


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Detailed:
    """`windows` are stacked in the order of `counted`."""

    measured: Measured
    windows: binning.Window | None
    by_channel: dict[Place, Any]
    counted: tuple[Place, ...] = field(metadata={"static": True})

    @property
    def doubtful(self) -> Any:
        return self.measured.doubtful


@dataclass(frozen=True)
class _DetailRecorder(Hook):
    recorder: Recorder
    histograms: bool
    channels: bool
    copies: Copies

    @property
    def freedom(self) -> Freedom:
        return self.recorder.freedom

    @cached_property
    def _copied(self) -> set[Place]:
        return {place for place, _ in self.copies}

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, _Note | None]:
        value, extremes = self.recorder.visit(place, value, extras)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return value, None if extremes is None else _Note(extremes)
        values = jnp.asarray(value).astype(np.float32)
        return value, _Note(
            extremes,
            _window(values, extremes) if self.histograms and place not in self._copied else None,
            _by_channel(values) if self.channels else None,
        )

    def merge(self, first: _Note, second: _Note) -> _Note:
        by_channel = first.by_channel
        if by_channel is not None:
            is_alike = by_channel.shape == second.by_channel.shape
            by_channel = jnp.minimum(by_channel, second.by_channel) if is_alike else by_channel[:, :0]
        window = first.window and second.window and binning.merge(first.window, second.window)
        return _Note(self.recorder.merge(first.extremes, second.extremes), window, by_channel)

    def blank(self, like: _Note) -> _Note:
        by_channel = None if like.by_channel is None else np.full(like.by_channel.shape, _INF)
        return _Note(self.recorder.blank(like.extremes), super().blank(like.window), by_channel)

    def __call__(self, result: Result) -> Detailed:
        notes = result.notes
        extremes = {place: note.extremes for place, note in notes.items() if note.extremes is not None}
        windows = {place: note.window for place, note in notes.items() if note.window}
        return Detailed(
            self.recorder(result._replace(notes=extremes)),
            binning.Window(*map(jnp.stack, zip(*windows.values(), strict=True))) if windows else None,
            {place: note.by_channel for place, note in notes.items() if note.by_channel is not None},
            tuple(windows),
        )


def _window(values: Any, extremes: Any) -> binning.Window:
    stride, largest = binning.spacing(values.size, SAMPLE), None
    if extremes is not None and extremes.low is not None:
        largest = jnp.maximum(jnp.maximum(-extremes.low, extremes.high), 0).astype(np.float32)
    return binning.count(values, stride, largest)


def _by_channel(values: Any) -> Any:
    values = jnp.atleast_1d(values)
    kept, axes = jnp.isfinite(values) & (values != LOWEST), tuple(range(values.ndim - 1))
    return jnp.stack([jnp.where(kept, side, _INF).min(axes, initial=_INF) for side in (values, -values)])


def _copies(graph: Graph, entry: int) -> Copies:
    subgraph = graph.subgraphs[entry]
    return tuple(
        ((entry, op.outputs[0]), (entry, op.inputs[0]))
        for op in subgraph.operators
        if op.kind in REARRANGING and subgraph.tensors[op.inputs[0]].usage in (Usage.INPUT, Usage.OUTPUT)
    )


class Details:
    """The details of one calibration. With none wanted, it changes nothing."""

    def __init__(self, graph: Graph, entry: int, histograms: bool, channels: bool) -> None:
        self._wanted = bool(histograms), bool(channels)
        self._places = list(columns_of(graph)) if any(self._wanted) else []
        self._copies = _copies(graph, entry) if histograms else ()
        self.windows = len(self._places) - len(self._copies) if histograms else 0
        self._totals: dict[Place, binning.Totals] = {}
        self._channels: dict[Place, Channels | None] = {}

    def around(self, recorder: Recorder) -> Recorder | _DetailRecorder:
        return _DetailRecorder(recorder, *self._wanted, self._copies) if any(self._wanted) else recorder

    def take(self, records: np.ndarray, found: Measured | Detailed) -> Measured:
        """Keep the details of NumPy arrays stacked over `records`, and return the rest."""
        if isinstance(found, Measured):
            return found
        for row, place in enumerate(found.counted):
            window = binning.Window(*(array[:, row] for array in found.windows or ()))
            self._totals.setdefault(place, binning.Totals()).add(window)
        for place, both in found.by_channel.items():
            new = channels.channels_of(both[:, 0], -both[:, 1], records[:, None], records[:, None])
            known = self._channels.get(place, new if both.size else None)
            self._channels[place] = known and channels.joined(known, new)
        return found.measured

    def added_to(self, ranges: Ranges) -> Ranges:
        with_histograms, with_channels = self._wanted
        if with_histograms:
            found = {place: totals.histogram() for place, totals in self._totals.items()}
            for place, source in self._copies:
                if source in found:
                    found[place] = found[source]
            held = {place: histogram for place, histogram in found.items() if len(histogram.bins)}
            ranges = replace(ranges, histograms=tuple(map(held.get, self._places)))
        if with_channels:
            ranges = replace(ranges, channel_extremes=tuple(map(self._channels.get, self._places)))
        return ranges

"""Measure the range of each channel of each tensor, and the covariance of what each filter multiplies."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..calibration.statistics.channels import ChannelExtremes
from ..graph.batch import Batch
from ..graph.edit.draft import Draft, Op, Value, floats
from ..graph.names import Place
from ..ops.core.node import Node
from ..ops.core.windows import Window
from ..ranges.tails import least_error_bounds
from ..runtime.frame import Freedom, Hook, Result
from ..runtime.model import Model
from ..runtime.runner import Runner, RunOptions
from .layers import is_layer, layer_input

_ROWS = 8192  # of each filter's input, over all records
_FEWEST_ROWS = 64  # of one record
_ROWS_AT_ONCE = 1024
_MOST_TERMS = 4608  # a covariance takes their square in memory, and their cube in time

Source = tuple[Place, Window | None, bool]
"""A tensor, the window that slides over it, and whether each channel is filtered apart."""


@dataclass
class Moments:
    """Of the vectors that a filter multiplies, by group as in `as_matrices`."""

    count: int = 0
    mean: Any = 0  # [groups, terms]
    covariance: Any = None  # [groups, terms, terms]
    _pending: list[np.ndarray] = field(default_factory=list)

    def add(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        if sum(rows.shape[1] for rows in self._pending) >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        """Each part is centred on its own mean, so that float32 keeps a variance far below that."""
        if not self._pending:
            return
        rows, self._pending = np.nan_to_num(np.concatenate(self._pending, axis=1), False, 0, 0, 0), []
        mean, count = rows.mean(axis=1), self.count + rows.shape[1]
        share = rows.shape[1] / count
        between = (mean - self.mean) * math.sqrt(self.count * share)
        rows = np.concatenate([rows - mean[:, None], between[:, None]], axis=1) / math.sqrt(count)
        products = rows.mT @ rows
        if self.count:
            products += np.multiply(self.covariance, 1 - share, out=self.covariance)
        self.count, self.mean, self.covariance = count, self.mean + share * (mean - self.mean), products


@dataclass(frozen=True)
class Survey:
    bounds: dict[Value, tuple[np.ndarray, np.ndarray]]  # the best 8-bit range of each channel alone
    moments: dict[Op, Moments]


@dataclass(frozen=True)
class _Observer(Hook):
    places: frozenset[Place]
    sources: tuple[Source, ...]
    rows: int

    @property
    def freedom(self) -> Freedom:
        return Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        if place not in self.places:
            return value, None
        rows = {n: _rows(value, *how, self.rows) for n, (at, *how) in enumerate(self.sources) if at == place}
        return value, (ChannelExtremes().observe(value), rows)


def _rows(x: Any, window: Any, is_depthwise: Any, most: int) -> Any:
    """[groups, rows, terms], from evenly spread positions. The first is among them: it may be a class token."""

    def spread(total: int) -> np.ndarray:
        edges = np.arange(min(most, total) + 1) * total // max(min(most, total), 1)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:]) * (edges[:-1] > 0)

    if window is None:
        x = jnp.reshape(x, (1, -1, x.shape[-1]))
        return x if x.shape[1] <= most else x[:, spread(x.shape[1])]
    shape = len(x), *map(len, window.starts(x.shape))
    image, *corner = (index[:, None] for index in np.unravel_index(spread(math.prod(shape)), shape))
    cells = np.indices(window.size).reshape(2, -1)
    row, column = (corner[a] * window.strides[a] + cells[a] * window.dilations[a] for a in (0, 1))
    patches = window.padded(jnp.asarray(x))[image, row, column]
    return patches.transpose(2, 0, 1) if is_depthwise else patches.reshape(1, len(patches), -1)


def _notes(result: Result) -> Any:
    return result.notes


def survey(model: Model, draft: Draft, batches: Sequence[Batch], settings: RunOptions) -> Survey:
    """`draft` is the model's entry subgraph, not yet edited. The batches must be of one shape."""
    values = {(draft.index, value.tensor.index): value for value in floats(draft.activations())}
    layers = {op: source for op in draft.operators() if (source := _source(model, draft, op))}
    moments = {source: Moments() for source in layers.values()}
    rows = max(_FEWEST_ROWS, _ROWS // sum(batch.count for batch in batches))
    hook = _Observer(frozenset(values), tuple(moments), rows)
    runner, sums = Runner(model, hook, _notes, replace(settings, batch_size=4)), list(moments.values())
    extremes = defaultdict(list)
    for _, notes in runner.stream(_split(batches, runner)):
        for place, (ends, found) in notes.items():
            extremes[values[place]].append(np.nan_to_num(ends, posinf=0))
            for number, part in found.items():
                sums[number].add(np.concatenate(part, axis=1))
    for each in sums:
        each.flush()
    bounds = {}
    for value, parts in extremes.items():
        ends = np.concatenate(parts)
        bounds[value] = least_error_bounds(
            ends[:, 0], -ends[:, 1], value.tensor.size // max(ends.shape[-1], 1)
        )
    return Survey(bounds, {op: moments[source] for op, source in layers.items() if moments[source].count})


def _split(batches: Iterable[Batch], runner: Runner) -> Iterable[Batch]:
    return (part for batch in batches for part in batch.split(runner.batch_size(batch.shapes)))


def _source(model: Model, draft: Draft, op: Op) -> Source | None:
    if not is_layer(op) or op.kind == "TRANSPOSE_CONV" or op.origin is None:
        return None
    shape, is_depthwise = op.sources[1].tensor.shape, op.kind == "DEPTHWISE_CONV_2D"
    if not is_depthwise and math.prod(shape[1:]) > _MOST_TERMS:
        return None
    window = Window.of(Node(model.graph, draft.index, op.origin), shape[1:3]) if len(shape) == 4 else None
    return (draft.index, layer_input(op).tensor.index), window, is_depthwise

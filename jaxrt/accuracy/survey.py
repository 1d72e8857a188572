"""Measure the range of each channel of each tensor, and the covariance of what each filter multiplies."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..graph import Graph
from ..graph.batch import Batch
from ..graph.edit.draft import Draft, Op, Value, floats
from ..graph.names import Place
from ..ops.core.node import Node
from ..ops.core.windows import Window
from ..quantization.simulated import Rounding
from ..runtime.frame import Result
from ..runtime.model import Model
from ..runtime.runner import Runner, RunOptions
from .layers import is_layer, layer_input

_ROWS_PER_TERM, _ROWS = 8, (2048, 8192)  # of each filter's input, over all records; the fewest and the most
_ROWS_AT_ONCE = 1024
_BYTES_AT_ONCE = 1 << 26  # of the tensors of the records that run together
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
    extremes: dict[Value, np.ndarray]  # the minima and the maxima: [2, records, channels]
    moments: dict[Op, Moments]


def survey(
    model: Model, draft: Draft, batch: Batch, settings: RunOptions, random: np.random.Generator
) -> Survey:
    """`draft` is the model's entry subgraph, not yet edited.

    The host does the reducing, since XLA would take longer to compile that than NumPy takes to do it.
    """
    values = {(draft.index, value.tensor.index): value for value in floats(draft.activations())}
    layers = {op: source for op in draft.operators() if (source := _source(model, draft, op))}
    moments, extremes = {source: Moments() for source in layers.values()}, defaultdict(list)
    size = int(np.clip(_BYTES_AT_ONCE / (1 + sum(4 * abs(v.tensor.size) for v in values.values())), 1, 32))
    runner = Runner(model, Rounding(noted=frozenset(values)), _notes, replace(settings, batch_size=size))
    for part, found in runner.stream(batch.split(size)):
        for place, x in found.items():
            if x.size:
                extremes[values[place]].append(_channel_extremes(x))
        for (place, window, is_depthwise), sums in moments.items():
            if place in found and found[place].size:
                sums.add(patch_rows(found[place], window, is_depthwise, part.count / batch.count, random))
    for sums in moments.values():
        sums.flush()
    joined = {value: np.concatenate(parts, axis=1) for value, parts in extremes.items()}
    return Survey(joined, {op: moments[source] for op, source in layers.items() if moments[source].count})


def _notes(result: Result) -> Any:
    return result.notes


def _channel_extremes(x: np.ndarray) -> np.ndarray:
    """[2, records, channels]. As in a recorded range, what is not finite does not count."""
    x = x.reshape(len(x), -1, x.shape[-1] if x.ndim > 1 else 1)
    return np.nan_to_num([x.min(axis=1), x.max(axis=1)], posinf=0, neginf=0)


def patch_rows(
    x: np.ndarray, window: Window | None, is_depthwise: bool, share: float, random: np.random.Generator
) -> np.ndarray:
    """[groups, rows, terms]: these records' `share` of the rows that a covariance needs."""
    terms = math.prod(window.size if window else ()) * (1 if is_depthwise else x.shape[-1])
    wanted = math.ceil(share * np.clip(_ROWS_PER_TERM * terms, *_ROWS))

    def chosen(total: int) -> np.ndarray:
        return np.sort(random.choice(total, min(total, wanted), replace=False))

    if window is None:
        x = x.reshape(-1, x.shape[-1])
        return x[chosen(len(x))][None]
    x = x.reshape(-1, *x.shape[-3:])
    starts = window.starts(x.shape)
    shape, cells = (len(x), *map(len, starts)), np.indices(window.size).reshape(2, -1)
    image, *corner = (index[:, None] for index in np.unravel_index(chosen(math.prod(shape)), shape))
    row, column = (starts[a][corner[a]] + cells[a] * window.dilations[a] for a in (0, 1))
    inside = row.clip(0, x.shape[1] - 1), column.clip(0, x.shape[2] - 1)
    patches = x[image, inside[0], inside[1]]
    patches[(row != inside[0]) | (column != inside[1])] = 0
    return (
        np.ascontiguousarray(patches.transpose(2, 0, 1))
        if is_depthwise
        else patches.reshape(1, len(patches), -1)
    )


def _source(model: Model, draft: Draft, op: Op) -> Source | None:
    if not is_layer(op) or op.kind == "TRANSPOSE_CONV" or op.origin is None:
        return None
    shape, is_depthwise = op.sources[1].tensor.shape, op.kind == "DEPTHWISE_CONV_2D"
    if not is_depthwise and math.prod(shape[1:]) > _MOST_TERMS:
        return None
    return (draft.index, layer_input(op).tensor.index), window_of(model.graph, draft, op), is_depthwise


def window_of(graph: Graph, draft: Draft, op: Op) -> Window | None:
    """That of a convolution in a draft which is not yet edited."""
    shape = op.sources[1].tensor.shape
    return Window.of(Node(graph, draft.index, op.origin or 0), shape[1:3]) if len(shape) == 4 else None

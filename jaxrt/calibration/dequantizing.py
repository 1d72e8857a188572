"""Turn the extremes of quantized tensors from stored integers into the real numbers that they stand for."""

from dataclasses import replace

import numpy as np

from ..graph import Graph
from ..ranges.ranges import Ranges, columns_of


def in_real_units(ranges: Ranges, graph: Graph) -> Ranges:
    """`ranges` has the columns of `graph`. With a scale for each channel, the result bounds the extremes."""
    tensors = [graph.subgraphs[s].tensors[index] for s, index in columns_of(graph)]
    tables = {i: t.quantization for i, t in enumerate(tensors) if t.is_quantized and t.quantization}
    if not tables:
        return ranges
    minima, maxima = ranges.minima.copy(), ranges.maxima.copy()
    for column, table in tables.items():
        steps = np.stack([minima[:, column], maxima[:, column]])[..., None] - (table.zero_point or (0,))
        real = steps * (table.scale or (np.nan,))
        minima[:, column], maxima[:, column] = real.min((0, 2)), real.max((0, 2))
    return replace(ranges, minima=minima, maxima=maxima)

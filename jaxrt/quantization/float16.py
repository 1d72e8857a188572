"""Store a float model's weights as float16, each behind a DEQUANTIZE, as TFLite's converter does."""

from dataclasses import replace

import numpy as np

from ..errors import quoted, warn
from ..graph import Graph, TensorType
from ..graph.edit.opening import close_drafts, open_drafts
from ..runtime.params.learnable import learnable_places
from .preparation import clear_tables, open_float_drafts
from .scales import FLOAT32

_LEAST, _MOST = float(np.finfo(np.float16).smallest_normal), float(np.finfo(np.float16).max)
_DEQUANTIZE_VERSION = 3  # the first that takes float16


def with_float16_weights(graph: Graph) -> Graph:
    """Only the learnable weights: float16 would make an epsilon zero and a mask infinite."""
    drafts = open_float_drafts(graph)
    clear_tables(drafts)
    graph = close_drafts(graph, drafts)
    drafts = open_drafts(graph)
    places = {place for draft in drafts for place in learnable_places(graph, draft.index)}
    stored, unfit = 0, []
    for s, index in sorted(places):
        weight = drafts[s].values[index]
        if not weight.is_float or weight.is_output:
            continue
        values = weight.tensor.data
        peak = float(np.max(abs(values), initial=0, where=np.isfinite(values)))
        if peak > _MOST or 0 < peak < _LEAST:
            unfit.append(f"{quoted(weight.name)} (up to {peak:.3g})")
            continue
        decoded = weight.storing(values, TensorType.FLOAT16).converted("_Dequantize", FLOAT32)
        assert decoded.producer
        decoded.producer.operator = replace(decoded.producer.operator, version=_DEQUANTIZE_VERSION)
        drafts[s].redirect({weight: decoded})
        stored += 1
    if unfit:
        others = f" and {len(unfit) - 3} more" * (len(unfit) > 3)
        warn(
            f"float16 holds sizes from {_LEAST:.2g} to {_MOST:.0f} in full, so these weights stay float32: "
            f"{', '.join(unfit[:3])}{others}"
        )
    elif not stored:
        warn("the model has no float weights, so none became float16")
    return close_drafts(graph, drafts)

"""Let token ids alone calibrate a prefill that also takes positions, a mask and an empty cache."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.options import DataOptions
from ..data.records import Records, records_for_subgraph
from ..errors import DataError, JaxrtError
from ..generation.prompts import find_prompter
from ..generation.roles import token_input
from ..generation.stepping import stored
from ..graph import Graph
from ..runtime.model import Model, executable_of
from .records import open_records


def open_prefill_records(data: Any, model: Model, options: DataOptions | None) -> Records:
    """If an array or a file does not hold all inputs, it may hold the token ids."""
    graph, entry = model.graph, executable_of(model).entry
    tokens = token_input(graph, entry)
    can_read_twice = isinstance(data, np.ndarray) or (
        isinstance(data, str | os.PathLike) and os.path.isfile(data)
    )
    if tokens is None or len(model.inputs) == 1 or not can_read_twice:
        return open_records(data, model, options)
    try:
        return _tried(open_records(data, model, options))
    except DataError as error:
        subgraph = graph.subgraphs[entry]
        alone = Graph((replace(subgraph, inputs=(subgraph.inputs[tokens],)),))
        try:
            ids = _tried(records_for_subgraph(data, alone, 0, options))
        except JaxrtError:
            raise error from None
    prompter = find_prompter(model)
    return open_records(
        (tuple(map(stored, prompter.record(x.ravel().tolist()), model.inputs)) for (x,) in ids), model
    )


def _tried(records: Records) -> Records:
    """Some readers check nothing until they read."""
    list(records.window(records.start, records.start + 1))
    return records

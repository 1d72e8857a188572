"""Open a user's data for several models, of which the first may have quantized inputs."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from ..analysis.joint import as_float
from ..analysis.matching import holds_reals
from ..data.labels import Labels, labels_for
from ..data.options import DataOptions
from ..data.records import Records
from ..errors import DataError
from ..graph import Tensor
from ..runtime.model import Model, executable_of
from .records import open_records


def labelled(records: Records, data: Any, model: Model, labels: Any) -> tuple[Records, Labels | None]:
    """The opened records and their labels. A limit becomes a sample if the labels show them to be sorted."""
    truth = labels_for(records, labels)
    if truth and truth.misses_classes() and records is not data:
        options = replace(records.options, limit=None, sample=records.options.limit)
        records, _ = open_real_records(data, model, options)
        truth = labels_for(records, labels)
    return records, truth


def open_real_records(
    data: Any, model: Model, options: DataOptions | None
) -> tuple[Records, tuple[Tensor, ...]]:
    """The records, and the input tensors that they were read for. Floats stay so, for each model to round."""
    records = open_records(data, model, options)
    entry = executable_of(model).entry
    floats = {(entry, t.index): as_float(t) for t in model.inputs if t.is_quantized and holds_reals(t)}
    if not floats or records is data:
        return records, model.inputs
    sample = data
    if not records.source.repeatable:  # It may give each item only once.
        items = iter(data() if callable(data) and not isinstance(data, Iterable) else data)
        sample = list(islice(items, 1))
        data = chain(sample, items)
        records = open_records(data, model, options)
    float_ended = Model(model.graph.with_tensors(floats), subgraph=entry)
    try:
        real = open_records(sample, float_ended, options)
        next(iter(replace(real, limit=1)))
    except DataError:
        return records, model.inputs  # the records are stored integers
    return real if sample is data else open_records(data, float_ended, options), float_ended.inputs

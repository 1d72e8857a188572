"""Take a model's weights out for a TZA archive, and put an archive's weights into a model."""

from collections.abc import Mapping

import numpy as np

from jaxrt.circle.sources import Source
from jaxrt.errors import DataError, quoted, warn
from jaxrt.runtime.model import Model, as_model, executable_of

from .tza import TzaTensor


def weights_of(model: Model | Source) -> dict[str, np.ndarray]:
    """`model.params` as an archive holds them: rank 4 as oihw, and float16 where the model has that."""
    model = as_model(model)
    graph, weights = model.graph, {}
    for name, (s, index) in executable_of(model).param_places.items():
        values = graph.subgraphs[s].tensors[index].data
        values = values if values.dtype == np.float16 else values.astype(np.float32, copy=False)
        weights[name] = values.transpose(0, 3, 1, 2) if values.ndim == 4 else values
    if not weights:
        raise DataError("the model has no float weights to write")
    return weights


def with_weights(model: Model | Source, archive: Mapping[str, TzaTensor]) -> Model:
    """`model` with the archive's tensors in place of the weights of the same names."""
    model = as_model(model)
    places, graph = executable_of(model).param_places, model.graph
    weights = {name: stored.in_circle_order() for name, stored in archive.items()}
    if unknown := [name for name in weights if name not in places]:
        example = f"such as {quoted(next(iter(places)))}" if places else "of which it has none"
        raise DataError(
            f"{quoted(unknown[0])} is no weight of the model ({len(unknown)} of the {len(weights)} tensors "
            f"are not). The names must be those of its weights, {example}."
        )
    for name, values in weights.items():
        s, index = places[name]
        tensor, stored = graph.subgraphs[s].tensors[index], archive[name]
        if values.shape != tensor.shape:
            raise DataError(
                f"{quoted(name)} has shape {list(stored.values.shape)} with layout {quoted(stored.layout)}, "
                f"but the model's is {list(tensor.shape)}" + (" as ohwi" if len(tensor.shape) == 4 else "")
            )
        if values.dtype.kind != "f":
            raise DataError(
                f"{quoted(name)} is {values.dtype} with no scale, but the model's is {tensor.type}"
            )
        with np.errstate(all="ignore"):
            if (np.isinf(values.astype(tensor.dtype)) != np.isinf(values)).any():
                raise DataError(f"{quoted(name)} has values too large for the model's {tensor.type}")
    if kept := [name for name in places if name not in weights]:
        warn(f"the archive lacks {len(kept)} weights, such as {quoted(kept[0])}; the model keeps its own")
    return model.with_params(weights)

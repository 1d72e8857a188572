"""Open several models as one, with a signature each."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from ..errors import DataError
from ..graph import Graph
from ..graph.edit.joining import join_graphs
from ..runtime.model import AnyModel, Model, as_model

Models = AnyModel | Sequence[AnyModel] | Mapping[str, AnyModel]


def graphs_by_key(models: Sequence[AnyModel] | Mapping[str, AnyModel]) -> dict[str, Graph]:
    """A file goes by its name, and a model that has none by its position."""
    if not isinstance(models, Mapping):
        stems = [
            PurePath(model).stem if isinstance(model, str | os.PathLike) else "model" for model in models
        ]
        keys = [f"{stem}_{i}" if stems.count(stem) > 1 else stem for i, stem in enumerate(stems)]
        models = dict(zip(keys, models, strict=True))
    if not models:
        raise DataError("expected at least one model, but got none")
    return {str(key): as_model(model).graph for key, model in models.items()}


def as_one_model(models: Models) -> Model:
    if not isinstance(models, list | tuple | Mapping):
        return as_model(models)  # type: ignore[arg-type]
    return Model(join_graphs(graphs_by_key(models)))

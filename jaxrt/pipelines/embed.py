"""Put measured ranges on a model's tensors."""

from typing import TYPE_CHECKING

from ..circle import write_graph
from ..errors import DataError, quoted
from ..io.files import PathLike, check_output
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges, as_ranges
from .graphs import graph_of

if TYPE_CHECKING:
    from ..runtime.model import AnyModel, Model


def embed(
    model: "AnyModel",
    ranges: Ranges | PathLike,
    *,
    method: str = "percentile",
    min_percentile: float | None = None,
    max_percentile: float | None = None,
    moving_avg_batch: int = Estimator.moving_avg_batch,
    moving_avg_const: float = Estimator.moving_avg_const,
    dtype: str = "uint8",
) -> "Model":
    """A copy of `model` with min/max on its float tensors, ready for a quantizer.

    `method` is "percentile" or "moving_average"; both give the bits that ONE's record-minmax gives.
    "value_percentile", "entropy" and "mse" need ranges with histograms, and the last two suit the range to
    the `dtype` that it will be quantized to. The percentiles are 1 and 99 by default, but 0.01 and 99.99
    for values. Ranges from another model are refused.
    """
    from ..runtime.model import Model, as_model, executable_of  # `embed_files` needs no JAX

    estimator = Estimator(method, min_percentile, max_percentile, moving_avg_batch, moving_avg_const)
    estimator.refuse_unused()
    model = as_model(model)
    graph = embed_graph(model.graph, as_ranges(ranges), estimator, dtype=dtype)
    return Model(graph, subgraph=executable_of(model).entry)


def embed_files(model: PathLike, minmax: PathLike, output: PathLike, estimator: Estimator, dtype: str) -> int:
    """Returns the number of runs."""
    check_output(output, [model, minmax])
    graph, ranges = graph_of(model), Ranges.load(minmax)
    try:
        graph = embed_graph(graph, ranges, estimator, dtype=dtype)
    except DataError as error:
        raise DataError(f"cannot embed {quoted(minmax)} in {quoted(model)}: {error}") from error
    write_graph(graph, output)
    return len(ranges.records)

"""From a float model to an integer one: round the weights, calibrate, quantize, and perhaps tune."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..accuracy.equalization import equalized
from ..accuracy.tuning.tune import DEFAULT_STEPS, UNTUNED, Tuning, best_model
from ..circle.sources import Source
from ..data.options import DataOptions
from ..errors import JaxrtError
from ..graph import Graph, TensorType
from ..io.files import PathLike
from ..quantization.fake import fake_quantize
from ..quantization.hazards import warn_of_outliers
from ..quantization.passes import check_boundaries, quantize_graph, quantize_weights, round_weights
from ..quantization.preparation import quantized_activation, require_float
from ..quantization.settings import (
    DTYPES,
    WEIGHT_DTYPES,
    Precision,
    Settings,
    boundary_types,
    read_config,
    type_named,
)
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.formats import minmax_bin, minmax_h5
from ..ranges.ranges import Ranges
from ..runtime.model import Model, as_model, executable_of
from ..runtime.runner import RunOptions
from .calibrate import calibrate
from .records import open_records


def quantize(
    model: Model | Source,
    data: Any = None,
    *,
    dtype: str | None = None,
    granularity: str | None = None,
    input_type: str | Sequence[str] | None = None,
    output_type: str | Sequence[str] | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    weights_only: str | None = None,
    tune: bool = False,
    tune_steps: int | None = None,
    seed: int = 0,
    equalize: bool = False,
    fake: bool = False,
    tf_style_maxpool: bool = False,
    save_min_max: bool = False,
    method: str = "percentile",
    min_percentile: float | None = None,
    max_percentile: float | None = None,
    moving_avg_batch: int = Estimator.moving_avg_batch,
    moving_avg_const: float = Estimator.moving_avg_const,
    data_options: DataOptions | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    carry_state: bool = False,
    progress: bool = False,
) -> Model:
    """An integer copy of a float model: "uint8" and "int16" as ONE makes it, "int8" as TFLite specifies.

    `data` is anything that `calibrate` takes; or `Ranges`, or their file, measured on this model; or None
    for a model that has ranges recorded on its tensors.

    Of a partly quantized model, the integer operators are kept as they are. `dtype` is by default the
    configuration's, or that of those operators, or "uint8"; `granularity` the configuration's, or "channel".

    `granularity` gives filters a scale by "channel" or by "layer". `input_type` and `output_type` are one
    type for all float inputs (outputs) or a list; by default, `dtype`. `config` is ONE's JSON file of
    settings by layer, or its contents. `weights_only` is "int4", "int8" or "int16", and needs no data.
    `fake` returns a float model that rounds as the integer one does, and also takes a quantized `model`.

    `tune` fits the weights' rounding, the biases and the ranges to the float model, on `data`, which needs no
    labels. It takes `tune_steps` gradient steps, and the same `seed` gives the same model. A fifth of the
    records are held out to judge the result, so it is never worse on those than the untuned model; with
    `progress`, a line on stderr says what was gained. `equalize` first evens out the ranges of the channels
    between neighbouring layers, which helps most with granularity "layer".

    The other arguments are those of `embed` and `calibrate`.
    """
    model = as_model(model)
    graph, entry = model.graph, executable_of(model).entry
    has_data = data is not None or (data_options is not None and data_options.format == "random")
    ranges = Ranges.load(data) if _is_ranges_file(data) else data if isinstance(data, Ranges) else None
    has_records = has_data and ranges is None
    estimator = Estimator(method, min_percentile, max_percentile, moving_avg_batch, moving_avg_const)
    estimator.refuse_unused()
    if not has_data and estimator != Estimator():
        raise JaxrtError(
            "a method and its settings choose ranges from data or saved ranges; give one of those"
        )
    if not has_records and (carry_state or data_options not in (None, DataOptions())):
        raise JaxrtError("the data options and carrying state apply only to calibration data; none was given")
    if not tune and (tune_steps is not None or seed != 0):
        raise JaxrtError("a number of steps and a seed apply only to tuning; add --tune (tune=True)")
    if not has_records and (tune or (equalize and weights_only is None)):
        raise JaxrtError(
            f"{'tuning runs the model on' if tune else 'equalization changes the ranges, so it needs'} "
            "records, for which ranges cannot stand in; give calibration data"
        )

    if tune:
        require_float(graph, "tuning", "Start from the float model, or quantize the rest without tuning.")

    recipe: TensorType | Settings
    if weights_only is not None:
        others = (
            config
            or input_type
            or output_type
            or dtype not in (None, "uint8")
            or granularity not in (None, "channel")
        )
        if others or (has_data and not tune) or estimator != Estimator():
            raise JaxrtError(
                "quantizing weights only is by channel, and takes no data, config or other type. "
                "Data serves only to tune it, and no ranges are chosen"
            )
        recipe = type_named(weights_only, WEIGHT_DTYPES, "weight type")
    elif fake and not has_data and quantized_activation(graph):
        return Model(fake_quantize(graph), subgraph=entry)
    else:
        layers, kept = read_config(config), quantized_activation(graph)
        if dtype is None:
            dtype = layers.dtype or (str(kept.type) if kept and str(kept.type) in DTYPES else "uint8")
        if granularity is None:
            granularity = layers.granularity or "channel"
        recipe = Settings(
            default=Precision.named(dtype, granularity),
            layers=layers.layers_for(graph),
            input_types=boundary_types(input_type, "input"),
            output_types=boundary_types(output_type, "output"),
            tf_style_maxpool=tf_style_maxpool,
            save_min_max=save_min_max,
        )
        check_boundaries(graph, recipe, entry)  # before the long part

    def quantized(graph: Graph, records: Any) -> Graph:
        if isinstance(recipe, TensorType):
            return quantize_weights(graph, recipe)
        measured = ranges
        if has_records:
            graph = round_weights(graph, recipe)
            measured = calibrate(
                Model(graph, subgraph=entry),
                records,
                data_options=data_options,
                batch_size=batch_size,
                device=device,
                carry_state=carry_state,
                histograms=estimator.needs_histograms,
                progress=progress,
            )
        if measured is not None:
            graph = embed_graph(graph, measured, estimator, dtype=str(recipe.default.type))
            warn_of_outliers(graph, measured)
        return quantize_graph(graph, recipe, entry)

    source = equalized(graph) if equalize else graph
    if tune:
        steps = DEFAULT_STEPS if tune_steps is None else tune_steps
        tuning = Tuning(steps, seed, RunOptions(device, batch_size, carry_state), progress)
        with open_records(data, model, data_options).replayable() as records:
            starts = {UNTUNED: quantized(graph, records)}
            if equalize:
                starts["equalized"] = quantized(source, records)
            graph = best_model(model, source, starts, records, tuning)
    else:
        graph = quantized(source, data)
    return Model(fake_quantize(graph) if fake else graph, subgraph=entry)


def _is_ranges_file(data: Any) -> bool:
    """Records and ranges both come as HDF5 with a /value group. Whatever is unreadable counts as records."""
    if not (isinstance(data, str | os.PathLike) and os.path.isfile(data)):
        return False
    try:
        return minmax_bin.is_dump(data) or minmax_h5.holds_ranges(data)
    except (OSError, KeyError, RuntimeError):
        return False

"""Quantize a float model: choose the types, rewrite the graph, calibrate, make it integer, and tune."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..accuracy.equalization import equalized
from ..accuracy.tuning.tune import DEFAULT_STEPS, UNTUNED, Tuning, best_model
from ..circle.sources import Source
from ..data.options import DataOptions
from ..errors import JaxrtError, warn
from ..graph import Graph, TensorType
from ..io.file_kinds import kind_of
from ..io.files import PathLike, check_output
from ..quantization.fake import fake_quantize
from ..quantization.hazards import warn_of_outliers
from ..quantization.passes import check_boundaries, quantize_graph, quantize_weights, round_weights
from ..quantization.preparation import quantized_activation, require_float
from ..quantization.settings import (
    DTYPES,
    WEIGHT_DTYPES,
    Config,
    Precision,
    Settings,
    boundary_types,
    read_config,
    type_named,
)
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.formats.minmax_h5 import holds_ranges
from ..ranges.ranges import Ranges
from ..runtime.model import Model, as_model, executable_of, load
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
    config: PathLike | Mapping[str, Any] | Config | None = None,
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
    data = Ranges.load(data) if is_ranges_file(data) else data
    estimator = Estimator(method, min_percentile, max_percentile, moving_avg_batch, moving_avg_const)
    running: dict[str, Any] = {"device": device, "batch_size": batch_size, "carry_state": carry_state}
    calibration = Calibration(data, data_options, estimator, running, progress)

    # 1. Check the arguments.
    calibration.refuse_unused()
    if not tune and (tune_steps is not None or seed != 0):
        raise JaxrtError("a number of steps and a seed apply only to tuning; add --tune (tune=True)")
    if tune:
        calibration.require_records("tuning runs the model on")
        require_float(graph, "tuning", "Start from the float model, or quantize the rest without tuning.")
    if equalize and weights_only is None:
        calibration.require_records("equalization changes the ranges, so it needs")

    # 2. Choose the types.
    types: TensorType | Settings
    if weights_only is not None:
        others = config or input_type or output_type or dtype not in (None, "uint8")
        uses_data = (calibration.has_data and not tune) or estimator != Estimator()
        if others or uses_data or granularity not in (None, "channel"):
            raise JaxrtError(
                "quantizing weights only is by channel, and takes no data, config or other type. "
                "Data serves only to tune it, and no ranges are chosen"
            )
        types = type_named(weights_only, WEIGHT_DTYPES, "weight type")
    elif fake and not calibration.has_data and quantized_activation(graph):
        return Model(fake_quantize(graph), subgraph=entry)
    else:
        config = config if isinstance(config, Config) else read_config(config)
        types = Settings(
            default=_default_precision(graph, config, dtype, granularity),
            layers=config.layers_for(graph),
            input_types=boundary_types(input_type, "input"),
            output_types=boundary_types(output_type, "output"),
            tf_style_maxpool=tf_style_maxpool,
            save_min_max=save_min_max,
        )
        check_boundaries(graph, types, entry)  # before the long part

    # 3. Rewrite the float graph, keeping its function.
    rewritten = equalized(graph) if equalize else graph

    # 4. Calibrate and quantize. Tuning starts both with and without the rewrites, and keeps the best.
    if tune:
        tuning = Tuning(
            DEFAULT_STEPS if tune_steps is None else tune_steps, seed, RunOptions(**running), progress
        )
        with open_records(data, model, data_options).replayable() as records:
            replayed = replace(calibration, data=records)
            floats = {UNTUNED: graph} | ({"equalized": rewritten} if equalize else {})
            starts = {name: to_integers(start, entry, types, replayed) for name, start in floats.items()}
            graph = best_model(model, rewritten, starts, records, tuning)
    else:
        graph = to_integers(rewritten, entry, types, calibration)
    return Model(fake_quantize(graph) if fake else graph, subgraph=entry)


def quantize_file(
    model: PathLike, output: str, *, signature: str | None, subgraph: int | None, **options: Any
) -> None:
    """`quantize` from file to file. The output's name decides the default type: int8 for .tflite."""
    data, ranges, path = options.pop("data"), options.pop("ranges"), options.pop("config")
    check_output(output, [model, data, ranges, path])
    config = read_config(path)  # only once, since it may be a pipe
    if output.lower().endswith(".tflite") and not (options["weights_only"] or options["fake"]):
        dtype = options["dtype"] = options["dtype"] or config.dtype or "int8"
        if dtype != "int8" and (options["granularity"] or config.granularity) != "layer":
            warn(f"LiteRT has no kernels for {dtype} filters by channel. It runs models of --dtype int8.")
    loaded = load(model, signature=signature, subgraph=subgraph)
    quantize(
        loaded, Ranges.load(ranges) if ranges else data, config=config if path else None, **options
    ).save(output)


@dataclass(frozen=True)
class Calibration:
    """Where the ranges come from: `data` is records, `Ranges`, or None for those recorded in the model."""

    data: Any
    options: DataOptions | None
    estimator: Estimator
    running: dict[str, Any]
    progress: bool

    @property
    def has_data(self) -> bool:
        return self.data is not None or (self.options is not None and self.options.format == "random")

    @property
    def has_records(self) -> bool:
        return self.has_data and not isinstance(self.data, Ranges)

    def refuse_unused(self) -> None:
        self.estimator.refuse_unused()
        if not self.has_data and self.estimator != Estimator():
            raise JaxrtError(
                "a method and its settings choose ranges from data or saved ranges; give one of those"
            )
        if not self.has_records and (
            self.running["carry_state"] or self.options not in (None, DataOptions())
        ):
            raise JaxrtError(
                "the data options and carrying state apply only to calibration data; none was given"
            )

    def require_records(self, reason: str) -> None:
        if not self.has_records:
            raise JaxrtError(f"{reason} records, for which ranges cannot stand in; give calibration data")


def _default_precision(graph: Graph, config: Config, dtype: str | None, granularity: str | None) -> Precision:
    if dtype is None:
        kept = quantized_activation(graph)
        dtype = config.dtype or (str(kept.type) if kept and str(kept.type) in DTYPES else "uint8")
    return Precision.named(dtype, config.granularity or "channel" if granularity is None else granularity)


def to_integers(graph: Graph, entry: int, types: TensorType | Settings, calibration: Calibration) -> Graph:
    """Round the weights, calibrate, embed the ranges and quantize. A bare type is for weights only."""
    if isinstance(types, TensorType):
        return quantize_weights(graph, types)
    ranges = calibration.data
    if calibration.has_records:
        graph = round_weights(graph, types)
        ranges = calibrate(
            Model(graph, subgraph=entry),
            calibration.data,
            data_options=calibration.options,
            histograms=calibration.estimator.needs_histograms,
            progress=calibration.progress,
            **calibration.running,
        )
    if ranges is not None:
        graph = embed_graph(graph, ranges, calibration.estimator, dtype=str(types.default.type))
        warn_of_outliers(graph, ranges)
    return quantize_graph(graph, types, entry)


def is_ranges_file(data: Any) -> bool:
    """Records and ranges both come as HDF5. A file that cannot be read is left to the reader of records."""
    try:
        format = kind_of(data).format if isinstance(data, str | os.PathLike) else None
        return format == "minmax" or (format == "hdf5" and holds_ranges(data))
    except (OSError, ValueError, KeyError, RuntimeError):
        return False

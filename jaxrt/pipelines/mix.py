"""Quantize to uint8 with as few int16 layers as meet an error budget, or as ONE's --ampq chooses."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from ..accuracy.mixed.budget import Budget, Outputs, judge_for, judged_outputs
from ..accuracy.mixed.layers import config_for
from ..accuracy.mixed.patterns import pattern_layers
from ..accuracy.mixed.solver import MixedPrecision, Problem, solve
from ..data.options import DataOptions
from ..errors import JaxrtError, JaxrtWarning, quoted, warn
from ..quantization.passes import check_boundaries
from ..quantization.preparation import require_float
from ..quantization.settings import Precision, Settings, boundary_types, read_config
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges
from ..runtime.model import AnyModel, Model, as_model, executable_of
from ..runtime.runner import RunOptions
from .calibrate import calibrate, check_calibratable
from .quantize_plainly import Calibration, is_ranges_file, to_integers
from .quantize_ties import warn_of_ties
from .records import open_records

_FEWEST_EVALUATIONS = 10
_RECORDED = Calibration(None, None, Estimator(), {"carry_state": False}, progress=False)  # in the model


def mix_precision(
    model: AnyModel,
    data: Any,
    *,
    cosine: float | None = None,
    qerror_ratio: float | None = None,
    validation: Any = None,
    outputs: Outputs = None,
    max_evaluations: int | None = None,
    granularity: str = "channel",
    input_type: str | Sequence[str] | None = None,
    output_type: str | Sequence[str] | None = None,
    tf_style_maxpool: bool = False,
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
) -> MixedPrecision:
    """A uint8 model in which as few layers are int16 as the search can find within an error budget.

    The budget is one of two. `cosine` is the least similarity of each output with the float model's, as a
    mean over the records. `qerror_ratio` is ONE's: the mean absolute error may go that share of the way from
    the all-int16 model's to the all-uint8 model's. The integer model is run to check it. If even all-int16
    misses the cosine, the error says what can be reached.

    `data` calibrates, and also judges unless there is `validation` data. It may be `Ranges` or their file,
    or None for a model with recorded ranges; those need `validation`. `outputs` names or numbers those that
    count: by default, every float one. At most `max_evaluations` candidates are simulated: by default 100,
    and 6 more for each layer, or fewer for a large model or many records.

    The other arguments are those of `quantize`. Given them, `data`, the result's `config` and
    `effort="none"`, it returns the same model.
    """
    budget = Budget(cosine, qerror_ratio)
    if max_evaluations is not None and not (
        isinstance(max_evaluations, Integral) and max_evaluations >= _FEWEST_EVALUATIONS
    ):
        raise JaxrtError(f"max_evaluations is {max_evaluations!r}, expected {_FEWEST_EVALUATIONS} or more")
    estimator = Estimator(method, min_percentile, max_percentile, moving_avg_batch, moving_avg_const)
    settings = Settings(
        default=Precision.named("uint8", granularity),
        input_types=boundary_types(input_type, "input"),
        output_types=boundary_types(output_type, "output"),
        tf_style_maxpool=tf_style_maxpool,
    )
    running: dict[str, Any] = {"device": device, "batch_size": batch_size, "carry_state": carry_state}
    data = Ranges.load(data) if is_ranges_file(data) else data
    calibration = Calibration(data, data_options, estimator, running, progress=False)
    # Without calibration data, the data options and the carried state still serve the validation records.
    checked = calibration if calibration.has_records else replace(_RECORDED, data=data, estimator=estimator)
    checked.refuse_unused()
    if not calibration.has_records and validation is None:
        raise JaxrtError("ranges do not show a model's error: give validation data to judge it on as well")
    model = as_model(model)
    graph, entry = model.graph, executable_of(model).entry
    require_float(graph, "the search for int16 layers", "Start from the float model.")
    check_calibratable(model)
    check_boundaries(graph, settings, entry)
    warn_of_ties(graph)
    positions = judged_outputs(model, outputs)
    single = [t for t in map(model.outputs.__getitem__, positions) if t.shape and set(t.signature) == {1}]
    if cosine is not None and single:
        warn(f"output {quoted(single[0].name)} is one number, so its cosine is a sign. Use a qerror ratio.")

    with ExitStack() as stack:
        if calibration.has_records:
            data = stack.enter_context(open_records(data, model, data_options).replayable())
        judged = data if validation is None else open_records(validation, model, data_options)
        judge, ranges = judge_for(model, judged, positions, RunOptions(**running)), data
        if calibration.has_records:
            histograms = estimator.needs_histograms
            ranges = calibrate(model, data, histograms=histograms, progress=progress, **running)
        build = partial(_by_config, model, settings, replace(calibration, data=data))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxrtWarning)  # `build` warns of the same
            recorded = graph if ranges is None else embed_graph(graph, ranges, estimator)
        return solve(Problem(recorded, entry, settings, build, judge, budget, max_evaluations), progress)


def ampq_by_search(
    model: Model, settings: Settings, data: Any, options: DataOptions, qerror_ratio: float, side: str | None
) -> MixedPrecision:
    """ONE's bisection. `model` has recorded ranges, so `data` only judges."""
    records = open_records(data, model, options)
    judge = judge_for(model, records, judged_outputs(model, None), RunOptions())
    build, budget = partial(_by_config, model, settings, _RECORDED), Budget(qerror_ratio=qerror_ratio)
    return solve(Problem(model.graph, 0, settings, build, judge, budget, side=side), progress=False)


def ampq_by_pattern(
    model: Model, settings: Settings, layer_norm: bool, softmax: bool
) -> tuple[Model, dict[str, Any]]:
    """ONE's fixed recipes: the quantized model, and its configuration."""
    names = pattern_layers(model.graph, layer_norm=layer_norm, softmax=softmax)
    if not names:
        warn("no pattern that was asked for is in the model, so every layer is uint8")
    config = config_for(names, settings.default)
    return _by_config(model, settings, _RECORDED, config), config


def _by_config(
    model: Model, settings: Settings, calibration: Calibration, config: Mapping[str, Any]
) -> Model:
    """What `quantize` makes of this configuration."""
    entry, layers = executable_of(model).entry, read_config(config).layers_for(model.graph)
    graph = to_integers(model.graph, entry, replace(settings, layers=layers), calibration)
    return Model(graph, subgraph=entry)

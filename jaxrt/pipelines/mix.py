"""From a float model and a budget to a uint8 model with the fewest int16 layers."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from numbers import Integral
from typing import Any

from ..accuracy.mixed.budget import Budget
from ..accuracy.mixed.judge import Judge, Outputs, judged_outputs
from ..accuracy.mixed.solver import MixedPrecision, Problem, solve
from ..circle.sources import Source
from ..data.options import DataOptions
from ..errors import JaxrtError, JaxrtWarning, quoted, warn
from ..quantization.passes import check_boundaries
from ..quantization.preparation import require_float
from ..quantization.settings import Precision, Settings, boundary_types
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges
from ..runtime import runner
from ..runtime.model import Model, as_model, executable_of
from .calibrate import calibrate, check_calibratable
from .quantize import quantize
from .records import open_records

_FEWEST_EVALUATIONS = 10


def mix_precision(
    model: Model | Source,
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

    `data` calibrates, and also judges unless there is `validation` data. It may be `Ranges`, or None for a
    model with recorded ranges; those need `validation`. `outputs` names or numbers those that count: by
    default, every float one. At most `max_evaluations` candidates are simulated: by default 100, and 6 more
    for each layer.

    The other arguments are those of `quantize`. Given them, `data` and the result's `config`, it returns the
    same model.
    """
    budget = Budget(cosine, qerror_ratio)
    if max_evaluations is not None and not (
        isinstance(max_evaluations, Integral) and max_evaluations >= _FEWEST_EVALUATIONS
    ):
        raise JaxrtError(f"max_evaluations is {max_evaluations!r}, expected {_FEWEST_EVALUATIONS} or more")
    estimator = Estimator(method, min_percentile, max_percentile, moving_avg_batch, moving_avg_const)
    estimator.refuse_unused()
    settings = Settings(
        default=Precision.named("uint8", granularity),
        input_types=boundary_types(input_type, "input"),
        output_types=boundary_types(output_type, "output"),
        tf_style_maxpool=tf_style_maxpool,
    )
    running = runner.RunOptions(device, batch_size, carry_state)
    model = as_model(model)
    graph, entry = model.graph, executable_of(model).entry
    require_float(graph, "the search for int16 layers", "Start from the float model.")
    check_calibratable(model)
    check_boundaries(graph, settings, entry)
    positions = judged_outputs(model, outputs)
    single = [t for t in map(model.outputs.__getitem__, positions) if t.shape and set(t.signature) == {1}]
    if cosine is not None and single:
        warn(f"output {quoted(single[0].name)} is one number, so its cosine is a sign. Use a qerror ratio.")

    is_random = data is None and data_options is not None and data_options.format == "random"
    has_records = is_random or not (data is None or isinstance(data, Ranges))
    if not has_records and validation is None:
        raise JaxrtError("ranges do not show a model's error: give validation data to judge it on as well")
    if data is None and not is_random and estimator != Estimator():
        raise JaxrtError(
            "a method and its settings choose ranges from data or saved ranges; give one of those"
        )
    how: dict[str, Any] = {"batch_size": batch_size, "device": device, "carry_state": carry_state}
    with ExitStack() as stack:
        if has_records:
            data = stack.enter_context(open_records(data, model, data_options).replayable())
        judged = data if validation is None else open_records(validation, model, data_options)
        judge = Judge(model, judged, positions, running)
        ranges = data
        if has_records:
            ranges = calibrate(model, data, histograms=estimator.needs_histograms, progress=progress, **how)

        def build(config: Mapping[str, Any]) -> Model:
            return quantize(
                model,
                data,
                config=config,
                granularity=granularity,
                input_type=input_type,
                output_type=output_type,
                tf_style_maxpool=tf_style_maxpool,
                **asdict(estimator),
                **(how if has_records else {}),
            )

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxrtWarning)  # `build` gives the same
            recorded = graph if ranges is None else embed_graph(graph, ranges, estimator)
        return solve(Problem(recorded, entry, settings, build, judge, budget, max_evaluations), progress)

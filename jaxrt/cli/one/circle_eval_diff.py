"""Stand in for ONE's circle-eval-diff: compare the outputs of two models."""

import math

import click

from ...data.options import DataOptions
from ...errors import JaxrtError, printable
from ...io.files import atomic_path, check_output
from ..process import prepare_jax
from .conventions import Flag, stand_in

_FORMATS = {"h5": "hdf5", "dir": "directory", "directory": "directory"}
_RANDOM_RECORDS = 3
_TOP = "Ratio of Matched Indices between Top-{} results of the models"
_METRICS = {  # ONE's heading, its label for each output's figure, and how many values an output must have
    "mae": ("Mean Absolute Error (MAE)", "MAE", 0),
    "mape": ("Mean Absolute Percentage Error (MAPE)", "MAPE", 0),
    "mpeir": ("Mean Peak Error to Interval Ratio (MPEIR)", "MPEIR", 0),
    "top1_match": (_TOP.format(1), "Mean Top-1 match ratio", 1),
    "top5_match": (_TOP.format(5), "Mean Top-5 match ratio", 5),
    "mse": ("Mean Squared Error (MSE)", "MSE", 0),
}
_FLAGS = [
    Flag("--first_model", "The reference.", required=True),
    Flag("--second_model", "The model to check against it.", required=True),
    Flag("--first_input_data", "The first model's records. Without data, three random ones."),
    Flag("--second_input_data", "The second model's records."),
    Flag("--input_data_format", f"One of {', '.join(_FORMATS)}.", default="h5"),
    Flag("--dump_output_with_prefix", "Write raw outputs to PREFIX.<record>.first.output<i>, and second."),
    *(Flag(f"--print_{metric}", f"{heading}.", values=0) for metric, (heading, *_) in _METRICS.items()),
]


@stand_in("circle-eval-diff", _FLAGS)
def command(
    first_model: str,
    second_model: str,
    first_input_data: str | None,
    second_input_data: str | None,
    input_data_format: str,
    dump_output_with_prefix: str | None,
    **printed: bool,
) -> None:
    """Compare two models' outputs, with ONE's flags.

    Quantized outputs are compared as they are stored. `jaxrt compare` dequantizes, and looks at layers too.
    """
    from ...circle import read_graph
    from ...graph.storage import encode
    from ...pipelines.eval_diff import eval_diff
    from ...runtime.model import Model

    if (first_input_data is None) != (second_input_data is None):
        raise JaxrtError(
            "Input data path should be given for both first_model and second_model, or for none."
        )
    if input_data_format.lower() not in _FORMATS:
        raise JaxrtError(f"Unsupported input format. Expected one of {', '.join(_FORMATS)}.")
    options = DataOptions(format=_FORMATS[input_data_format.lower()])
    if first_input_data is None:
        options = DataOptions(format="random", limit=_RANDOM_RECORDS)
    sources = [first_model, second_model, first_input_data, second_input_data]

    prepare_jax()
    first = Model(read_graph(first_model))
    records = eval_diff(first, Model(read_graph(second_model)), sources[2:], options)
    names = [printable(tensor.name) for tensor in first.outputs]
    totals = {metric: [0.0] * len(names) for metric in _METRICS if printed[f"print_{metric}"]}
    for *_, k in map(_METRICS.__getitem__, totals):
        for name, tensor in zip(names, first.outputs, strict=True):
            if tensor.size < k:
                click.echo(f"Top-{k}metric for {name} is ignored, because it has elements less than {k}")

    for record, outputs in enumerate(records):
        click.echo(f"Evaluating {record}'th data")
        for i, (a, b, metrics) in enumerate(outputs):
            for metric, sums in totals.items():
                sums[i] += metrics.get(metric, math.nan)
            for side, values in (("first", a), ("second", b)) if dump_output_with_prefix else ():
                check_output(path := f"{dump_output_with_prefix}.{record}.{side}.output{i}", sources)
                with atomic_path(path) as scratch:
                    scratch.write_bytes(encode(values, first.outputs[i].type).data)

    for metric, sums in totals.items():
        heading, label, k = _METRICS[metric]
        click.echo(heading)
        for name, tensor, total in zip(names, first.outputs, sums, strict=True):
            if tensor.size >= k:
                click.echo(f"{label} for {name} is {total / (record + 1):g}{'%' * (metric == 'mape')}")
        click.echo()

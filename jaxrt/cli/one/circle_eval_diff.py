"""jaxrt circle-eval-diff"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
import numpy as np

from ...analysis.eval_diff import METRICS, measure
from ...errors import DataError, JaxrtError, ModelError, UnsupportedError, printable, quoted
from ...io.files import atomic_path, check_output
from ..process import prepare_jax
from .conventions import Flag, stand_in

if TYPE_CHECKING:
    from ...data.records import Records
    from ...runtime.model import Model

_FORMATS = {"h5": "hdf5", "dir": "directory", "directory": "directory"}
_RANDOM_RECORDS = 3
_FLAGS = [
    Flag("--first_model", "The reference.", required=True),
    Flag("--second_model", "The model to check against it.", required=True),
    Flag("--first_input_data", "The first model's records. Without data, three random ones."),
    Flag("--second_input_data", "The second model's records."),
    Flag("--input_data_format", f"One of {', '.join(_FORMATS)}.", default="h5"),
    Flag("--dump_output_with_prefix", "Write raw outputs to PREFIX.<record>.first.output<i>, and second."),
    *(Flag(f"--{metric.flag}", f"{metric.heading}.", values=0) for metric in METRICS),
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
    from ...data.options import DataOptions
    from ...graph.storage import encode
    from ...pipelines.records import open_records
    from ...runtime.model import load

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
    first, second = load(first_model), load(second_model)
    _check_outputs(first, second)
    ours, theirs = (
        open_records(first_input_data, first, options),
        open_records(second_input_data, second, options),
    )
    if ours.count != theirs.count:
        raise DataError(f"{ours.name} holds {ours.count} records, but {theirs.name} holds {theirs.count}")
    metrics = [metric for metric in METRICS if printed[metric.flag]]
    names = [printable(tensor.name) for tensor in first.outputs]
    for metric in metrics:
        for name, tensor in zip(names, first.outputs, strict=True):
            if tensor.size < (k := metric.least_size):
                click.echo(f"Top-{k}metric for {name} is ignored, because it has elements less than {k}")

    totals, count = np.zeros((len(metrics), len(names))), 0
    for record, both in enumerate(zip(_outputs(first, ours), _outputs(second, theirs), strict=True)):
        click.echo(f"Evaluating {record}'th data")
        for i, (a, b) in enumerate(zip(*both, strict=True)):
            if a.shape != b.shape:
                found = f"{list(a.shape)} and {list(b.shape)} for {quoted(names[i])} in record {record}"
                raise ModelError(f"Output shape mismatch: {found}")
            totals[:, i] += [measure(metric, a, b) for metric in metrics]
            for side, values in (("first", a), ("second", b)) if dump_output_with_prefix else ():
                check_output(path := f"{dump_output_with_prefix}.{record}.{side}.output{i}", sources)
                with atomic_path(path) as scratch:
                    scratch.write_bytes(encode(values, first.outputs[i].type).data)
        count += 1

    for metric, means in zip(metrics, totals / count, strict=True):
        click.echo(metric.heading)
        for name, tensor, mean in zip(names, first.outputs, means, strict=True):
            if tensor.size >= metric.least_size:
                click.echo(f"{metric.label} for {name} is {mean:g}{metric.unit}")
        click.echo()


def _check_outputs(first: "Model", second: "Model") -> None:
    if len(first.outputs) != len(second.outputs):
        raise ModelError(
            f"Models have different output counts: {len(first.outputs)} and {len(second.outputs)}"
        )
    for a, b in zip(first.outputs, second.outputs, strict=True):
        if a.type is not b.type:
            raise ModelError(
                f"Output dtype mismatch: {a.describe()} and {b.describe()}. Use `jaxrt compare` for these."
            )
        if a.dtype.kind == "c":
            raise UnsupportedError(f"Unsupported data type: {a.describe()}. `jaxrt compare` takes it.")


def _outputs(model: "Model", records: "Records") -> Iterator[list[np.ndarray]]:
    from ...runtime.runner import RunOptions, output_runner

    runner = output_runner(model, RunOptions())
    for batch, outputs in runner.stream(records.batches(runner.batch_size)):
        for row in range(batch.count):
            yield [stacked[row, ...] for stacked in outputs]

"""`jaxrt calibrate`"""

from typing import Any

import click

from ..files import check_output
from .data_options import data_options
from .device_options import device_options, entry_options
from .estimator_options import dtype_option, estimator_options


@click.command(short_help="Record the range of every tensor over a data set.")
@click.argument("model_path", metavar="MODEL")
@click.option("-o", "--output", required=True, metavar="MINMAX.h5", help="Where the ranges go.")
@click.option(
    "--output-model", metavar="RECORDED.circle", help="Also write the model with its ranges embedded."
)
@click.option(
    "--histograms",
    is_flag=True,
    help="Also count each tensor's values. A --method that needs them does so too.",
)
@click.option("--channels", is_flag=True, help="Also keep the extremes of each channel (the last axis).")
@data_options
@estimator_options
@dtype_option
@device_options
@entry_options
def command(
    model_path: str,
    output: str,
    output_model: str | None,
    histograms: bool,
    channels: bool,
    data: Any,
    data_options: Any,
    estimator: Any,
    dtype: str,
    device: str | None,
    batch_size: int | None,
    signature: str | None,
    subgraph: int | None,
    carry_state: bool,
) -> None:
    """Run every record through MODEL and keep each tensor's minimum and maximum.

    The ranges go to the HDF5 file that ONE's minmax-embedder reads, or to onert's raw layout if the name
    ends in .bin. The method, percentiles and type choose the ranges of --output-model.

    \b
        jaxrt calibrate model.circle --data inputs.h5 -o minmax.h5 --output-model recorded.circle
    """
    if (histograms or channels) and output.lower().endswith(".bin"):
        raise click.UsageError("A .bin file cannot hold histograms or channels. Choose a .h5 name.")
    check_output(output, [model_path, data])
    if output_model:
        check_output(output_model, [model_path, data, output])

    from ..calibration.calibrate import check_calibratable, record_ranges
    from ..calibration.embedding import embed_graph
    from ..circle import write_graph
    from ..data.records import open_records
    from ..runtime.model import load
    from ..runtime.runner import Settings

    model = load(model_path, signature=signature, subgraph=subgraph)
    check_calibratable(model)
    records = open_records(data, model, data_options)
    settings, histograms = Settings(device, batch_size, carry_state), histograms or estimator.needs_histograms
    ranges, timing = record_ranges(model, records, settings, True, histograms=histograms, channels=channels)
    ranges.save(output)
    if output_model:
        write_graph(embed_graph(model.graph, ranges, estimator, dtype=dtype), output_model)
    click.echo(timing, err=True)

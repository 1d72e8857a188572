"""`jaxrt calibrate`"""

from typing import Any

import click

from ..files import check_output
from .data_options import data_options
from .device_options import device_options, entry_options
from .estimator_options import estimator_options


@click.command(short_help="Record the range of every tensor over a data set.")
@click.argument("model_path", metavar="MODEL")
@click.option("-o", "--output", required=True, metavar="MINMAX.h5", help="Where the ranges go.")
@click.option(
    "--output-model", metavar="RECORDED.circle", help="Also write the model with its ranges embedded."
)
@data_options
@estimator_options
@device_options
@entry_options
def command(
    model_path: str,
    output: str,
    output_model: str | None,
    data: Any,
    data_options: Any,
    estimator: Any,
    device: str | None,
    batch_size: int | None,
    signature: str | None,
    subgraph: int | None,
    carry_state: bool,
) -> None:
    """Run every record through MODEL and keep each tensor's minimum and maximum.

    The ranges go to the HDF5 file that ONE's minmax-embedder reads, or to onert's raw layout if the name
    ends in .bin. The method and percentiles concern --output-model alone.

    \b
        jaxrt calibrate model.circle --data inputs.h5 -o minmax.h5 --output-model recorded.circle
    """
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
    ranges, timing = record_ranges(model, records, Settings(device, batch_size, carry_state), progress=True)
    ranges.save(output)
    if output_model:
        write_graph(embed_graph(model.graph, ranges, estimator), output_model)
    click.echo(timing, err=True)

"""jaxrt embed"""

import click

from ..calibration.estimators import Estimator
from ..errors import DataError, quoted
from ..files import check_output
from .estimator_options import dtype_option, estimator_options
from .output_names import model_name


@click.command("embed", short_help="Put measured ranges on a model's tensors.")
@click.argument("model")
@click.argument("minmax")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="RECORDED.circle",
    callback=model_name,
    help="The model to write.",
)
@estimator_options
@dtype_option
def command(model: str, minmax: str, output: str, estimator: Estimator, dtype: str) -> None:
    """Put a minimum and a maximum on each float tensor of MODEL, ready for a quantizer.

    MINMAX is a min/max HDF5 file or onert's minmax.bin, measured on this very model.

    \b
        jaxrt embed model.circle minmax.h5 -o recorded.circle
    """
    from ..calibration.embedding import embed_graph
    from ..calibration.ranges import Ranges
    from ..circle import read_graph, write_graph

    check_output(output, [model, minmax])
    graph, ranges = read_graph(model), Ranges.load(minmax)
    try:
        graph = embed_graph(graph, ranges, estimator, dtype=dtype)
    except DataError as error:
        raise DataError(f"cannot embed {quoted(minmax)} in {quoted(model)}: {error}") from error
    write_graph(graph, output)
    click.echo(f"embedded the ranges of {len(ranges.records)} runs in {quoted(output)}", err=True)

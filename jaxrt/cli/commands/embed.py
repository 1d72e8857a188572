"""Put measured ranges into a model: `jaxrt embed`."""

import click

from ...errors import quoted
from ...ranges.estimators import Estimator
from ..options.estimator import dtype_option, estimator_options
from ..options.outputs import model_name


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
    from ...pipelines.embed import embed_files

    runs = embed_files(model, minmax, output, estimator, dtype)
    click.echo(f"embedded the ranges of {runs} runs in {quoted(output)}", err=True)

"""Run a model on a data set and save its outputs: `jaxrt run`."""

from typing import Any

import click

from ..options.data import data_options
from ..options.device import device_options, entry_options
from ..options.outputs import hdf5_name


@click.command(short_help="Run a model on a data set and save its outputs.")
@click.argument("model_path", metavar="MODEL")
@click.option(
    "-o", "--output", required=True, metavar="OUT.h5", callback=hdf5_name, help="Where the outputs go."
)
@data_options
@device_options
@entry_options
def command(**options: Any) -> None:
    """Run every record through MODEL and write output i of record r to /value/{r}/{i}.

    Outputs keep their own type, so a quantized model's are its raw integers.

    \b
        jaxrt run model.circle --data inputs.h5 -o outputs.h5
    """
    from ...pipelines.run import run_to_file

    click.echo(run_to_file(**options), err=True)

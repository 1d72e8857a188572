"""Stand in for ONE's one-create-quant-dataset: package raw or .npy files as HDF5."""

import click

from .driver import driver_errors
from .rawdata2hdf5 import package

_NAME = "one-create-quant-dataset"


@click.command(_NAME, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-i", "--input_data_format", required=True, type=click.Choice(["rawdata", "numpy"]), help="Of the files."
)
@click.option("-l", "--data_list", required=True, metavar="FILE", help="A line for each record's files.")
@click.option("-p", "--output_path", required=True, metavar="FILE", help="The HDF5 file to write.")
def command(input_data_format: str, data_list: str, output_path: str) -> None:
    """Package raw or .npy files, with ONE's flags."""
    with driver_errors(_NAME):
        package(data_list, output_path, is_raw=input_data_format == "rawdata")

"""Stand in for ONE's rawdata2hdf5: package the raw files that a list names as HDF5."""

import click

from ...errors import printable


@click.command("rawdata2hdf5", context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-l", "--data_list", required=True, metavar="FILE", help="A line for each record's raw files.")
@click.option("-o", "--output_path", required=True, metavar="FILE", help="The HDF5 file to write.")
def command(data_list: str, output_path: str) -> None:
    """Package raw files as HDF5, with ONE's flags."""
    package(data_list, output_path, is_raw=True)


def package(data_list: str, output_path: str, *, is_raw: bool) -> None:
    from jaxrt.converters.dataset import package_list

    count = package_list(data_list, output_path, is_raw=is_raw)
    click.echo(f"{'Raw' if is_raw else 'Numpy'} data have been packaged to {printable(output_path)}")
    click.echo(f"Number of packaged data: {count}")

"""Join files of ranges into one: `jaxrt merge`."""

import click

from ...errors import quoted
from ..options.outputs import hdf5_name


@click.command("merge", short_help="Join min/max files that were measured apart.")
@click.argument("parts", nargs=-1, required=True, metavar="MINMAX...")
@click.option(
    "-o", "--output", required=True, metavar="ALL.h5", callback=hdf5_name, help="The min/max file to write."
)
@click.option("--renumber", is_flag=True, help="The files are separate data sets: join them as given.")
@click.option("--allow-missing", is_flag=True, help="Go on without the records that no file holds.")
@click.option("--allow-repeats", is_flag=True, help="With --renumber, keep runs that an earlier file holds.")
@click.option("--table-only", is_flag=True, help="Leave out the per-run groups that ONE's tools read.")
def command(parts: tuple[str, ...], output: str, **options: bool) -> None:
    """Join min/max files of one model, in record order.

    A record that two files hold is an error, and so is one that none holds.

    \b
        jaxrt merge shard0.h5 shard1.h5 -o all.h5
    """
    from ...pipelines.merge import merge_files

    click.echo(f"merged {merge_files(parts, output, **options)} runs into {quoted(output)}", err=True)

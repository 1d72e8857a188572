"""Measure the range of every tensor over a data set: `jaxrt calibrate`."""

import re
from functools import partial
from typing import Any

import click

from ...errors import quoted, warn
from ...ranges.estimators import Estimator
from ..options.data import data_options
from ..options.device import device_options, entry_options
from ..options.estimator import dtype_option, estimator_options
from ..options.headings import WithHeadings, heading
from ..options.outputs import hdf5_name, model_name
from ..process import prepare_jax


def _shard(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,18})/(\d{1,18})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"got {quoted(text)}, expected I/N with I from 0 to N - 1, such as 0/8")
    return int(match[1]), int(match[2])


@click.command(cls=WithHeadings, short_help="Record the range of every tensor over a data set.")
@click.argument("model_path", metavar="MODEL")
@click.option(
    "-o", "--output", required=True, metavar="MINMAX.h5", callback=hdf5_name, help="Where the ranges go."
)
@click.option(
    "--output-model",
    metavar="RECORDED.circle",
    callback=model_name,
    help="Also write the model with its ranges embedded.",
)
@click.option(
    "--histograms",
    is_flag=True,
    help="Also count each tensor's values. A --method that needs them does so too.",
)
@click.option("--channels", is_flag=True, help="Also keep the extremes of each channel (the last axis).")
@click.option("--table-only", is_flag=True, help="Leave out the per-run groups that ONE's tools read.")
@click.option("--resume", is_flag=True, help="Go on from MINMAX.h5.checkpoint, if a stopped run left one.")
@click.option("--append", is_flag=True, help="Add the runs to those that the output already holds.")
@click.option("--allow-repeats", is_flag=True, help="With --append, add runs that the output already holds.")
@click.option("--skip-bad-records", is_flag=True, help="Leave out, and list, what cannot be read or run.")
@heading("Reading the data")
@data_options
@heading("Choosing the ranges of --output-model")
@estimator_options
@dtype_option
@heading("Running")
@device_options
@click.option(
    "--precision",
    type=click.Choice(["float32", "tf32", "bf16"]),
    default="float32",
    help="Of products on a GPU. Default: float32; the others are less exact.",
)
@click.option("--plain", is_flag=True, help="Leave out every rewrite and shortcut that is there for speed.")
@click.option(
    "--shard", callback=_shard, metavar="I/N", help="Measure only part I of N, from 0, for `jaxrt merge`."
)
@click.option("--cluster", metavar="ADDRESS", help="Measure on the workers of this Dask scheduler.")
@entry_options
def command(output: str, output_model: str | None, estimator: Estimator, **options: Any) -> None:
    """Run every record through MODEL and keep each tensor's minimum and maximum.

    The ranges go to the HDF5 file that ONE's minmax-embedder reads, or to onert's raw layout if the name
    ends in .bin. The method, percentiles and type choose the ranges of --output-model.

    A run keeps its work in MINMAX.h5.checkpoint, every ten seconds and when it is stopped.

    \b
        jaxrt calibrate model.circle --data inputs.h5 -o minmax.h5 --output-model recorded.circle
    """
    is_dump = output.lower().endswith(".bin")
    if is_dump and (options["histograms"] or options["channels"]):
        raise click.UsageError("A .bin file cannot hold histograms or channels. Choose a .h5 name.")
    if is_dump and (options["shard"] or options["table_only"] or options["skip_bad_records"]):
        raise click.UsageError(
            "--shard, --table-only and --skip-bad-records need jaxrt's own table. Choose a .h5 name."
        )
    if options["shard"] and output_model:
        raise click.UsageError(
            "--output-model needs all records, not a shard. Use `jaxrt merge`, then `jaxrt embed`."
        )
    implied = Estimator(estimator.method if estimator.needs_histograms else "percentile")
    if not output_model and estimator != implied:
        warn(
            "without --output-model no range is chosen, and the file holds every record's extremes. "
            "Give the method and its flags to `jaxrt embed` or `jaxrt quantize`."
        )

    from ...pipelines.calibrate import calibrate_files

    uses_cache = not click.get_current_context().params["no_compile_cache"]
    options["prepare_worker"] = partial(prepare_jax, compile_cache=uses_cache)
    outcome = calibrate_files(output=output, output_model=output_model, estimator=estimator, **options)
    click.echo(outcome, err=True)
